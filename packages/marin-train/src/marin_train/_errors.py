"""The errors that a user can cause or cure, and the checks that configs share."""

import dataclasses
import math
import numbers
import re

_USER_AND_PASSWORD = re.compile(r"(?<=://)([^/\s:]*:\S*|[^/\s]*)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]*=[^\s'\"]*")


def redact(text: str) -> str:
    """The text, without the user, password and query of any URL in it. A query may hold a token."""
    return _QUERY.sub(r"\1***", _USER_AND_PASSWORD.sub("***@", text))


class TrainError(ValueError):
    """Something in a config, the data or a stored file stops the work. The message says what to do."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class Diverged(TrainError):
    """The loss blew up, or the gradient stopped being finite. Nothing from that step on was saved."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause = cause
        """The finding alone, such as "the validation loss is nan at step 12"."""
        self._advice = advice

    def __str__(self) -> str:
        return f"Training diverged: {self.cause}. {self._advice}".rstrip()


class Preempted(TrainError):
    """The run was asked to stop, and did so after it had saved. The same call resumes it."""


def require_counts(owner: object, *names: str, minimum: int = 1) -> None:
    """Check that the named fields of a config are whole numbers of at least `minimum`."""
    for name in names:
        value = getattr(owner, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
            raise TrainError(
                f"{type(owner).__name__}.{name} must be a whole number of at least {minimum}, not {value!r}."
            )


def require_range(owner: object, *names: str, interval: str = "(0, inf)") -> None:
    """Check that the named fields of a config are numbers in an interval written as in mathematics: "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))
    for name in names:
        value = getattr(owner, name)
        number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
        if not (low < number < high or (number, interval[0]) == (low, "[") or (number, interval[-1]) == (high, "]")):
            raise TrainError(f"{type(owner).__name__}.{name} must be a number in {interval}, not {value!r}.")


def require_choice(owner: object, name: str, choices: tuple[str, ...]) -> None:
    value = getattr(owner, name)
    if value not in choices:
        raise TrainError(f"{type(owner).__name__}.{name} must be one of {', '.join(choices)}, not {value!r}.")


def require_frozen_dataclass(value: object, what: str) -> None:
    """What a user defines is compared, hashed and recorded by its fields."""
    if isinstance(value, type):
        raise TrainError(f"The {what} must be an instance, {value.__name__}(...), and not the class itself.")
    if not dataclasses.is_dataclass(value):
        raise TrainError(f"The {what} must be a frozen dataclass, and {value!r} is not a dataclass.")
    name = type(value).__name__
    if not value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        raise TrainError(f"The {what} {name} is not frozen. Declare it with @dataclass(frozen=True).")
    for field in dataclasses.fields(value):
        try:
            hash(getattr(value, field.name))
        except TypeError:
            raise TrainError(f"{name}.{field.name} cannot be hashed. Use numbers, strings and tuples.") from None
