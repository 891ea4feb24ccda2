"""Short hashes of plain data."""

import json
from typing import Any

import xxhash


def checksum_of(value: Any) -> str:
    """The same after a trip through JSON, or through a checkpoint that reorders keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_of(value: Any) -> str:
    """Of a value whose `repr` says all that matters. Saved states hold some, so it may never change."""
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
