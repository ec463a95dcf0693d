"""What a compiled function holds and uses."""

import contextlib
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def carried_by(function: FunctionType) -> dict[str, Any]:
    """A function's defaults, and the variables that it closes over."""
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    carried = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            carried[name] = cell.cell_contents
    return carried | (function.__kwdefaults__ or {})


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def global_names_of(code: CodeType) -> set[str]:
    return {name for inner in nested(code) for name in inner.co_names}


def bytecode(code: CodeType) -> str:
    def constant(value: object) -> object:
        if isinstance(value, CodeType):
            return value.co_name
        return sorted(map(ascii, value)) if isinstance(value, frozenset) else value

    return ascii([(inner.co_code, inner.co_names, list(map(constant, inner.co_consts))) for inner in nested(code)])
