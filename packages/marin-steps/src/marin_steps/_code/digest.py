"""The code digest: a hash of each definition that a run function can reach. Nothing is imported or run for it."""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from marin_steps._canonical import Encoder, Json, dumps
from marin_steps._code.modules import Module, is_released, library_version, locate
from marin_steps._code.syntax import Dotted, Reading, short_hash
from marin_steps._errors import StepError
from marin_steps._identity.step import ArtifactStep

_STARTED = time.time()
_OWN_PACKAGE = __name__.partition(".")[0]

# An imported module keeps running the source that it was imported from, whatever happens to the file.
_as_imported: dict[str, tuple[object, Module]] = {}


@dataclasses.dataclass
class Code:
    parts: dict[str, str] = dataclasses.field(default_factory=dict)
    libraries: set[str] = dataclasses.field(default_factory=set)
    modules: set[Module] = dataclasses.field(default_factory=set)
    unreadable: list[object] = dataclasses.field(default_factory=list)  # Captured objects known only by type.

    def update(self, other: "Code") -> None:
        self.parts |= other.parts
        self.libraries |= other.libraries
        self.modules |= other.modules

    def is_same(self, other: "Code") -> bool:
        return self.parts == other.parts and list(map(id, self.unreadable)) == list(map(id, other.unreadable))

    def versions(self) -> dict[str, str]:
        found = {name: library_version(name) for name in ["python", *sorted(self.libraries)]}
        return {name: version for name, version in found.items() if version}


class Roots(NamedTuple):
    """Where the search for a step's code starts."""

    run: Callable[..., Any]
    classes: tuple[type, ...]
    build_config: Callable[..., Any] | None

    @staticmethod
    def of(step: ArtifactStep[Any]) -> "Roots":
        # What a user's build_config does with a result in its second phase does not show in the fingerprint.
        is_own = str(getattr(step.build_config, "__module__", "")).startswith(f"{_OWN_PACKAGE}.")
        counts = step._request.reads_results and not is_own
        return Roots(step.run, step._request.classes, step.build_config if counts else None)

    @property
    def identity(self) -> object:
        return id(self.run), self.classes, id(self.build_config)


class Sources:
    """Follows names through source files, and parses each only once."""

    def __init__(self) -> None:
        self._modules: dict[str, Module | None] = {}
        self._reached: dict[tuple[Module | None, Dotted, str], Code] = {}
        self._locate, self._visit = functools.cache(locate), functools.cache(self._visit_anew)

    def refresh(self) -> None:
        """Between two runs a module may have been reloaded, or a file edited that only workers import."""
        self._reached.clear()
        self._locate.cache_clear()
        self._visit.cache_clear()
        for path, module in list(self._modules.items()):
            if module is None or (module.name not in sys.modules and module.is_edited()):
                del self._modules[path]

    def code_of(self, roots: Roots) -> Code:
        walk = _LiveWalk(self, roots.run)
        walk.add("run", roots.run)
        for kind in roots.classes:
            walk.follow(kind)
        if roots.build_config is not None:
            walk.follow(roots.build_config, captures=False)
        return walk.code

    def module_at(self, name: str, path: str | None, namespace: dict[str, Any] | None = None) -> Module | None:
        if path is None or not path.endswith(".py"):
            return None
        if namespace is None and getattr(sys.modules.get(name), "__file__", None) == path:
            namespace = vars(sys.modules[name])
        spec = namespace and namespace.get("__spec__")
        known = _as_imported.get(path)
        if namespace and known and known[0] is spec and known[1].name == name:
            return known[1]
        if path not in self._modules or (namespace and known):  # The latter means that it was reloaded.
            try:
                with open(path, "rb") as file:
                    self._modules[path] = Module(name, path, file.read())
            except OSError:
                self._modules[path] = None
        module = self._modules[path]
        if namespace and module:
            _refuse_if_edited_since_import(module, namespace)
            module.namespace = namespace
            _as_imported[path] = spec, module
        return module

    def is_library(self, name: str, path: str | None, home: str) -> bool:
        top = name.partition(".")[0]
        if top == _OWN_PACKAGE:
            return True
        if path is None:
            return top in sys.stdlib_module_names
        return is_released(path) and (top != home or top in sys.stdlib_module_names)

    def reach(self, module: Module | None, path: Dotted, home: str) -> Code:
        """All that is reachable from a dotted name in `module`, or from an absolute one."""
        if (module, path, home) not in self._reached:
            code = Code()
            pending, seen = [(module, path)], set()
            while pending:
                # The length limit ends cycles such as `from .a import a`, which lengthen the path each time.
                if (item := pending.pop()) not in seen and len(item[1]) < 32:
                    seen.add(item)
                    own, used = self._visit(*item, home)
                    code.update(own)
                    pending += used
            self._reached[module, path, home] = code
        return self._reached[module, path, home]

    def _visit_anew(
        self, scope: Module | None, name: Dotted, home: str
    ) -> tuple[Code, list[tuple[Module | None, Dotted]]]:
        """What one name adds to the code, and the names that it uses."""
        code = Code()
        return code, list(self._in_module(scope, name, code) if scope else self._absolute(name, code, home))

    def _in_module(self, module: Module, path: Dotted, code: Code) -> Iterator[tuple[Module | None, Dotted]]:
        name = path[0]
        targets, statements = module.imports.get(name, []), module.statements.get(name, [])
        yield from ((None, target + path[1:]) for target in targets)
        if not targets and not statements:
            yield from ((None, star[:-1] + path) for star in module.imports.get("*", ()))
        else:
            readings = [module.reading(statement) for statement in statements]
            digests = [reading.digest for reading in readings]
            code.parts[f"{module.name}:{name}"] = short_hash(dumps([targets, digests, *module.value_in_memory(name)]))
            code.modules.add(module)
            for reading in readings:
                yield from ((module, used) for used in reading.uses)
                yield from ((None, used) for used in reading.imported)

    def _absolute(self, path: Dotted, code: Code, home: str) -> Iterator[tuple[Module | None, Dotted]]:
        for depth in range(1, len(path) + 1):
            name, rest = ".".join(path[:depth]), path[depth:]
            if (found := self._locate(name)) is None:
                return
            file, folders = found
            if self.is_library(name, file or next(iter(folders), None), home):
                if path[0] not in sys.stdlib_module_names:
                    code.libraries.add(path[0])
                return
            if (module := self.module_at(name, file)) is None:
                continue
            if not rest:  # The module itself is passed around, so any of it may be used.
                yield from ((module, (defined,)) for defined in [*module.statements, *module.imports])
                return
            yield module, rest
            if rest[0] in module.statements or any(t != path[: depth + 1] for t in module.imports.get(rest[0], ())):
                return
            if "__getattr__" in module.statements and not self._locate(f"{name}.{rest[0]}"):
                # A package that exports lazily: look for the name in each of its modules.
                yield module, ("__getattr__",)
                children = (child for folder in folders for child in os.listdir(folder) if child.endswith(".py"))
                yield from ((None, (*path[:depth], c[:-3], *rest)) for c in children if c != "__init__.py")


