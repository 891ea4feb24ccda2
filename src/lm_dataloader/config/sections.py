"""Sections that divide one source must divide it alike, or one trains on what another holds out."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from ..errors import DataError
from .schema import Config

# These change neither which documents there are nor their lengths.
_HARMLESS = {
    "setup": {"output_dir", "processes", "data", "metadata_files", "image_dir"},
    "processing": {"shuffle", "seed", "shuffle_seed", "inverted_mask", "pad_id", "max_seq_length"}
    | {"UNSAFE_skip_jsonl_decoding_errors"},
    "dataset": {"use_vsl", "pack_sequences"},
}


def check_sections_agree(section: str, config: Config, others: Iterable[tuple[str, Config]]) -> None:
    for name, other in others:
        if not (config.setup.data_splits or other.setup.data_splits):
            continue
        ours, theirs = _deciding(config), _deciding(other)
        different = [key for key in ours if ours[key] != theirs[key]]
        if different and (_reads_within(config, other) or _reads_within(other, config)):
            raise DataError(
                f"{section} and {name} divide one source with setup.data_splits, but differ in {', '.join(different)},"
                " so they would share documents. Make these the same, or hold data out in files of its own."
            )


def _reads_within(config: Config, other: Config) -> bool:
    """Whether one of the config's inputs is among the other's, in one of its folders, or a match of its globs."""
    theirs = set(_inputs(other))
    globs = [str(path) for path in theirs if re.search(r"[*?[]", str(path))]
    return config.setup.data.split == other.setup.data.split and any(
        theirs & {path, *path.parents} or any(map(path.match, globs)) for path in _inputs(config)
    )


def _inputs(config: Config) -> list[PurePath]:
    given = config.setup.lists or config.setup.data.source or []
    names = [given] if isinstance(given, str) else given
    return [PurePath(os.path.realpath(os.path.expanduser(name))) for name in names]


def _deciding(config: Config) -> dict[str, Any]:
    """All that decides which documents a split gets."""
    keys = {
        f"{part}.{key}": value
        for part, harmless in _HARMLESS.items()
        for key, value in getattr(config, part).model_dump(exclude=harmless).items()
    }
    del keys["processing.min_sequence_len"]
    # A bad row stops a section that does not skip it. A damaged image does so only when its batch is read.
    skips = config.processing.UNSAFE_skip_jsonl_decoding_errors
    return keys | {
        "setup.data": (_inputs(config), config.setup.data.split, config.setup.data.model_extra),
        "data_processor": config.multimodal,
        "processing.UNSAFE_skip_jsonl_decoding_errors": config.multimodal and skips,
        "processing.min_sequence_len (which packed rows ignore)": config.min_tokens,
        "processing.max_seq_length": config.dataset.truncate_to_msl and config.processing.max_seq_length,
    }
