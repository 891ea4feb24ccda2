"""Decompression that reads every stream of a file, and notices when the last one is cut short."""

import bz2
import lzma
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isal import igzip_lib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 2**20
_INPUT_BYTES = 2**17  # The rest of the input is copied at each stream's end, and some files have one for each record.
_HEADER_BYTES = 2**12  # isal misreads some gzip headers that come in two parts.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    # The window is for files made with `zstd --long=31`.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}


class DamagedError(Exception):
    """The rest of a file cannot be read. The message says why, and what to do."""


def decompress(pieces: Iterable[bytes], compression: str) -> Iterator[bytes]:
    # The standard library's file objects take a damaged later stream for trailing garbage, and drop it silently.
    stream = None
    inputs = (piece[at : at + _INPUT_BYTES] for piece in pieces for at in range(0, len(piece), _INPUT_BYTES))
    for data in inputs:
        while data or (stream and not (stream.eof or stream.needs_input)):
            if stream is None or stream.eof:
                if stream and not (data := data.lstrip(b"\0")):  # Tapes and xz pad between streams.
                    break
                while len(data) < _HEADER_BYTES and (more := next(inputs, None)):
                    data += more
                stream = _DECOMPRESSORS[compression]()
            try:
                output = stream.decompress(data, _PIECE_BYTES)
            except (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError) as error:
                raise DamagedError(f"this is not valid {compression} data ({error}). Fetch the file again.") from None
            data = stream.unused_data if stream.eof else b""
            yield output
    if not (stream and stream.eof):
        raise DamagedError(f"the {compression} data is truncated. Fetch the file again.")
