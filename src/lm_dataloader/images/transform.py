"""Pictures to the arrays that a model takes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..util.extras import require
from .decode import Picture, Size, pillow

FITS = ("crop", "pad", "stretch")


@dataclass(frozen=True)
class ImageTransform:
    """Resizes a picture bicubically, and gives `(value / 255 - mean) / std` as float32 of the shape [3, H, W].

    Args:
        size: One side of a square, or (height, width), in pixels.
        fit: `"crop"` keeps the middle, `"pad"` keeps all and fills the rest, and `"stretch"` changes the shape.
        mean: For red, green and blue. The default is CLIP's.
        std: Likewise.
        fill: The colour that `fit="pad"` fills with, from 0 to 255.

    Example:
        >>> lmdl.ImageTransform((32, 48), fit="pad").shape
        (3, 32, 48)
    """

    size: int | Sequence[int] = 224
    fit: str = "crop"
    mean: Sequence[float] = (0.48145466, 0.4578275, 0.40821073)
    std: Sequence[float] = (0.26862954, 0.26130258, 0.27577711)
    fill: Sequence[int] = (0, 0, 0)

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise ValueError(f"size must be a number of pixels, or (height, width); got {self.size!r}.")
        if self.fit not in FITS:
            raise ValueError(f"Unknown fit {self.fit!r}. Choose one of {', '.join(map(repr, FITS))}.")
        if {np.shape(self.mean), np.shape(self.std), np.shape(self.fill)} != {(3,)} or not all(self.std):
            raise ValueError("mean, std and fill take three numbers each, for red, green and blue; no std may be 0.")

    @property
    def shape(self) -> tuple[int, ...]:
        sides = self.size if isinstance(self.size, Sequence) else (self.size, self.size)
        return (3, *map(operator.index, sides))

    def scale(self, size: Size) -> float:
        """By how much a picture of this size is enlarged; when stretching, along the side that shrinks least."""
        _, height, width = self.shape
        return (min if self.fit == "pad" else max)(width / size[0], height / size[1])

    def __call__(self, picture: Picture, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        out = np.empty(self.shape, np.float32) if out is None else out
        mean, std = np.array([self.mean, self.std], np.float32)[:, :, None, None]
        np.copyto(out, np.asarray(self._resized(picture)).transpose(2, 0, 1))
        np.multiply(out, 1 / (255 * std), out=out)
        np.subtract(out, mean / std, out=out)
        return out

    def _resized(self, picture: Picture) -> Picture:
        _, height, width = self.shape
        if self.fit != "pad":
            return _bicubic(picture, (width, height), crop=self.fit == "crop")
        scale = self.scale(picture.size)
        inner = _bicubic(picture, [max(round(side * scale), 1) for side in picture.size], crop=False)
        canvas = pillow().new("RGB", (width, height), tuple(self.fill))
        canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        return canvas


def _bicubic(picture: Picture, size: Sequence[int], crop: bool) -> Picture:
    """Pillow's filter, in a library that is several times as fast."""
    library = require("cykooz_resizer", "Resizing images", "cykooz.resizer")
    method = library.ResizeAlg.convolution(library.FilterType.catmull_rom)
    resized = pillow().new("RGB", tuple(size), None)
    library.Resizer().resize_pil(picture, resized, library.ResizeOptions(method, fit_into_destination=crop))
    return resized
