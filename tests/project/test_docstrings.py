"""Every public name says what its arguments are, and has an example that runs."""

import doctest
import inspect
import re
import shutil
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

import lm_dataloader as lmdl

EXAMPLES = Path(__file__).parents[2] / "examples"
IN_MODULES = {
    "chat.sample": ["Region", "Image", "Document", "Pair", "Turn", "Chat"],
    "rows.cerebras": ["Cerebras"],
    "loader.trainer": ["Trainer", "SFTTrainer", "DPOTrainer", "RewardTrainer"],
    "loader.lightning": ["LoaderCallback"],
    "loader.megatron": ["dataset_provider"],
    "loader.torchtitan": ["TitanLoader"],
}
# The methods that the manual teaches.
METHODS = {
    "Corpus": "split select shuffle weights origins",
    "LMDataset": "with_format",
    "LMStream": "split set_epoch",
    "BlendableDataset": "counts",
    "Loader": "batch num_targets explain find summary set_epoch state_dict load_state_dict use_model as_dataset",
    "Dataset": "map filter tokenize select shuffle train_test_split select_columns remove_columns rename_column"
    " rename_columns with_format iter to_arrow save_to_disk to_datasets",
    "IterableDataset": "map filter tokenize take skip shuffle select_columns remove_columns rename_column"
    " rename_columns with_format set_epoch state_dict load_state_dict to_datasets",
    "DatasetDict": "map filter tokenize save_to_disk",
}
NAMES = [
    *(f"lm_dataloader:{name}" for name in lmdl.__all__),
    *(f"lm_dataloader:{owner}.{name}" for owner, names in METHODS.items() for name in names.split()),
    *(f"lm_dataloader.{module}:{name}" for module, names in IN_MODULES.items() for name in names),
]


def public(name):
    if "torchtitan" in name:
        pytest.importorskip("torchtitan")
    return resolve_name(name)


@pytest.mark.parametrize("name", NAMES)
def test_its_arguments_are_described(name):
    thing = public(name)
    function = thing.__init__ if inspect.isclass(thing) and not issubclass(thing, tuple) else thing
    if name.endswith(("Trainer", "TitanLoader")) or not getattr(function, "__module__", "").startswith("lm_dataloader"):
        return  # The arguments are those of a framework's class, or of Python's.
    arguments = set(inspect.signature(function).parameters) - {"self"}
    assert not {argument for argument in arguments if not re.search(rf"^ +\**{argument}:", thing.__doc__, re.MULTILINE)}


@pytest.mark.parametrize("name", NAMES)
def test_its_example_runs(name, tmp_path, monkeypatch):
    """It may use `lmdl`, `np`, the files of examples/, and two small stores, web.lmd and code.lmd."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    lmdl.encode("sample.jsonl", "web.lmd", tokenizer="bytes")
    lmdl.encode((f"x{number} = {number} ** 2\n" for number in range(200)), "code.lmd", tokenizer="bytes")
    example = doctest.DocTestParser().get_doctest(
        public(name).__doc__ or "", {"lmdl": lmdl, "np": np}, name, None, None
    )
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert result.attempted and not result.failed
