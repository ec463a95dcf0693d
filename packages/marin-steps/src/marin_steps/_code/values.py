"""The values that a step's global names hold, which its source does not show.

They may have been computed, read from a file or the environment, or filled in by other code. Each gives a part of the
code digest that is compared only if both sides have it, since only an imported module has values.
"""

import ast
import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from marin_steps._canonical import Json, dumps
from marin_steps._code.at_import import at_import, called_at_import
from marin_steps._code.bytecode import carried_by
from marin_steps._code.live import LiveWalk
from marin_steps._code.loading import split_name
from marin_steps._code.modules import Module
from marin_steps._code.reach import Code, Name, Sources
from marin_steps._code.syntax import Dotted, short_hash
from marin_steps._code_parts import FILE, IMPORTED, INDIRECT, VALUE

_SHOWN_BY_REPR = {"builtins.complex", "builtins.range", "builtins.slice", "decimal", "fractions", "datetime", "uuid"}
_NAMESPACES = {"types.SimpleNamespace", "argparse.Namespace"}
_SET_BY_PYTHON = {"__name__", "__file__", "__doc__", "__package__", "__path__", "__spec__", "__builtins__"}
_READ_ANY_NAME = {"globals", "eval", "exec"}
_NO_DATA = {"logging", "typing", "_thread", "types.UnionType", "types.GenericAlias", "builtins.object"}
_LARGEST_ARRAY = 1 << 28  # In bytes. A larger one is likely to be mapped from a disk.


class _Held(NamedTuple):
    digest: str
    definitions: tuple[Name, ...]  # Of the functions and classes in it.
    is_complete: bool  # Otherwise some object in it is known only by its type.


class Values:
    """As they are now. Make a new one whenever they may have changed."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._held: dict[tuple[Module, Dotted, str], _Held] = {}
        self._unimported: set[Module] = set()
        self.code_from = functools.cache(self._code_from)

    def ignore_what_steps_changed(self) -> None:
        """After steps have run in this process. What they filled is a cache, and no part of any step's code."""
        for (module, path, home), before in self._held.items():
            if self._read(module, path, home).digest != before.digest:
                module.changed_by_steps.add(path[0])
        for module in self._unimported:
            module.is_imported_by_step |= module.name in sys.modules

    def _code_from(self, roots: tuple[Name, ...], home: str) -> Code:
        direct, code = Code(), Code()
        for root in roots:
            direct.update(self.sources.reach(*root, home))
        pending, seen = list(roots), set[Name]()
        for each in direct.modules:
            names = [name for name in each.imports if f"{each.label}:{name}" in direct.parts]
            settings = at_import(each).settings_of({target[0] for name in names for target in each.imports[name]})
            pending += _add_statements(each, "(its settings of other modules)", settings, code)
        while pending:
            module, path = name = pending.pop()
            if name in seen or len(path) >= 32:
                continue
            seen.add(name)
            own, used = self.sources.visit(module, path, home)
            code.modules |= own.modules
            code.parts |= {part + INDIRECT: digest for part, digest in own.parts.items() if part not in direct.parts}
            pending += self._add_value(module, path, home, used, direct, code) if module else used
        for module in code.modules | direct.modules:
            if not module.has_values:
                self._unimported.add(module)
            if at_import(module).has_effects:
                code.parts[f"{module.label}:{FILE}"] = module.digest
                code.parts |= {f"{module.label}:{IMPORTED}": ""} if module.has_values else {}
        return code

    def _add_value(
        self, module: Module, path: Dotted, home: str, used: list[Name], direct: Code, code: Code
    ) -> list[Name]:
        """Returns the names to go on to. `used` are those that the name's statements use."""
        name = path[0]
        statements = module.statements.get(name, [])
        imports, is_module = module.imports.get(name, []), isinstance(module.namespace.get(name), ModuleType)
        is_plain_import = not statements and (len(imports) == 1 or (not imports and is_module))
        if name in _READ_ANY_NAME and not statements:
            return [(module, (each,)) for each in [*module.statements, *module.imports]]
        if is_plain_import or name in _SET_BY_PYTHON or not self._is_comparable(module, name, direct):
            return used
        path = _attributes_held(module, path)
        if (module, path, home) not in self._held:
            self._held[module, path, home] = self._read(module, path, home)
        held = self._held[module, path, home]
        code.parts[f"{module.label}:{'.'.join(path)}{VALUE}"] = held.digest
        if not statements or any(isinstance(each, ast.FunctionDef | ast.ClassDef) for each in statements):
            return [*used, *held.definitions]
        if held.is_complete:
            return list(held.definitions)  # How the value was made no longer matters.
        calls = at_import(module).calls_that_use(name)
        return [*used, *held.definitions, *_add_statements(module, f"(the calls that set up {name})", calls, code)]

    def _is_comparable(self, module: Module, name: str, direct: Code) -> bool:
        if not module.has_values or name not in module.namespace or name in module.changed_by_steps:
            return False
        effects = at_import(module)
        if effects.starts_as_written(name):
            # A cache: the step's own code fills it, with functions that no import has called.
            fillers = set(_functions_that_change(name, module, direct))
            return not fillers or not fillers.isdisjoint(called_at_import({module, *direct.modules}))
        return not effects.describes_the_machine(name)

    def _read(self, module: Module, path: Dotted, home: str) -> _Held:
        value = module.namespace.get(path[0])
        for attribute in path[1:]:
            value = getattr(value, attribute, None)
        if isinstance(value, ModuleType) and path[0] in module.imports:  # Which of several imports has run.
            return _Held(short_hash(split_name(value.__name__)[1]), (), True)
        walk = _ValueWalk(self.sources, home, module if _uses_own_path(module, path[0]) else None)
        walk.add("value", value)
        return _Held(short_hash(dumps(walk.code.parts)), tuple(walk.roots), not walk.code.unreadable)


