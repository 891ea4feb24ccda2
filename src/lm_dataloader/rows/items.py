"""Single rows as the items of a PyTorch dataset, and how a DataLoader puts them together again."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .formats import Batch, Format, hf_fields, image_fields, isolation_arguments
from .images import joined
from .patches.stock_trainer import HfItem, watch_for_trainer
from .patches.tokenizer_pad import as_packed
from .plan import Rows

watch_for_trainer()

_TOKEN_FIELDS = {
    *("input_ids", "labels", "shift_labels", "position_ids", "attention_mask"),
    *("tokens", "loss_mask", "image_mask", "cu_seqlens", "max_seqlen"),
}


def dict_items(rows: Rows, padded: bool, format: Format | None) -> list[Any]:
    """A dict for each row, by default in the `hf` format."""
    fields = (format or hf_fields)(rows._replace(images=None), padded, np.asarray)
    kind: type[dict[str, Any]] = Batch if format else HfItem
    if format is None and rows.sequences:
        kind, fields["position_ids"] = _isolated_item_class(), as_packed(fields["position_ids"])
    items = [kind(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
    for number, item in enumerate(items if rows.images else ()):
        item.update(image_fields(rows.between(number, number + 1), np.asarray))
        if "image_mask" in item:
            item["image_mask"] = item["image_mask"][0]
    return items


class IsolatedItem(dict[str, Any]):
    """An `hf` item whose documents must not see each other. That takes arguments which belong to a whole batch."""


def _isolated_item_class() -> type[IsolatedItem]:
    """The class, made known to PyTorch's default collate function if that is in use."""
    if collate := sys.modules.get("torch.utils.data._utils.collate"):
        collate.default_collate_fn_map[IsolatedItem] = _collate_isolated
    return IsolatedItem


def _collate_isolated(items: Sequence[dict[str, Any]], *, collate_fn_map: object = None) -> Batch:
    from torch.utils.data import default_collate

    batch = Batch(default_collate([dict(item) for item in items]))
    batch.update(boundaries(batch["position_ids"]))
    return batch


def boundaries(position_ids: Any) -> dict[str, Any]:
    """The arguments that keep a batch's documents apart, from the tensor of their positions."""
    import torch

    positions = position_ids.cpu().numpy().ravel()
    lengths = np.diff(np.flatnonzero(positions == 0), append=len(positions))
    return isolation_arguments(lengths, len(position_ids), torch.from_numpy)


def collate_images(items: Sequence[dict[str, Any]]) -> Batch:
    """Items as a batch, for a `DataLoader` or a Trainer. Stacking will not do, as rows differ in their images."""
    import torch
    from torch.utils.data import default_collate

    tokens = [{name: values for name, values in item.items() if name in _TOKEN_FIELDS} for item in items]
    is_isolated = {"input_ids", "position_ids"} <= tokens[0].keys()
    batch = _collate_isolated(tokens) if is_isolated else Batch(default_collate(tokens))
    images = [{name: values for name, values in item.items() if name not in _TOKEN_FIELDS} for item in items]
    if images := list(filter(None, images)):
        batch.update({name: torch.from_numpy(values) for name, values in joined(images).items()})
    return batch
