"""The `cerebras` batch format."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from .formats import Batch, Convert, loss_weights, position_ids
from .memory import copy_as
from .plan import Rows


@dataclass(frozen=True, eq=False)
class ImageSlots:
    """Every row has room for `count` images of `patches` positions. `blank` is the pixels of an unused slot."""

    count: int
    patches: int
    blank: NDArray[np.float32]


@dataclass(frozen=True)
class Cerebras:
    """`Loader(format=Cerebras(...))` sets what `format="cerebras"` leaves at its defaults."""

    pad_id: int = 0
    inverted_mask: bool = False
    slots: ImageSlots | None = None

    def __call__(self, rows: Rows, padded: bool, convert: Convert) -> Batch:
        inputs, labels = copy_as(rows.tokens[:, :-1], np.int32), copy_as(rows.tokens[:, 1:], np.int32)
        # A row's last token is only a label, so its place among the inputs is padding too.
        padding = np.arange(inputs.shape[1], dtype=np.int32) >= rows.lengths[:, None].astype(np.int32) - 1
        if rows.ignored is not None:
            np.copyto(inputs, self.pad_id, where=padding)
            np.copyto(labels, self.pad_id, where=padding)
        if rows.gaps is not None:  # They stay in their documents' sequences, so they are no part of `padding`.
            np.copyto(inputs, self.pad_id, where=rows.gaps[:, :-1])
            np.copyto(labels, self.pad_id, where=rows.gaps[:, 1:])
        fields = {"input_ids": inputs, "attention_mask": self._loss_mask(rows), "labels": labels}
        if self.slots:
            fields = {"text_input_ids": inputs, "loss_mask": fields["attention_mask"], "labels": labels}
            fields |= {"key_padding_mask": padding.astype(np.int32), **_image_fields(rows, self.slots)}
        elif rows.images is not None:
            raise DataError("With images, pass format=Cerebras(slots=ImageSlots(...)), or use from_config.")
        if rows.sequences:
            positions, lengths = position_ids(rows), rows.sequence_lengths()
            to_end = lengths.repeat(lengths).reshape(inputs.shape) - 1 - positions
            spans = np.minimum(to_end, rows.lengths[:, None] - 2 - np.arange(inputs.shape[1]))
            for name, values in (("attention_span", spans), ("position_ids", positions)):
                fields[name] = np.where(padding, 0, values).astype(np.int32)
        return Batch((name, convert(values)) for name, values in fields.items())

    def _loss_mask(self, rows: Rows) -> NDArray[Any]:
        mask: NDArray[Any]
        if rows.ignored is None:
            mask = np.ones(rows.tokens[:, 1:].shape, np.int32)
        elif rows.weights is None or rows.weights.dtype == bool:
            mask = copy_as(~rows.ignored[:, 1:], np.int32)
        else:
            mask = loss_weights(rows)
        return 1 - mask if self.inverted_mask else mask


def _image_fields(rows: Rows, slots: ImageSlots) -> dict[str, NDArray[Any]]:
    count, seq_length = len(rows.tokens), rows.tokens.shape[1] - 1
    places = np.full((count, slots.count, slots.patches), seq_length, np.int32)
    pixels = np.empty((count, slots.count, *slots.blank.shape), np.float32)
    modality, unused = np.zeros((count, seq_length), np.int32), np.ones((count, slots.count), bool)
    if (images := rows.images) is not None and len(images.rows):
        slot = np.arange(len(images.rows)) - images.rows.searchsorted(images.rows)
        found = images.fields["pixel_values"]
        if slot.max() >= slots.count or (images.lengths != slots.patches).any() or found.shape[1:] != slots.blank.shape:
            raise DataError(
                f"These rows do not fit {slots.count} slots of {slots.patches} patches and {slots.blank.shape} pixels."
                " Use mode='pad', and the max_images, num_patches and image_transform that the slots were made for."
            )
        columns = images.columns[:, None] + np.arange(slots.patches)
        places[images.rows, slot], pixels[images.rows, slot], unused[images.rows, slot] = columns, found, False
        modality[images.rows[:, None], columns] = 1
    pixels[unused] = slots.blank
    return {"token_modality_idx": modality, "image_data_loc": places, "image_data": pixels}
