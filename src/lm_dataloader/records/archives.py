"""Keeps the training and held-out members of an archive apart."""

import re

from ..storage.held_out import mixture_of, refuse_mixture

_EARLY_NAMES = 128
_MAX_NAMES = 2**17
_NUMBER = re.compile("[0-9]+")


class MemberNames:
    """The names seen so far in one archive. A tar archive shows each only when its turn comes."""

    def __init__(self, archive: str, check_early: bool) -> None:
        self._archive = archive
        self._check_early = check_early
        self._names: dict[str, str] = {}  # One name stands for all that differ from it only in their numbers.

    def add(self, name: str) -> None:
        pattern = _NUMBER.sub("0", name)
        if pattern in self._names:
            return
        if len(self._names) == _MAX_NAMES:  # Memory stays bounded, and the first names still meet the last.
            self.check()
            self._names = dict(list(self._names.items())[:_EARLY_NAMES])
        self._names[pattern] = name
        if self._check_early and len(self._names) <= _EARLY_NAMES:
            self.check()

    def check(self) -> None:
        remedy = "Unpack the archive, and choose files with a glob or a list."
        refuse_mixture(self._archive, mixture_of(self._names.values()), remedy)
