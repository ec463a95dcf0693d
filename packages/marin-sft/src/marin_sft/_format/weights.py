"""The keys by which data sets say what is trained, read as one weight."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from marin_sft._errors import ChatError, describe

_AMOUNTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_TRAINED = (
    *("train", "training", "trainable", "train_on", "do_train", "should_train", "learn", "supervised"),
    *("loss", "has_loss", "compute_loss", "loss_mask", "step_loss_mask"),
)
_NOT_TRAINED = ("masked", "ignore", "no_loss", "skip_loss", "ignore_loss", "mask_loss")
# Tools disagree on which way a "mask" points, and the others give ranges of characters or tokens.
_UNREADABLE = ("mask", "train_detail", "training_detail", "train_details", "training_details", "loss_spans")
WEIGHT_KEYS = frozenset([*_AMOUNTS, *_TRAINED, *_NOT_TRAINED, *_UNREADABLE])

_MAX_WEIGHT = 1e30  # Still finite in float32.
_TRUTH = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def message_weight(message: Mapping[str, Any], parts: object, default: float) -> float | None:
    """What a message and the parts of its content say, or None. A part that says nothing follows its message."""
    own = stated_weight(message)
    if not isinstance(parts, list | tuple):
        return own
    stated = [stated_weight(part) if isinstance(part, Mapping) else None for part in parts]
    if all(weight is None for weight in stated):
        return own
    inherited = default if own is None else own
    weights = {inherited if weight is None else weight for weight in stated}
    if len(weights) > 1:
        raise ChatError("its parts are trained with different weights, and a turn has only one; give them all the same")
    return weights.pop()


def stated_weight(fields: Mapping[str, Any]) -> float | None:
    if WEIGHT_KEYS.isdisjoint(fields):
        return None
    given = {key: value for key, value in fields.items() if key in WEIGHT_KEYS and value not in (None, "", [])}
    if unreadable := [key for key in given if key in _UNREADABLE]:
        raise ChatError(f'"{unreadable[0]}" may say what is trained, and is not read; use a "weight" on each message')
    amounts = {_amount(key, value) for key, value in given.items() if key in _AMOUNTS}
    switches = {truth(key, value) == (key in _TRAINED) for key, value in given.items() if key not in _AMOUNTS}
    if len(amounts) > 1 or len(switches | {amount > 0 for amount in amounts}) > 1:
        raise ChatError(f"the keys {list(given)} disagree on what is trained; keep one")
    return next(iter(amounts or map(float, switches)), None)


def truth(key: str, value: object) -> bool:
    if not isinstance(value, Real | str) or (answer := _TRUTH.get(str(value).strip().lower())) is None:
        raise ChatError(f'"{key}" says what is trained, and must be true or false, not {describe(value)}')
    return answer


def _amount(key: str, weight: Any) -> float:
    if not isinstance(weight, Real) or weight < 0 or not weight <= _MAX_WEIGHT:
        raise ChatError(f"the {key} must be a finite number, zero or more, not {describe(weight)}")
    return weight  # type: ignore[return-value]
