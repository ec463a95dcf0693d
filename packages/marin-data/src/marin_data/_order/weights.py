"""Turns weights as people write them into whole numbers, so that 1:2:3 and 0.1:0.2:0.3 are one mixture."""

import difflib
import math
import numbers
from collections.abc import Collection, Mapping
from fractions import Fraction

from marin_data._errors import DataError, quoted

# Divisible by every number up to 16 and by a million, so that everyday shares are held exactly.
UNITS = 720_720 * 10**5
# Not one half, which a share such as 1/1024 hits exactly, leaving the result to floating-point noise.
_ROUND_UP = Fraction(499, 1000)


def quantise(weights: Mapping[str, float]) -> dict[str, int]:
    """Units for each source of positive weight, in order of name. They sum to `UNITS`."""
    exact = {name: Fraction(float(weights[name])) for name in sorted(weights) if weights[name] > 0}
    total = sum(exact.values())
    units, running, given = {}, Fraction(0), 0
    for name, weight in exact.items():
        running += weight
        units[name] = math.floor(running * UNITS / total + _ROUND_UP) - given
        given += units[name]
    return units


def checked_shares(weights: Mapping[str, float], sources: Collection[str], when: str = "") -> dict[str, float]:
    """The positive weights as shares that sum to 1 and that `quantise` keeps as they are."""
    if not isinstance(weights, Mapping):
        raise DataError(f"The weights{when} must map each source to a number, not be {weights!r}.")
    for name, weight in weights.items():
        require_source(name, sources, f"There is a weight{when} for")
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= weight < math.inf:
            raise DataError(f'The weight of "{name}"{when} is {weight!r}. It must be a finite number, 0 or more.')
    units = quantise(weights)
    if not units:
        zeros = f" ({quoted(weights)}: 0)" if weights else ""
        raise DataError(f"No source has a weight above 0{when}{zeros}. Give at least one a positive weight.")
    for name, count in units.items():
        if count == 0:
            raise DataError(f'The weight of "{name}"{when} is under 1 part in {UNITS:,}. Raise it, or set it to 0.')
    return {name: count / UNITS for name, count in units.items()}


def require_source(name: str, sources: Collection[str], subject: str) -> None:
    if name not in sources:
        nearest = difflib.get_close_matches(str(name), list(sources), n=1)
        advice = f'Did you mean "{nearest[0]}"?' if nearest else f"The sources are {quoted(sources)}."
        raise DataError(f'{subject} "{name}", which is not a source. {advice}')
