"""Keeps packed documents apart in the collators of `transformers`.

Most of them call `tokenizer.pad`, which adds an `attention_mask` of ones. A model that gets one ignores the boundaries
in `position_ids`, and says nothing. No item can opt out, so `pad` is taught to know ours.
"""

import sys
from collections.abc import Mapping
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from ...util.reports import log


class _PackedPositions(np.ndarray[Any, Any]):
    """The sign is on the array, since the Trainer copies each item into a new dict."""


def as_packed(position_ids: NDArray[Any]) -> NDArray[Any]:
    """The same values, beside which `pad` puts no attention mask."""
    if tokenizers := getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None):
        _teach(tokenizers)
    return position_ids.view(_PackedPositions)


def is_packed(item: object) -> bool:
    """Whether this is one of our packed items, or a copy of one."""
    return isinstance(item, Mapping) and isinstance(item.get("position_ids"), _PackedPositions)


@cache
def _teach(tokenizers: Any) -> None:
    original = tokenizers.pad
    reported: WeakSet[Any] = WeakSet()

    @wraps(original)
    def pad(self: Any, encoded_inputs: Any, *args: Any, **options: Any) -> Any:
        if isinstance(encoded_inputs, list | tuple) and encoded_inputs and is_packed(encoded_inputs[0]):
            options["return_attention_mask"] = False
            if self not in reported:
                reported.add(self)
                log.warning(
                    "tokenizer.pad adds no attention_mask to packed rows, or their documents would see each other."
                )
        return original(self, encoded_inputs, *args, **options)

    tokenizers.pad = pad
