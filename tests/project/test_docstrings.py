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

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
# The public names are those in the first column of the reference's tables.
CELLS = re.findall(r"^\| (`[^|]*)", (ROOT / "docs" / "reference" / "python.md").read_text("utf-8"), re.MULTILINE)
NAMES = re.findall(r"`([\w.]+)`", " ".join(CELLS))


def public(name):
    if "torchtitan" in name:
        pytest.importorskip("torchtitan")
    if name.partition(".")[0] in lmdl.__all__:
        return resolve_name(f"lm_dataloader:{name}")
    return resolve_name(f"lm_dataloader.{name}")


def test_the_reference_has_each_name_and_each_method_with_an_example():
    assert not set(lmdl.__all__) - set(NAMES)
    for owner in lmdl.__all__:
        methods = inspect.getmembers(getattr(lmdl, owner), inspect.isfunction)
        taught = {method for name, method in methods if ">>>" in (method.__doc__ or "") and not name.startswith("_")}
        assert not taught - {public(name) for name in NAMES if name.partition(".")[0] in lmdl.__all__}


@pytest.mark.parametrize("name", NAMES)
def test_its_arguments_are_described(name):
    thing = public(name)
    assert thing.__doc__
    function = thing.__init__ if inspect.isclass(thing) and not issubclass(thing, tuple) else thing
    if name.endswith(("Trainer", "TitanLoader")) or not getattr(function, "__module__", "").startswith("lm_dataloader"):
        return  # The arguments are those of a framework's class, or of Python's.
    if not callable(function):
        return  # A property has none.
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
    assert not result.failed
    assert result.attempted or not callable(public(name))
