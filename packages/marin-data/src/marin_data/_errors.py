"""The error for a user's mistake, and the checks that several modules share."""

import numbers
from typing import Any


class DataError(ValueError):
    """A fault in the settings, the input files or a cache. The message says where, and what to do."""


def whole_number(name: str, value: Any, low: int = 0, high: int = 2**62) -> int:
    """`value` as a Python int, so that arithmetic on it cannot overflow and NumPy's ints hash like any other."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise DataError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return int(value)


def missing_extra(purpose: str, extra: str) -> DataError:
    return DataError(f'{purpose} needs the "{extra}" extra. From a clone: pip install "./packages/marin-data[{extra}]"')
