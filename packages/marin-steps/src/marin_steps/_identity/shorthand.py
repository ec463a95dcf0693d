"""Steps from a plain function and its arguments."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from marin_steps._errors import StepError
from marin_steps._identity.context import StepContext
from marin_steps._identity.step import ArtifactStep

T = TypeVar("T")


@overload
def step(
    function: Callable[..., T], /, *, name: str | None = None, version: str = "1", **options: Any
) -> Callable[..., ArtifactStep[T]]: ...
@overload
def step(
    *, name: str | None = None, version: str = "1", **options: Any
) -> Callable[[Callable[..., T]], Callable[..., ArtifactStep[T]]]: ...
def step(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, version: str = "1", **options: Any
) -> Any:
    """Makes calls of `function` give steps: `step(train)(tokens, rate=0.1)`, or use it as a decorator.

    An argument that is a step arrives as its result. A parameter called `output_path` gets the output folder.
    `options` are those of `ArtifactStep`.
    """
    if function is None:
        return functools.partial(step, name=name, version=version, **options)
    step_name = name or getattr(function, "__name__", "")
    signature = inspect.signature(function)
    given = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "output_path"])

    @functools.wraps(function)
    def run(config: dict[str, Any]) -> Any:
        call = inspect.BoundArguments(signature, config)
        return function(*call.args, **call.kwargs)

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> ArtifactStep[Any]:
        try:
            call = given.bind(*args, **kwargs)
        except TypeError as error:
            raise StepError(f"{step_name}: {error}.") from None
        call.apply_defaults()
        arguments = _replace_steps(call.arguments, lambda dependency: dependency)  # A copy: lists get appended to.

        def build_config(ctx: StepContext) -> Any:
            config = _replace_steps(arguments, ctx.resolved)
            return {**config, "output_path": ctx.output_path} if "output_path" in signature.parameters else config

        return ArtifactStep(step_name, version, run, build_config, **options)

    return make


def _replace_steps(value: Any, replace: Callable[[ArtifactStep[Any]], Any]) -> Any:
    if isinstance(value, ArtifactStep):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(_replace_steps(item, replace) for item in value)
    if isinstance(value, Mapping):
        kind = OrderedDict if isinstance(value, OrderedDict) else dict
        return kind((key, _replace_steps(item, replace)) for key, item in value.items())
    return value
