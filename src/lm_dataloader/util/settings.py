"""Settings in environment variables."""

import os

from ..errors import DataError


def number_setting(name: str) -> float | None:
    if not (setting := os.environ.get(name)):
        return None
    try:
        return float(setting)
    except ValueError:
        raise DataError(f"{name} is {setting!r}, but must be a number, such as 500.") from None
