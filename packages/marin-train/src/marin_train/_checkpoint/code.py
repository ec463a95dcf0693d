"""A digest of the user's own code in a model or an optimizer, which tells two classes of one name apart.

It follows bytecode, so comments, layout and the file's name do not count, and a class needs no source file.
"""

import dataclasses
import dis
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from marin_train._checkpoint.flow import steps_of

PYTHON = sys.implementation.cache_tag
"""Digests can be compared only where this is the same."""

_LITERALS = (type(None), bool, int, float, complex, str, bytes)
_BOOKKEEPING = ("_abc_impl", "_is_protocol", "_is_runtime_protocol")


def code_digest(value: Any) -> str | None:
    """None for a value that holds no code but marin-train's and the libraries'."""
    walk = _Walk()
    words = list(walk.words(value))
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:16] if walk.seen else None


class _Walk:
    def __init__(self) -> None:
        self._homes = {"__main__"}
        """Packages that count as the user's, even if they are installed."""
        self.seen: set[Any] = set()

    def words(self, value: Any, constant: bool = False) -> Iterator[str]:
        """A number counts only as a `constant` of the code, since a checkpoint records the fields by themselves."""
        if isinstance(value, _LITERALS):
            yield from [repr(value)] * constant
        elif isinstance(value, tuple):
            for item in value:
                yield from self.words(item, constant)
        elif isinstance(value, frozenset):
            yield from sorted(word for item in value for word in self.words(item, constant))
        elif isinstance(value, type | FunctionType) and self._is_users(value):
            if value not in self.seen:
                self.seen.add(value)
                yield from self._class(value) if isinstance(value, type) else self._function(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            self._homes |= set() if constant else {_package(type(value))}
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            yield from self.words((type(value), *fields), constant)
        elif isinstance(value, partial):
            yield from self.words((value.func, value.args, *value.keywords.items()), True)
        elif isinstance(value, property | cached_property):
            yield from self.words(value.fget if isinstance(value, property) else value.func)
        elif callable(value) or isinstance(value, classmethod):
            yield getattr(value, "__name__", "")
            yield from self.words(type(value)) if self._is_users(type(value)) else ()
            if inner := getattr(value, "__wrapped__", None):  # Such as a static method, or a jitted function.
                yield from self.words(inner)

    def _class(self, kind: type) -> Iterator[str]:
        fields = getattr(kind, "__dataclass_fields__", ())
        for name, member in sorted(vars(kind).items()):
            is_generated = name in _BOOKKEEPING or (name.startswith("__") and name != "__call__")
            if not is_generated and name not in fields:
                yield from self.words((name, member), True)
        yield from self.words(kind.__bases__)

    def _function(self, function: FunctionType) -> Iterator[str]:
        yield from self._code(function.__code__, function.__globals__)
        yield from self.words((function.__defaults__, *(function.__kwdefaults__ or {}).items()), True)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield from self.words(cell.cell_contents, True)

    def _code(self, code: CodeType, scope: Mapping[str, Any]) -> Iterator[str]:
        named: Any = None
        for step, name, followers in steps_of(code):
            yield f"{name} {followers}"
            argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            if isinstance(argument, CodeType):
                yield from self._code(argument, scope)
            elif step.opcode not in dis.hasjrel:
                yield from self.words(argument, True)
            if step.opname == "LOAD_GLOBAL":
                named = scope.get(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(named, ModuleType):
                named = vars(named).get(step.argval) if self._is_users(named) else None
            else:
                named = None
            yield from self.words(named, True) if named is not None else ()

    def _is_users(self, thing: Any) -> bool:
        package = _package(thing)
        if package in ("marin_train", "builtins"):
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_library = "-packages" in file or package in sys.stdlib_module_names
        return package in self._homes or not is_library


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(name).partition(".")[0]
