"""A run's model and training settings, in the one spelling that is fingerprinted.

The default decoder and AdamH are spelt as a recipe's plain numbers. marin-train's classes say the same, but importing
them starts JAX, which takes longer than checking a finished ladder does.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from marin_scaling import ModelShape, OptimizerSettings
from marin_steps import code_identity

if TYPE_CHECKING:
    from marin_train import TrainConfig

ComputeDtype = Literal["auto", "float32", "bfloat16"]

_TOOLKIT = ("marin_train", "marin_scaling", "experiments.runs")
_MOST_LOG_LINES = 2000


@dataclass(frozen=True)
class Numerics:
    """The defaults are Delphi's. `rope_theta` is for a recipe's `ModelShape`: a `ModelConfig` has its own."""

    compute_dtype: ComputeDtype = "bfloat16"
    rope_theta: float = 500_000.0


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The names and fields of this class are in stored fingerprints."""

    model: Any
    """None where the run starts from another model, which brings its own."""
    rope_theta: float | None
    """Only for a `ModelShape`."""
    optimizer: Any
    z_loss: float | None
    """None where the optimizer is `OptimizerSettings`, which hold it."""
    batch_size: int
    steps: int
    seq_len: int
    seed: int
    compute_dtype: ComputeDtype
    own_code: tuple[str, ...]
    """A digest of each class that the user wrote. A fingerprint otherwise knows a class by its name alone."""

    def train_config(self, base_model: Any = None) -> "TrainConfig":
        from marin_train import TrainConfig

        is_plain = isinstance(self.optimizer, OptimizerSettings)
        return TrainConfig(
            model=base_model if self.model is None else model_config(self.model, self.rope_theta),
            optimizer=_as_adamh(self.optimizer) if is_plain else self.optimizer,
            z_loss=self.optimizer.z_loss if is_plain else self.z_loss or 0.0,
            batch_size=self.batch_size,
            steps=self.steps,
            seed=self.seed,
            compute_dtype=self.compute_dtype,
            log_every=math.ceil(self.steps / _MOST_LOG_LINES),
        )


def model_config(model: Any, rope_theta: float | None) -> Any:
    """The model as marin-train takes it."""
    from marin_train import ModelConfig, Rope

    if not isinstance(model, ModelShape):
        return model
    assert rope_theta is not None
    return ModelConfig(**asdict(model), rope=Rope(rope_theta))


def canonical_model(model: Any, rope_theta: float) -> tuple[Any, float | None]:
    """`TrainSettings.model` and `TrainSettings.rope_theta`."""
    if isinstance(model, ModelShape):
        return model, float(rope_theta)
    from marin_train import ModelConfig

    if type(model) is ModelConfig:
        shape = ModelShape(**dimensions(model))
        if model == model_config(shape, model.rope.theta):
            return shape, float(model.rope.theta)
    return _with_floats(model), None


def canonical_optimizer(optimizer: Any, schedule: Any, z_loss: float | None) -> tuple[Any, float | None]:
    """`TrainSettings.optimizer` and `TrainSettings.z_loss`. `schedule` and `z_loss` replace the optimizer's own."""
    if isinstance(optimizer, OptimizerSettings):
        z_loss = optimizer.z_loss if z_loss is None else z_loss
        if schedule is None:
            return _with_floats(replace(optimizer, z_loss=z_loss)), None
        optimizer = _as_adamh(optimizer)
    from marin_train import AdamH, WarmupStableDecay

    if schedule is not None:
        optimizer = replace(optimizer, schedule=schedule)
    if type(optimizer) is AdamH and type(optimizer.schedule) is WarmupStableDecay:
        numbers = vars(optimizer) | vars(optimizer.schedule) | {"z_loss": z_loss or 0.0}
        plain = OptimizerSettings(**{each.name: numbers[each.name] for each in fields(OptimizerSettings)})
        if _as_adamh(plain) == optimizer:
            return _with_floats(plain), None
    return _with_floats(optimizer), float(z_loss or 0)


def dimensions(model: Any) -> dict[str, int]:
    return {each.name: getattr(model, each.name) for each in fields(ModelShape)}


def is_users_own(kind: Callable[..., Any]) -> bool:
    return not kind.__module__.startswith(_TOOLKIT)


def own_code(kinds: Iterable[Callable[..., Any]]) -> tuple[str, ...]:
    """A digest of each class or function that the user wrote."""
    return tuple(code_identity(kind, _TOOLKIT) for kind in kinds if is_users_own(kind))


def _as_adamh(plain: OptimizerSettings) -> Any:
    from marin_train import AdamH, WarmupStableDecay

    numbers = asdict(plain)
    del numbers["z_loss"]
    schedule = WarmupStableDecay(warmup=numbers.pop("warmup"), decay=numbers.pop("decay"))
    return AdamH(**numbers, schedule=schedule)


def _with_floats(value: Any) -> Any:
    """So that `weight_decay=0` and `weight_decay=0.0` give one fingerprint."""
    if not is_dataclass(value) or isinstance(value, type) or is_users_own(type(value)):
        return value
    changes = {}
    for each in fields(value):
        given = getattr(value, each.name)
        is_whole_float = type(given) is int and each.type in (float, float | None)
        changes[each.name] = float(given) if is_whole_float else _with_floats(given)
    return replace(value, **changes)
