"""The check of keyword arguments that a function takes as `**options`."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from ..errors import DataError


class UnknownArgument(TypeError, DataError):
    """A `TypeError`, as Python raises for such a keyword, and a `DataError`, as for any option that cannot be used."""


def refuse_unknown(
    function_name: str, given: Iterable[str], known: Collection[str], advice: Mapping[str, str] | None = None
) -> None:
    """Raise for the first of the `given` names that is not `known`.

    The message goes on with the sentence that `advice` has for that name, or else with the closest known name.

    >>> refuse_unknown("Loader", ["sed"], ["seed", "shuffle"])
    Traceback (most recent call last):
    UnknownArgument: Loader() got an unexpected keyword argument 'sed'. Did you mean 'seed'?
    """
    for name in given:
        if name not in known:
            hint = hint_for(name, known, advice) or f"help({function_name}) lists those that it takes."
            raise UnknownArgument(f"{function_name}() got an unexpected keyword argument {name!r}. {hint}")


def hint_for(name: str, known: Collection[str], advice: Mapping[str, str] | None = None) -> str | None:
    """A sentence on what to write in place of the unknown `name`, or None if nothing comes close."""
    if advice and name in advice:
        return advice[name]
    # At difflib's usual cutoff, 0.6, names that only share a word such as "_key" would be offered.
    close = get_close_matches(name.lower(), list(known), n=1, cutoff=0.75)
    return f"Did you mean {close[0]!r}?" if close else None