def _add_statements(module: Module, label: str, statements: Iterable[ast.stmt], code: Code) -> list[Name]:
    """For an effect whose value cannot be read. Returns the names that the statements use."""
    readings = list(map(module.reading, statements))
    code.parts[f"{module.label}:{label}{VALUE}"] = short_hash(dumps([reading.digest for reading in readings]))
    return [(module, used) for reading in readings for used in reading.uses]


def _functions_that_change(name: str, module: Module, direct: Code) -> Iterator[str]:
    """The module's functions and methods that the step uses, and that assign to the global name or fill it."""
    for defined, statements in module.statements.items():
        for statement in statements if f"{module.label}:{defined}" in direct.parts else ():
            for function in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
                if isinstance(function, ast.FunctionDef) and name in module.reading(statement).mutated:
                    reading = module.reading(function)
                    if name in reading.mutated and any(path[0] == name for path in reading.uses):
                        yield function.name


def _attributes_held(module: Module, path: Dotted) -> Dotted:
    """As much of `options.rate.real` as names stored attributes, so that the other options do not count."""
    value, length = module.namespace[path[0]], 1
    for attribute in path[1:]:
        if isinstance(value, type | ModuleType) or callable(value) or attribute not in getattr(value, "__dict__", ()):
            break
        value, length = vars(value)[attribute], length + 1
    return path[:length]


def _uses_own_path(module: Module, name: str) -> bool:
    """Whether the name is made from `__file__`, in this module or through another name of it."""
    pending, seen = [name], {name}
    while pending and b"__file__" in module.source:
        for statement in module.statements.get(pending.pop(), ()):
            pending += (new := {path[0] for path in module.reading(statement).uses} - seen)
            seen |= new
    return "__file__" in seen


