"""Tries a masked model on a few tokens: that it looks both ways, and in which layout it keeps documents apart."""

from collections.abc import Iterator
from typing import Any

import torch

from ...errors import first_line
from ..masked_formats import MaskedFormat
from ..rows import Rows
from .isolation import (
    _PROBE_LENGTH,
    _ROUNDING,
    _changes,
    _isolates,
    _outputs,
    _precision,
    _probe_rows,
    _second_document,
    _undisturbed,
    _unwrapped,
    _vocab_size,
    _without_zero_weights,
)


def masked_format_for(model: torch.nn.Module, seq_length: int, vocab_size: int | None, packs: bool) -> MaskedFormat:
    """The first format in which `model` gives a packed document the outputs that it gives it alone.

    A sharded model communicates as it runs, so every rank must call this at the same point.
    """
    model = _unwrapped(model)
    vocab_size = min(filter(None, (_vocab_size(model), vocab_size)), default=64)
    # A mask of ours takes the place of the model's window, and only a document longer than that would show it.
    length = min(max(seq_length, 8), max(_PROBE_LENGTH, 4 * (_window(model) or 0)))
    rows, errors = _probe_rows(length, vocab_size), []
    second = _second_document(rows)
    document = rows.tokens[:, second.start : second.stop + 1]
    with _without_zero_weights(model), _undisturbed(model):
        alone = _outputs(model, MaskedFormat(), Rows.of(document))
        changed = document.copy()
        changed[:, 1:] += 1
        if _changes(alone, _outputs(model, MaskedFormat(), Rows.of(changed)))[:, 0].max() <= _ROUNDING:
            raise ValueError(
                f"{type(model).__name__} is causal: no token sees those after it, and its loss is for the next token."
                " Use a masked model, such as one from AutoModelForMaskedLM, or leave out transform=MaskedLM()."
            )
        if not packs:
            return MaskedFormat()
        tolerance = max(32 * _precision(model), 1e-3)
        for format in _formats(model):
            try:
                is_as_alone = _changes(alone, _outputs(model, format, rows)[:, second]).max() <= tolerance
                if is_as_alone and _isolates(model, format, rows):
                    return format
            except Exception as error:  # A model can refuse its arguments in any way.
                errors.append(error)
    reason = f" (in one layout, it raised: {first_line(errors[-1])})" if errors else ""
    raise ValueError(
        f"In {type(model).__name__}, the documents of a packed row would see each other, or get other outputs than"
        f" they get alone{reason}. Give each document its own row, with mode='pad' on the dataset and pad_to='longest'"
        " on the Loader."
    )


def _formats(model: torch.nn.Module) -> Iterator[MaskedFormat]:
    """In order of preference. Lengths cost the least, and FlashAttention takes nothing else."""
    first, window = _first_position(model), _window(model)
    yield MaskedFormat("lengths", first)
    yield MaskedFormat("lengths", first, flat=True)
    yield MaskedFormat("boolean", first, window)
    yield MaskedFormat("additive", first, window)


def _first_position(model: torch.nn.Module) -> int:
    """A table of positions that has a row for padding starts after that row."""
    tables = (getattr(module, "position_embeddings", None) for module in model.modules())
    return next((table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None) is not None), 0)  # type: ignore[union-attr]


def _window(model: torch.nn.Module) -> int | None:
    config: Any = getattr(model, "config", None)
    has_local_layers = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return getattr(config, "sliding_window", None) if has_local_layers else None
