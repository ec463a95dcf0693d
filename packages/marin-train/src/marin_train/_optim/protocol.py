"""What an optimizer is, and how it parts into a rule that is compiled and numbers that are data.

So runs that differ only in rates, betas, epsilon, clipping, schedule or length share one compilation.
"""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
import optax
from numpy.typing import NDArray

from marin_train._digest import digest, is_built_in
from marin_train._errors import TrainError, require_frozen_dataclass, require_range
from marin_train._model.protocol import Model
from marin_train._model.transformer import model_shapes
from marin_train._optim.schedules import Schedule, check_schedule, shares_at
from marin_train._optim.weights import Roles, View, by_name

_MOST_DIGESTED_STEPS = 2**22


class Optimizer(Protocol):
    """A frozen dataclass. Each layer and expert reaches it as a weight of its own, unless it sets `stacked = True`."""

    @property
    def learning_rate(self) -> float: ...
    @property
    def schedule(self) -> Schedule: ...

    def transformation(self, roles: Roles, /) -> optax.GradientTransformation:
        """One step's update of a dict of weights, which has the keys of `roles`.

        In this method each float field is a traced scalar. `learning_rate`, and any field that ends in `_lr`, has
        been multiplied by the schedule.
        """


@dataclass(frozen=True)
class ClassRule:
    """What of an `Optimizer` is compiled in: its class, and the fields that are not data."""

    kind: type
    constants: tuple[tuple[str, Any], ...]
    data: tuple[str, ...]
    digest: str | None = None
    """Of a user's class, so that what was compiled before an edit is not used after it."""

    @property
    def stacked(self) -> bool:
        return bool(dict(self.constants).get("stacked", getattr(self.kind, "stacked", False)))


@dataclass(frozen=True)
class BareRule:
    """An Optax transformation that was given as it is. All of it is compiled in."""

    transformation: optax.GradientTransformation
    digest: str | None = None


Rule: TypeAlias = ClassRule | BareRule


def rule_of(optimizer: Optimizer | optax.GradientTransformation, model: Model) -> Rule:
    rule = BareRule(optimizer) if isinstance(optimizer, optax.GradientTransformation) else _class_rule(optimizer)
    if isinstance(rule, ClassRule) and rule.kind.__module__.startswith("marin_train."):
        return rule
    return dataclasses.replace(rule, digest=_rule_digest(rule, model))


def _class_rule(optimizer: Optimizer) -> ClassRule:
    data = _data_fields(optimizer)
    constants = [(name, value) for name, value in _fields(optimizer).items() if name not in (*data, "schedule")]
    return ClassRule(type(optimizer), tuple(constants), tuple(data))


def _rule_digest(rule: Rule, config: Model) -> str:
    def first_step(settings: dict[str, Any], model: Any, grads: Any) -> Any:
        made = transformation(rule, settings, model)
        return made.update(grads, made.init(model), model)

    model = model_shapes(config)
    try:
        return digest(jax.make_jaxpr(first_step)(abstract_settings(rule), model, model))
    except Exception as error:  # The user's code may raise anything.
        raise TrainError(f"The optimizer fails on this model's weights, taken layer by layer: {error!r}") from error


def optimizer_digest(optimizer: Optimizer | optax.GradientTransformation, rule: Rule, steps: int) -> str | None:
    """Of the rule and of the schedule's values. None where both are built in."""
    if isinstance(optimizer, optax.GradientTransformation) or is_built_in(optimizer):
        return rule.digest
    shares = shares_at(optimizer.schedule, np.arange(0, steps, math.ceil(steps / _MOST_DIGESTED_STEPS)), steps)
    return digest((rule.digest, shares.astype(np.float32)))


def settings_at(
    optimizer: Optimizer | optax.GradientTransformation, step: NDArray[np.integer], steps: int
) -> dict[str, NDArray[np.float64]]:
    """The numbers that the optimizer's rule takes at each of these steps of a run of `steps`."""
    if isinstance(optimizer, optax.GradientTransformation):
        return {}
    share = shares_at(optimizer.schedule, step, steps)
    return {
        name: value * (share if is_rate(name) else np.ones_like(share))
        for name, value in _data_fields(optimizer).items()
    }


def is_rate(name: str) -> bool:
    return name == "learning_rate" or name.endswith("_lr")


