"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Sequence

from marin_scaling._errors import ScalingError

_MISSING = {"", "-", "–", "—", "nan", "-nan", "na", "n/a", "null", "none", "diverged", "#n/a", "#num!", "#div/0!"}
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def _pattern(point: str, comma: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{comma}\s'’_]\d{{3}})+"
    return re.compile(rf"([+-]?)(?=[{point}]?\d)({whole})(?:[{point}](\d*))?(?:e([+-]?\d{{1,3}})|\s?([kmbgt]))?")


# By decimal mark.
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_column(name: str, cells: Sequence[tuple[str, str]], mark: str | None = None) -> tuple[list[float], str]:
    """The numbers of (place, text) cells, and the column's decimal mark.

    1,234 and 1.234 can be read two ways. The column's other cells decide; failing that `mark`; and without a `mark`
    the separator is taken to be decimal, as suits a loss.
    """
    readings = [_readings(name, place, text) for place, text in cells]
    shown = {next(iter(options)) for options in readings if len(options) == 1}
    ambiguous = [cell for cell, options in zip(cells, readings, strict=True) if len(set(options.values())) > 1]
    if not shown and mark:
        _refuse_grouped_suffixes(name, ambiguous, len(cells), mark)
    if not shown:
        shown = {mark} if mark else {"," if "," in text else "." for _, text in ambiguous}
    if len(shown) > 1 and ambiguous:
        place, text = ambiguous[0]
        raise ScalingError(
            f"{place}: {text!r} in column {name!r} can be read two ways, since the column mixes decimal points and "
            "decimal commas. Use one of them throughout."
        )
    chosen = "," if shown == {","} else "."
    return [options[chosen] if chosen in options else next(iter(options.values())) for options in readings], chosen


def _refuse_grouped_suffixes(name: str, ambiguous: list[tuple[str, str]], count: int, mark: str) -> None:
    """Some write 1,400B among smaller counts. Otherwise a separator before a suffix may well be a decimal mark."""
    grouped = [(place, text) for place, text in ambiguous if text[-1].isalpha() and mark not in text]
    if grouped and (mark == "," or len(grouped) == count):
        place, text = grouped[0]
        raise ScalingError(
            f"{place}: {text!r} in column {name!r} can be read two ways, since the losses have {mark!r} for a decimal "
            "mark. Use one decimal mark throughout the table, or write the counts in full."
        )


def _readings(name: str, place: str, cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that can read it."""
    text = cell.strip().lstrip("'").lower().replace("−", "-")
    if text in _MISSING or text.lstrip("+-") in ("inf", "infinity"):
        return dict.fromkeys(_PATTERNS, math.nan)
    readings = {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text):
            sign, whole, fraction, exponent, suffix = match.groups("")
            # Nobody groups the digits of a mantissa: 1.234e19 has a decimal point.
            if not exponent or whole.isdigit() or not whole:
                digits = re.sub(r"\D", "", whole)
                readings[mark] = float(f"{sign}0{digits}.{fraction}e{exponent or _POWERS[suffix]}")
    if not readings:
        raise ScalingError(f"{place}: {cell[:40]!r} in column {name!r} is not a number. Correct it, or leave it empty.")
    return readings
