"""Sections that divide one source must divide it alike, or one trains on what another holds out."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..records.strays import is_stray
from ..storage.listing import list_paths
from .schema import KEEPS_DOCUMENTS, Config


def check_sections_agree(section: str, config: Config, others: Iterable[tuple[str, Config]]) -> None:
    """Refuse `config` if one of the `others`, each a name and a section, divides the same files in another way."""
    for name, other in others:
        if not (config.setup.data_splits or other.setup.data_splits):
            continue
        ours, theirs = _deciding(config), _deciding(other)
        different = [key for key in ours if ours[key] != theirs[key]]
        if different and config.setup.data.split == other.setup.data.split and _files(config) & _files(other):
            raise DataError(
                f"{section} and {name} divide one source with setup.data_splits, but differ in {', '.join(different)},"
                " so they would share documents. Make these the same, or hold data out in files of its own."
            )


def listed_in(name: str) -> list[str]:
    """The paths in one of `setup.metadata_files`."""
    try:
        lines = Path(name).expanduser().read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"setup.metadata_files: {name} cannot be read ({error}). Name a UTF-8 text file with one path a line."
        ) from None
    return [line.strip() for line in lines if line.strip()]


def _files(config: Config) -> set[str]:
    """The inputs as named, and every file that they lead to."""
    names = _inputs(config)
    for name in config.setup.lists or ():
        with suppress(DataError):  # A section's data need not be on a machine that does not use it.
            names += listed_in(name)
    for name in list(names) if config.setup.data.type == "local" else ():
        with suppress(DataError, OSError):
            names += list_paths(name, is_stray=is_stray).files
    return set(map(_resolved, names))


def _inputs(config: Config) -> list[str]:
    given = config.setup.lists or config.setup.data.source or []
    return [given] if isinstance(given, str) else list(given)


def _resolved(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))


def _deciding(config: Config) -> dict[str, Any]:
    """All that decides which documents a split gets."""
    keys: dict[str, Any] = {}
    for name, part in {"setup": config.setup, "processing": config.processing, "dataset": config.dataset}.items():
        harmless = {key for key, field in type(part).model_fields.items() if KEEPS_DOCUMENTS in field.metadata}
        keys |= {f"{name}.{key}": value for key, value in part.model_dump(exclude=harmless).items()}
    # These two, and the keys that are replaced below, count by their effect and not as they are written.
    del keys["setup.metadata_files"]
    del keys["processing.min_sequence_len"]
    # A bad row stops a section that does not skip it. A damaged image does so only when its batch is read.
    skips = config.processing.UNSAFE_skip_jsonl_decoding_errors
    truncates = bool(config.dataset.truncate_to_msl) or config.setup.mode == "dpo"
    return keys | {
        "setup.data": (list(map(_resolved, _inputs(config))), config.setup.data.split, config.setup.data.model_extra),
        "data_processor": config.multimodal,
        "processing.UNSAFE_skip_jsonl_decoding_errors": config.multimodal and skips,
        "processing.min_sequence_len (which packed rows ignore)": config.min_tokens,
        "processing.max_seq_length": truncates and config.processing.max_seq_length,
    }
