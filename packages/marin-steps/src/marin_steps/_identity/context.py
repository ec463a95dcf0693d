"""What `build_config` is given: placeholders while it is hashed, then the real thing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol, TypeVar, cast

from marin_steps._canonical import Encoder, Json, dumps, sha256
from marin_steps._errors import StepError
from marin_steps._identity.handle import Handle

T = TypeVar("T")


class StepContext(ABC):
    """The steps that `build_config` asks about are the step's dependencies."""

    is_fingerprint: bool
    output_path: str

    @abstractmethod
    def artifact_path(self, step: Handle[Any]) -> str:
        """Where a dependency's files are."""

    @abstractmethod
    def resolved(self, step: Handle[T]) -> T:
        """A dependency's result."""


class FingerprintContext(StepContext):
    is_fingerprint = True
    # Placeholders are absolute, so that resolving one does not bring in the working directory.
    output_path = "/<output>"

    def __init__(self) -> None:
        self.dependencies: dict[int, Handle[Any]] = {}
        self.reads_results = False
        self.reads_files_of: set[str] = set()

    def artifact_path(self, step: Handle[Any]) -> str:
        key = self._depend_on(step)
        self.reads_files_of.add(key)
        return f"/<store>/{key}"

    def resolved(self, step: Handle[T]) -> T:
        self.reads_results = True
        return cast(T, PendingResult(f"<{self._depend_on(step)}>"))

    def _depend_on(self, step: Handle[Any]) -> str:
        if not isinstance(step, Handle):
            raise StepError(f"The context was asked about {step!r}, which is not a step. Adopt outside data first.")
        self.dependencies[id(step)] = step
        return step._key


class Dependency(Protocol):
    def files_path(self) -> str: ...

    def result(self) -> Any: ...


class RunContext(StepContext):
    is_fingerprint = False

    def __init__(self, output_path: str, dependencies: Mapping[str, Dependency]) -> None:
        self.output_path, self._dependencies = output_path, dependencies

    def artifact_path(self, step: Handle[Any]) -> str:
        return self._dependency(step).files_path()

    def resolved(self, step: Handle[T]) -> T:
        return cast(T, self._dependency(step).result())

    def _dependency(self, step: Handle[Any]) -> Dependency:
        if step._key not in self._dependencies:
            raise StepError(
                f"build_config asked about {step} only in its second phase, so that is not a dependency. "
                "Ask about it while ctx.is_fingerprint is true as well."
            )
        return self._dependencies[step._key]


class PendingResult:
    """A result that does not exist yet. It remembers what is done to it, so `fit.rate * 2` hashes as that."""

    def __init__(self, expression: str) -> None:
        self._expression = expression

    def __getattr__(self, name: str) -> PendingResult:
        if name.startswith("_"):
            raise AttributeError(name)
        return PendingResult(f"{self}.{name}")

    def __getitem__(self, key: object) -> PendingResult:
        bounds = (key.start, key.stop, key.step) if isinstance(key, slice) else (key,)
        return PendingResult(f"{self}[{':'.join(map(_operand, bounds))}]")

    def __call__(self, *args: object, **kwargs: object) -> PendingResult:
        named = [f"{name}={_operand(value)}" for name, value in sorted(kwargs.items())]
        return PendingResult(f"{self}({','.join([*map(_operand, args), *named])})")

    def __neg__(self) -> PendingResult:
        return PendingResult(f"(-{self})")

    def __repr__(self) -> str:
        return self._expression

    def __fspath__(self) -> str:
        return f"/{self}"

    def __format__(self, spec: str) -> str:
        return f"{self}:{spec}" if spec else self._expression

    def __hash__(self) -> int:
        return hash(self._expression)

    def _refuse(self, *_: object) -> NoReturn:
        raise StepError(
            f"{self} has no value while the fingerprint is computed, so it cannot be compared, converted or looped "
            "over. Put it in the config as it is and do that in `run`, or branch on ctx.is_fingerprint."
        )

    __bool__ = __iter__ = __len__ = __int__ = __float__ = __index__ = __round__ = __abs__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _operator(template: str) -> Callable[[PendingResult, object], PendingResult]:
    return lambda self, other: PendingResult(template.format(self, _operand(other)))


_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
for _name, _symbol in _OPERATORS.items():
    setattr(PendingResult, f"__{_name}__", _operator(f"({{0}}{_symbol}{{1}})"))
    setattr(PendingResult, f"__r{_name}__", _operator(f"({{1}}{_symbol}{{0}})"))


def _operand(value: object) -> str:
    return str(value) if isinstance(value, PendingResult) else dumps(ConfigEncoder().encode(value, "an operand"))


class ConfigEncoder(Encoder):
    """`key_orders` keeps what the canonical form drops of each mapping that is not sorted already."""

    def __init__(self) -> None:
        super().__init__()
        self.key_orders: dict[str, str] = {}

    def order(self, pairs: list[Json], where: str) -> list[Json]:
        ordered = super().order(pairs, where)
        if any(given is not pair for given, pair in zip(pairs, ordered, strict=True)):
            self.key_orders[where] = sha256([key for key, _ in pairs])[:16]
        return ordered

    def _encode(self, value: Any, where: str) -> Json:
        if isinstance(value, PendingResult):
            return {"result": str(value)}
        if hasattr(type(value), "_key") and isinstance(value, Handle):
            raise StepError(f"{where} is the step {value}. Use ctx.artifact_path(step) or ctx.resolved(step) there.")
        return super()._encode(value, where)