def transformation(rule: Rule, settings: Mapping[str, Any], model: Any) -> optax.GradientTransformation:
    """The rule with one step's numbers, acting on trees like `model`."""
    if isinstance(rule, ClassRule):
        view = View.of(model, rule.stacked)
        inner, split = _with_settings(rule, settings).transformation(view.roles), view.split
    else:
        view = View.of(model, stacked=False)
        inner, split = rule.transformation, view.unstack

    def update(grads: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        updates, state = inner.update(split(grads), state, split(weights))
        return view.join(by_name(updates)), state

    return optax.GradientTransformation(lambda weights: inner.init(split(weights)), update)


def check_optimizer(optimizer: Any) -> None:
    """Raises a `TrainError` that names what `optimizer` lacks to be an `Optimizer`. It traces, but compiles nothing."""
    if isinstance(optimizer, optax.GradientTransformation):
        return
    check_members(optimizer)
    name, rule = type(optimizer).__name__, _class_rule(optimizer)
    stack = (2,) if rule.stacked else ()
    shapes = {"embedding": (12, 4), "norm": (*stack, 4), "matrix": (*stack, 4, 8), "head": (12, 4)}
    weights = {role: jax.ShapeDtypeStruct(shape, "float32") for role, shape in shapes.items()}

    def one_step(settings: dict[str, Any], weights: dict[str, Any]) -> tuple[Any, Any, Any]:
        made = _with_settings(rule, settings).transformation({role: role for role in weights})
        if not isinstance(made, optax.GradientTransformation):
            raise TypeError(f"it must return an optax.GradientTransformation, not {type(made).__name__}")
        state = made.init(weights)
        return state, *made.update(weights, state, weights)

    try:
        before, updates, after = jax.eval_shape(one_step, abstract_settings(rule), weights)
    except jax.errors.ConcretizationTypeError as error:
        raise TrainError(
            f"{name}.transformation branches on a traced number. Float fields are traced, so use jnp.where, or "
            'declare the field with field(default=..., metadata={"static": True}).'
        ) from error
    except Exception as error:
        raise TrainError(f"{name}.transformation(self, roles) failed on a small model: {error!r}") from error
    if _shapes(updates) != _shapes(weights):
        raise TrainError(f"{name}'s updates must have the names, shapes and dtypes of the weights.")
    if _shapes(after) != _shapes(before):
        raise TrainError(f"{name}'s state must keep the structure, shapes and dtypes that its init gave it.")


def check_members(optimizer: Any) -> None:
    """The part of `check_optimizer` that needs no tracing."""
    require_frozen_dataclass(optimizer, "optimizer")
    lacking = [f'the field "{name}"' for name in ("learning_rate", "schedule") if name not in _fields(optimizer)]
    if not callable(getattr(optimizer, "transformation", None)):
        lacking.append("the method transformation(self, roles)")
    if lacking:
        raise TrainError(f"The optimizer {type(optimizer).__name__} lacks {' and '.join(lacking)}.")
    require_range(optimizer, "learning_rate", interval="[0, inf)")
    check_schedule(optimizer.schedule)


def abstract_settings(rule: Rule) -> dict[str, jax.ShapeDtypeStruct]:
    return dict.fromkeys(rule.data if isinstance(rule, ClassRule) else (), jax.ShapeDtypeStruct((), "float32"))


def _fields(optimizer: Any) -> dict[str, Any]:
    return {field.name: getattr(optimizer, field.name) for field in dataclasses.fields(optimizer)}


def _data_fields(optimizer: Any) -> dict[str, float]:
    """Rates and floats. A field that is declared a float stays one when it is given as 0."""
    data = {}
    for field in dataclasses.fields(optimizer):
        value = getattr(optimizer, field.name)
        value = field.metadata.get("none_means") if value is None else value
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            is_float = not isinstance(value, numbers.Integral) or "float" in str(field.type)
            if is_rate(field.name) or (is_float and not field.metadata.get("static")):
                data[field.name] = float(value)
    return data


def _with_settings(rule: ClassRule, settings: Mapping[str, Any]) -> Optimizer:
    """Made without its constructor, whose checks cannot read traced numbers."""
    optimizer: Optimizer = object.__new__(rule.kind)
    for name, value in (*rule.constants, *settings.items(), ("schedule", None)):
        object.__setattr__(optimizer, name, value)
    return optimizer


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]
