"""Errors and warnings for the user, and the checks that several modules share."""

import logging
import numbers
import re
from collections.abc import Collection
from typing import Any

# A password may hold a slash. After "host:8080/", though, an @ is part of the path.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+/)\S*|[^/\s]*)@")
_QUERY = re.compile(r"""(?i)(https?://[^\s?]*\?)\S*[^\s"'.,:)]""")

_LOG = logging.getLogger("marin_data")


def without_secrets(text: str) -> str:
    """Hides the user, the password and the query of each URL in `text`, since any of them can be a credential."""
    return _QUERY.sub(r"\1***", _USER_AND_PASSWORD.sub("***@", text)) if "://" in text else text


def log(message: str, level: int = logging.WARNING) -> None:
    _LOG.log(level, without_secrets(message))


class DataError(ValueError):
    """A fault in the settings, the input files or a cache. The message says where, and what to do."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class NoEosError(DataError):
    """The tokenizer has no token that is known to end a text."""

    @property
    def finding(self) -> str:
        """The message, without the advice that only a `TokenizeConfig` can follow."""
        return f"{self.args[0]}."

    def __str__(self) -> str:
        return f"{self.args[0]}, or set `add_eos=False`."


def whole_number(name: str, value: Any, low: int = 0, high: int = 2**62) -> int:
    """`value` as a Python int, so that arithmetic on it cannot overflow and NumPy's ints hash like any other."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise DataError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return int(value)


def whole_count(name: str, value: Any) -> int:
    """A count of 1 or more, which may be written as 1e6."""
    return whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)


def missing_extra(purpose: str, extra: str) -> DataError:
    return DataError(f'{purpose} needs the "{extra}" extra. From a clone: pip install "./packages/marin-data[{extra}]"')


def quoted(names: Collection[str], most: int = 8) -> str:
    shown = ", ".join(f'"{name}"' for name in list(names)[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
