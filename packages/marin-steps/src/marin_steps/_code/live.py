"""From live objects to their source."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from marin_steps._canonical import Encoder, Json, dumps
from marin_steps._code.bytecode import bytecode, carried_by, global_names_of
from marin_steps._code.loading import split_name
from marin_steps._code.modules import Module
from marin_steps._code.reach import Code, Name, Sources
from marin_steps._code.syntax import Dotted, Reading, short_hash
from marin_steps._errors import StepError
from marin_steps._identity.handle import Handle


def home_of(function: Any) -> str:
    return _module_of_function(function).partition(".")[0]


def _module_of_function(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def module_label(function: Any) -> str:
    """The name of the module that defines a function, as the parts of a code digest have it."""
    name = _module_of_function(function)
    return split_name(_module_name(getattr(sys.modules.get(name), "__dict__", {"__name__": name})))[1]


def _module_name(namespace: dict[str, Any]) -> str:
    name, path = namespace.get("__name__", ""), namespace.get("__file__")
    if name == "__main__" and path:  # A script has the same digest when it is run and when it is imported.
        name = getattr(namespace.get("__spec__"), "name", None) or os.path.basename(path).removesuffix(".py")
    return str(name)


class LiveWalk(Encoder):
    """Also hashes the values that closures and partials carry."""

    def __init__(self, sources: Sources, home: str) -> None:
        super().__init__()
        self.code = Code()
        self._sources = sources
        self._seen: dict[int, tuple[object, Json]] = {}
        self._home = home  # The top-level package of the run function, which never counts as a library.
        self.roots: list[Name] = []  # Where it went on into source files.

    def add(self, label: str, value: object) -> None:
        try:
            self.code.parts[label] = short_hash(dumps(self.encode(value, label)))
        except StepError:
            self.code.parts[label] = short_hash(dumps(self._unreadable(value)))

    def follow(self, value: Any, captures: bool = True) -> None:
        if isinstance(value, FunctionType):
            self._function(value, "build_config", captures)
        else:
            self.other(value, getattr(value, "__name__", "build_config"))

    def class_name(self, kind: type) -> str:
        self.other(kind, kind.__name__)
        return kind.__name__

    def _encode(self, value: Any, where: str) -> Json:
        return value.fingerprint() if isinstance(value, Handle) else super()._encode(value, where)

    def other(self, value: Any, where: str) -> Json:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            self._seen[id(value)] = value, self._describe(value, where)
        return self._seen[id(value)][1]

    def _describe(self, value: Any, where: str) -> Json:
        if isinstance(value, FunctionType):
            return self._function(value, where)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            self._reach(None, [tuple(value.__name__.split("."))])
            return split_name(value.__name__)[1]
        if isinstance(value, functools.partial):
            return self._encode([value.func, value.args, value.keywords], where)
        if isinstance(value, MethodType):
            return self._encode([value.__func__, value.__self__], where)
        if isinstance(value, property):
            return self._encode(value.fget, where)
        if callable(value) or isinstance(value, classmethod):
            if (wrapped := getattr(value, "__wrapped__", None)) is not None:
                return self._encode(wrapped, where)
            if type(value).__name__ in ("builtin_function_or_method", "ufunc"):
                return value.__name__
        if not self._is_library(type(value)) and hasattr(value, "__dict__"):
            return [self.class_name(type(value)), self._encode(vars(value), where)]
        with contextlib.suppress(TypeError, ValueError, BufferError):
            return short_hash(memoryview(value).tobytes().hex())
        return self._unreadable(value)

    def _unreadable(self, value: object) -> Json:
        self.code.unreadable.append(value)
        return type(value).__name__

    def _is_library(self, kind: type) -> bool:
        path = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return self._sources.is_library(kind.__module__, path, self._home)

    def _reach(self, module: Module | None, paths: Iterable[Dotted]) -> None:
        for path in paths:
            self.roots.append((module, path))
            self.code.update(self._sources.reach(module, path, self._home))

    def _module_of(self, namespace: dict[str, Any]) -> Module | None:
        return self._sources.module_at(_module_name(namespace), namespace.get("__file__"), namespace)

    def _class(self, kind: type) -> Json:
        if self._is_library(kind):
            self._reach(None, [(kind.__module__.partition(".")[0],)])
            return kind.__name__
        module = self._module_of(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
        outermost = kind.__qualname__.partition(".")[0]
        if module and "<locals>" not in kind.__qualname__ and outermost in module.statements:
            self._reach(module, [(outermost,)])
            return kind.__name__
        for name, member in vars(kind).items():
            is_generated = isinstance(member, FunctionType) and hasattr(kind, "__dataclass_fields__") and "__" in name
            is_plain = not name.startswith("_") and type(member) in (bool, int, float, str, tuple)
            is_method = isinstance(member, FunctionType | property | staticmethod | classmethod)
            if is_plain or (is_method and (not is_generated or name in ("__call__", "__post_init__"))):
                self.add(f"{kind.__name__}.{name}", member)
        return [kind.__name__, [self.class_name(base) for base in kind.__bases__]]

    def _function(self, function: FunctionType, where: str, captures: bool = True) -> Json:
        code, namespace = function.__code__, function.__globals__
        if self._sources.is_library(name := namespace.get("__name__", ""), namespace.get("__file__"), self._home):
            self._reach(None, [(name.partition(".")[0],)])
            wrapped = getattr(function, "__wrapped__", None)
            return self._encode(wrapped, where) if wrapped and captures else f"{name}:{code.co_qualname}"
        module = self._module_of(namespace) if code.co_filename == namespace.get("__file__") else None
        if module and module.is_top_level(code):
            self._reach(module, [(code.co_name,)])
            return f"{module.label}:{code.co_name}"
        carried = carried_by(function)
        if module and (node := module.definition(code)):
            reading: Reading = module.reading(node)
            global_names = global_names_of(code)
            self._reach(module, [path for path in reading.uses if path[0] in global_names and path[0] not in carried])
            self._reach(None, map(module.absolute, reading.imported))
            self.code.modules.add(module)
            # Of a captured module, only what is used counts. What the function changes is state, not code.
            for alias, value in list(carried.items()):
                if isinstance(value, ModuleType):
                    carried[alias] = split_name(value.__name__)[1]
                    uses = [path[1:] for path in reading.uses if path[0] == alias]
                    self._reach(None, [(*value.__name__.split("."), *path) for path in uses])
            carried = {alias: value for alias, value in carried.items() if alias not in reading.mutated}
            digest = reading.digest
        else:  # A notebook or a prompt has no source file, and its bytecode differs between Python versions.
            carried |= {used: namespace[used] for used in sorted(global_names_of(code)) if used in namespace}
            digest = short_hash(bytecode(code))
        if not captures:
            self.code.parts[where] = digest
            return digest
        for alias, value in carried.items():
            self.add(f"{where}.{alias}", value)
        return digest
