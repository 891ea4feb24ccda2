"""A Loader, or stores, from a config."""

import os
from collections.abc import Iterable
from typing import Any

from ..encoding.encode import encode
from ..errors import DataError
from ..loader.loader import Loader
from ..loader.ranks import find_rank
from ..raw.open import open_corpus
from ..rows.cerebras import Cerebras
from ..rows.dataset import LMDataset
from ..storage.held_out import HELD_OUT_WORDS, TRAINING_WORDS
from ..store.open import CorpusSource
from ..store.reader import MMapIndexedDataset
from .read import suggestion
from .stores import open_store, write_splits
from .translate import Translation

_TRAINING_SECTIONS, _EVALUATION_SECTIONS = ("train_input", "train_dataloader"), ("eval_input", "val_dataloader")


def from_config(
    path: str | os.PathLike[str],
    section: str = "train_input",
    *,
    split: str | None = None,
    store: CorpusSource | None = None,
    skip_bad: bool = False,
    overlong: str = "drop",
    exclude: Iterable[int] = (),
    **loader_options: Any,
) -> Loader:
    """A Loader for `train_input` or `eval_input` of a Cerebras-style YAML file.

    The text is tokenized on the fly, unless `store` names what `lm-dataloader encode --config` wrote. `split` chooses
    among the config's `data_splits`. `skip_bad`, `overlong` and `exclude` are as on `LMDataset`. `loader_options` go
    to the Loader, and win over the config.
    """
    translation = Translation(path, section, skip_bad)
    config, processing = translation.config, translation.config.processing
    purpose = section.rpartition(".")[2]
    evaluating = purpose in _EVALUATION_SECTIONS
    options = _batch_sizes(config.batch_size, loader_options)
    drop_last = not options.get("evaluation", evaluating) if config.drop_last is None else config.drop_last
    options.setdefault("drop_last", drop_last and not options.get("evaluation"))
    options.setdefault("evaluation", evaluating and not options["drop_last"])

    split = _chosen_split(translation, split, purpose)
    if store is None:
        if split and config.multimodal and skip_bad and not processing.UNSAFE_skip_jsonl_decoding_errors:
            raise DataError(
                "skip_bad would leave damaged images out of this Loader alone, and its split would then share documents"
                " with the others. Set processing.UNSAFE_skip_jsonl_decoding_errors in each section instead."
            )
        corpus = open_corpus(translation.source(), **translation.encoding())
        corpus = corpus if split is None else translation.splits(corpus)[split]
    else:
        corpus = open_store(translation, store, split)
    rows: dict[str, Any] = {"mode": config.mode, "overlong": overlong, "exclude": exclude}
    slots = None
    if config.multimodal:
        from .images import image_settings  # Text has no need of Pillow.

        rows["image_transform"], slots = image_settings(config)
    shuffle = _first(config.shuffle, processing.shuffle, not evaluating)
    seed = _first(config.shuffle_seed, processing.shuffle_seed, processing.seed)
    dataset = LMDataset(corpus, processing.max_seq_length, seed=seed, shuffle=shuffle, **rows)
    if options.get("format", "cerebras") == "cerebras":
        options["format"] = Cerebras(translation.pad_id, processing.inverted_mask, slots)
    return Loader(dataset, **options)


def _first(*choices: Any) -> Any:
    return next(choice for choice in choices if choice is not None)


def _batch_sizes(in_config: int | None, options: dict[str, Any]) -> dict[str, Any]:
    """The config's batch is global. A smaller `batch_size` for each rank makes it up by accumulation."""
    total = options.get("global_batch_size", in_config)
    if "batch_size" in options:
        return {"global_batch_size": total} | options
    if total is None:
        raise DataError("The config has no batch_size. Add it, or pass batch_size.")
    _, world_size = find_rank(options.get("rank"), options.get("world_size"), options.get("group"))
    if total % world_size:
        raise DataError(f"batch_size, {total}, is global, and {world_size} ranks cannot share it evenly. Change it.")
    return {"batch_size": total // world_size, "global_batch_size": total} | options


def _chosen_split(translation: Translation, split: str | None, purpose: str) -> str | None:
    names = translation.config.setup.data_splits or {}
    if names and split is None:
        if purpose not in _TRAINING_SECTIONS + _EVALUATION_SECTIONS:
            raise DataError(f"The name {purpose!r} does not say which split to read. Pass split: {', '.join(names)}.")
        usual = HELD_OUT_WORDS if purpose in _EVALUATION_SECTIONS else TRAINING_WORDS
        split = next((name for name in usual if name in names), usual[0])
    if split is not None and split not in names:
        remedy = f"Pass one as split. {suggestion(split, names)}" if names else "Add it."
        raise DataError(f"setup.data_splits has no {split!r}. {remedy}")
    return split


def encode_config(
    path: str | os.PathLike[str],
    section: str = "train_input",
    output: str | None = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
) -> list[MMapIndexedDataset]:
    """Write the config's data as the store `output`; with `data_splits`, as a store for each in that folder."""
    translation = Translation(path, section, skip_bad)
    setup = translation.config.setup
    workers = workers or setup.processes or None
    if setup.data_splits:
        return write_splits(translation, output or setup.output_dir, workers, overwrite)
    output = output or f"{setup.output_dir.rstrip('/')}/{section}.lmd"
    return [encode(translation.source(), output, workers=workers, overwrite=overwrite, **translation.encoding())]
