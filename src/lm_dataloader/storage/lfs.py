"""A clone made without Git LFS has a few lines of text in place of each large file, under that file's name."""

import re

MAX_POINTER_BYTES = 1024
POINTER_PROBLEM = "this is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."

_POINTER = re.compile(
    rb"version https://git-lfs\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:\w+\r?\nsize [0-9]+\s*",
)


def is_pointer(data: bytes) -> bool:
    """Whether a file with these contents is a pointer. A text that quotes one is not."""
    return _POINTER.fullmatch(data) is not None
