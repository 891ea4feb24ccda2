"""The order versions of `LMStream`, and how the parts of a split keep to one."""

from ..errors import DataError
from ..util.pytorch import SharedNumbers
from ..util.reports import log

NEWEST = 2
_VERSIONS = (1, 2)


def check_version(version: int) -> None:
    if version not in _VERSIONS:
        raise DataError(f"The state's stream has order version {version!r}, which is unknown. Upgrade lm_dataloader.")


class SplitVersion:
    """The version that the parts of a split, and all their copies, have in common."""

    def __init__(self, asked_for: int | None) -> None:
        if asked_for not in (None, *_VERSIONS):
            raise ValueError(f"version={asked_for!r} is not 1 or 2.")
        self._is_fixed = asked_for is not None
        self._number = SharedNumbers(asked_for or NEWEST)

    @property
    def number(self) -> int:
        return self._number[0]

    def take_from_state(self, version: int) -> None:
        if version == self.number:
            return
        if self._is_fixed:
            raise DataError(
                f"The state was saved with version {version} of the stream's split, and split() was given"
                f" version={self.number}. Pass version={version}."
            )
        self._number[0] = version
        log.warning(
            "The state was saved with version %d of the stream's split, so all its parts now follow that version."
            " To get the same parts from another LMStream, as in an evaluation program, call split(..., version=%d).",
            version,
            version,
        )