class _LiveWalk(Encoder):
    """Goes from live objects to their source, and hashes the values that closures and partials carry."""

    def __init__(self, sources: Sources, run: Any) -> None:
        super().__init__()
        self.code = Code()
        self._sources = sources
        self._seen: dict[int, tuple[object, Json]] = {}
        self._home = str(getattr(getattr(run, "func", run), "__module__", "")).partition(".")[0]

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
        return value.fingerprint() if isinstance(value, ArtifactStep) else super()._encode(value, where)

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
            return value.__name__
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
            self.code.update(self._sources.reach(module, path, self._home))

    def _module_of(self, namespace: dict[str, Any]) -> Module | None:
        name, path = namespace.get("__name__", ""), namespace.get("__file__")
        if name == "__main__" and path:  # A script has the same digest when it is run and when it is imported.
            name = getattr(namespace.get("__spec__"), "name", None) or os.path.basename(path).removesuffix(".py")
        return self._sources.module_at(name, path, namespace)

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
            return f"{module.name}:{code.co_name}"
        carried = _carried_by(function)
        if module and (node := module.definition(code)):
            reading: Reading = module.reading(node)
            global_names = _global_names(code)
            self._reach(module, [path for path in reading.uses if path[0] in global_names and path[0] not in carried])
            self._reach(None, reading.imported)
            self.code.modules.add(module)
            # Of a captured module, only what is used counts. What the function changes is state, not code.
            for alias, value in list(carried.items()):
                if isinstance(value, ModuleType):
                    carried[alias] = value.__name__
                    uses = [path[1:] for path in reading.uses if path[0] == alias]
                    self._reach(None, [(*value.__name__.split("."), *path) for path in uses])
            carried = {alias: value for alias, value in carried.items() if alias not in reading.mutated}
            digest = reading.digest
        else:  # A notebook or a prompt has no source file, and its bytecode differs between Python versions.
            carried |= {used: namespace[used] for used in sorted(_global_names(code)) if used in namespace}
            digest = short_hash(_bytecode(code))
        if not captures:
            self.code.parts[where] = digest
            return digest
        for alias, value in carried.items():
            self.add(f"{where}.{alias}", value)
        return digest


def _carried_by(function: FunctionType) -> dict[str, Any]:
    """A function's defaults, and the variables that it closes over."""
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    carried = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            carried[name] = cell.cell_contents
    return carried | (function.__kwdefaults__ or {})


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _global_names(code: CodeType) -> set[str]:
    return {name for inner in _nested(code) for name in inner.co_names}


def _bytecode(code: CodeType) -> str:
    def constant(value: object) -> object:
        if isinstance(value, CodeType):
            return value.co_name
        return sorted(map(ascii, value)) if isinstance(value, frozenset) else value

    return ascii([(inner.co_code, inner.co_names, list(map(constant, inner.co_consts))) for inner in _nested(code)])


def _refuse_if_edited_since_import(module: Module, namespace: dict[str, Any]) -> None:
    """Otherwise a record would credit the file's new code with what the old code, still in memory, made."""
    try:
        if os.path.getmtime(module.path) < _STARTED or "@pytest_ar" in namespace:
            return
        with warnings.catch_warnings(action="ignore"):
            on_disk = {_bytecode(code) for code in _nested(compile(module.source, "", "exec", dont_inherit=True))}
    except (OSError, SyntaxError):
        return
    values = [namespace[name] for name in module.statements if name in namespace]
    values += [member for value in values if isinstance(value, type) for member in vars(value).values()]
    for value in values:
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        if isinstance(value, FunctionType):
            value = inspect.unwrap(value)
        is_own = isinstance(value, FunctionType) and value.__code__.co_filename == module.path
        if is_own and _bytecode(value.__code__) not in on_disk:
            raise StepError(f"{module.path} was edited after it was imported. Reload it, or start Python again.")
