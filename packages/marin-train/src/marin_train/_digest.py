"""A digest of what a function computes, which tells whether a user's class has been edited.

The function is traced, so every value that it uses counts, wherever it comes from. Names, comments and layout do not.
"""

import dataclasses
import hashlib
from collections.abc import Iterator
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

LIBRARIES = f"JAX {jax.__version__} and Optax {optax.__version__}"
"""Other versions may trace the same code to other operations."""


def is_built_in(config: Any) -> bool:
    """Whether a dataclass is of one of this package's classes, and so is every dataclass in its fields."""
    fields = (getattr(config, field.name) for field in dataclasses.fields(config))
    nested = filter(dataclasses.is_dataclass, fields)
    return type(config).__module__.startswith("marin_train.") and all(map(is_built_in, nested))


def digest(value: Any) -> str:
    """Of tuples and lists of plain values, arrays, and traces from `jax.make_jaxpr`."""
    return hashlib.sha256("\0".join(_words(value)).encode()).hexdigest()[:16]


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, ClosedJaxpr):
        yield from _words(value.consts)
        yield from _operations(value.jaxpr)
    elif isinstance(value, Jaxpr):
        yield from _operations(value)
    elif isinstance(value, tuple | list):
        yield f"[{len(value)}]"
        for item in value:
            yield from _words(item)
    elif isinstance(value, type):
        yield value.__name__
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _words(jax.random.key_data(value))
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    elif value is None or isinstance(value, int | float | complex | str | np.dtype | Enum):
        yield str(value)


def _operations(jaxpr: Jaxpr) -> Iterator[str]:
    numbers = {variable: number for number, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def operands(variables: Any) -> list[Any]:
        return [("literal", each.val) if isinstance(each, Literal) else numbers[each] for each in variables]

    for equation in jaxpr.eqns:
        parameters = sorted(item for item in equation.params.items() if item[0] != "name")
        yield from _words((equation.primitive.name, operands(equation.invars), parameters))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    yield from _words(operands(jaxpr.outvars))
