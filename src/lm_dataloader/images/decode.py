"""Image files to upright RGB pictures."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..util.extras import require

Picture = Any  # A `PIL.Image.Image`.
Size = tuple[int, int]  # Width and height.

# Pillow reads more, and starts other programs for some.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


class Undecodable(Exception):
    """Says what is wrong with an image, as the rest of a sentence."""


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "Reading images", "pillow")


@contextmanager
def _opened(file: bytes | Path) -> Iterator[Picture]:
    library = pillow()
    try:
        with library.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS) as picture:
            if picture.mode in ("I", "F"):
                raise ValueError("its 32-bit values have no set range")
            yield picture
    except library.UnidentifiedImageError:
        raise Undecodable(f"is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # Decoders fail in many ways.
        raise Undecodable(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None


def check(file: bytes | Path, whole: bool) -> None:
    """Read the header, or with `whole` the pixels too."""
    if whole:
        decode(file, lambda size: 1 / 8)
    else:
        with _opened(file):
            pass


def upright_size(file: bytes | Path) -> Size:
    with _opened(file) as picture:
        return _upright_size(picture)


def _upright_size(picture: Picture) -> Size:
    width, height = picture.size
    turned = picture.format != "TIFF" and picture.getexif().get(_ORIENTATION) in _QUARTER_TURNS  # TIFF allows for it.
    return (height, width) if turned else (width, height)


def decode(file: bytes | Path, scale: Callable[[Size], float] | None = None) -> Picture:
    """`scale` says how much smaller the picture may be. A JPEG decodes faster at a half, a quarter or an eighth."""
    with _opened(file) as picture:
        if scale:
            factor = scale(_upright_size(picture))
            picture.draft(None, tuple(math.ceil(side * factor) for side in picture.size))
        picture.decodermaxblock = 2**24  # In one call, so that threads do not queue for the GIL between blocks.
        pillow("ImageOps").exif_transpose(picture, in_place=True)
        picture.load()
        return _as_rgb(picture)


def _as_rgb(picture: Picture) -> Picture:
    library = pillow()
    if picture.mode.startswith("I;16"):  # `convert` would clip it to white.
        picture = library.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = library.alpha_composite(library.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        colours = pillow("ImageCms")
        return colours.profileToProfile(picture, io.BytesIO(profile), colours.createProfile("sRGB"), outputMode="RGB")
    return picture if picture.mode == "RGB" else picture.convert("RGB")