class _ValueWalk(LiveWalk):
    """Reads more than the walk from a run function does, whose hashes are in stored records and cannot change."""

    def __init__(self, sources: Sources, home: str, relative_to: Module | None) -> None:
        super().__init__(sources, home)
        self._folder = relative_to and os.path.dirname(os.path.abspath(relative_to.path))

    def text(self, value: str) -> Json:
        """Where the code lies is no part of it."""
        return os.path.relpath(value, self._folder) if self._folder and os.path.isabs(value) else value

    def _reach(self, module: Module | None, paths: Iterable[Dotted]) -> None:
        self.roots += [(module, path) for path in paths]

    def rule_of(self, field: Any) -> str | None:
        return None

    def _encode(self, value: Any, where: str) -> Json:
        if value is os.environ or value is sys.modules:
            return self._unreadable(value)
        if type(value) is float:
            return float(f"{value:.12g}").hex()  # The last digits of a computed number differ between machines.
        try:
            return super()._encode(value, where)
        except (AttributeError, TypeError, ValueError, RuntimeError, OSError) as error:
            if isinstance(error, RecursionError):
                raise
            return self._unreadable(value)  # Reading an object runs its own code, which may fail in any way.

    def _describe(self, value: Any, where: str) -> Json:
        kind = type(value)
        if isinstance(value, type | FunctionType | ModuleType):
            return super()._describe(value, where)
        if isinstance(value, staticmethod | classmethod):
            return self._encode(value.__func__, where)
        if isinstance(value, str | int | float):  # Of a subclass.
            return [self.class_name(kind), str(value)]
        names = {kind.__module__, f"{kind.__module__}.{kind.__name__}"}
        if names & _SHOWN_BY_REPR:
            return repr(value)
        if names & _NAMESPACES:
            return self._encode(vars(value), where)
        if "re.Pattern" in names:
            return self._encode((value.pattern, value.flags), where)
        if names & _NO_DATA:
            return None
        if hasattr(kind, "__array__") and "numpy" in sys.modules:
            return self._array(value, where)
        if slots := [name for base in kind.__mro__ if not self._is_library(base) for name in _slots_of(base)]:
            return [self.class_name(kind), self._encode({name: getattr(value, name, None) for name in slots}, where)]
        return super()._describe(value, where)

    def _array(self, value: Any, where: str) -> Json:
        if getattr(value, "nbytes", 0) > _LARGEST_ARRAY:
            return self._unreadable(value)
        numpy = sys.modules["numpy"]
        array = numpy.asarray(value)
        if array.dtype.hasobject:
            return self._encode(array.tolist(), where)
        if array.dtype == numpy.float64:
            mantissa, exponent = numpy.frexp(array)
            array = numpy.ldexp(numpy.round(mantissa * 2.0**40), exponent - 40)
        return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]

    def _class(self, kind: type) -> Json:
        described = super()._class(kind)
        if self._is_library(kind):
            return described
        members = {name: member for name, member in vars(kind).items() if self._is_written_by_user(name, member)}
        return [described, self._encode(members, kind.__name__), self._encode(kind.__bases__, kind.__name__)]

    def _is_written_by_user(self, name: str, member: Any) -> bool:
        """The rest differs between versions of Python."""
        function = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
        if isinstance(function, FunctionType):
            module, file = function.__globals__.get("__name__", ""), function.__code__.co_filename
            is_generated = file.startswith("<") or name.startswith("__annotate")
            return not is_generated and not self._sources.is_library(module, file, self._home)
        return not (name.startswith("_") and name.endswith("_")) and name not in ("_abc_impl", "_is_protocol")

    def _function(self, function: FunctionType, where: str, captures: bool = True) -> Json:
        namespace, code = function.__globals__, function.__code__
        is_library = self._sources.is_library(namespace.get("__name__", ""), namespace.get("__file__"), self._home)
        is_method = "." in code.co_qualname and "<locals>" not in code.co_qualname
        if is_method and not is_library and (module := self._module_of(namespace)):
            self._reach(module, [(code.co_qualname.partition(".")[0],)])
            described: Json = code.co_qualname
        else:
            described = super()._function(function, where, captures)
        if is_library:
            is_made_to_order = "<locals>" in code.co_qualname and not hasattr(function, "__wrapped__")
            held = carried_by(function) if is_made_to_order else dict(getattr(function, "registry", {}))
        else:  # What a nested function captures has been added already.
            held = vars(function) | ({} if "<" in code.co_qualname else carried_by(function))
        return [described, self._encode(held, where)]


def _slots_of(kind: type) -> list[str]:
    slots = vars(kind).get("__slots__", ())
    return [name for name in ([slots] if isinstance(slots, str) else slots) if name != "__weakref__"]
