"""One finished run, as every analysis takes it."""

import math
from dataclasses import dataclass, field

from marin_scaling._errors import ScalingError
from marin_scaling._text import count

# For a field that stored results lack: it counts in a fingerprint only where it is set.
ADDED_LATER = {"fingerprint": "unless_default"}


@dataclass(frozen=True)
class TaskScore:
    """A run on one task. `accuracy` is a share from 0 to 1, or NaN, and `bits_per_byte` is of the right answers."""

    task: str
    accuracy: float
    bits_per_byte: float | None = None


@dataclass(frozen=True)
class IsoFlopRecord:
    """A run's size and its final `metric`, a loss that is positive and better when lower. NaN marks a diverged run.

    `budget` is the nominal IsoFLOP budget. Runs without one are grouped by `flops`. Runs of two labels with one
    `seed` are compared as a pair. `unique_tokens` is the size of the corpus, where the run may have repeated it.
    """

    tokens: float
    metric: float
    flops: float
    params: float
    label: str
    budget: float | None = None
    name: str | None = None
    seed: int | str | None = field(default=None, metadata=ADDED_LATER)
    unique_tokens: float | None = field(default=None, metadata=ADDED_LATER)
    tasks: tuple[TaskScore, ...] = field(default=(), metadata=ADDED_LATER)

    def __post_init__(self) -> None:
        # NumPy integers wrap around at 2^63, which 6 x params x tokens passes at only 1e19 FLOPs.
        for name in ("tokens", "metric", "flops", "params", "budget", "unique_tokens"):
            value = getattr(self, name)
            if value is not None or name not in ("budget", "unique_tokens"):
                object.__setattr__(self, name, _as_float(name, value))
        object.__setattr__(self, "tasks", tuple(self.tasks))


@dataclass(frozen=True)
class LeftOut:
    """A run that no fit uses, and why."""

    record: IsoFlopRecord
    reason: str


def _as_float(name: str, value: float | None) -> float:
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise ScalingError(f"A run's {name} must be a number, not {value!r}.") from None


def positive(name: str, value: float) -> float:
    """`value` as a float, or an error if it is not a finite number above zero."""
    if not 0 < value < math.inf:
        raise ScalingError(f"{name} must be a finite number above zero, not {value!r}.")
    return float(value)


def epochs(record: IsoFlopRecord) -> float:
    """How often the run read each token that it read."""
    return max(1.0, record.tokens / record.unique_tokens) if record.unique_tokens else 1.0


def describe(record: IsoFlopRecord) -> str:
    return record.name or f"the run of {count(record.params)} parameters and {count(record.tokens)} tokens"
