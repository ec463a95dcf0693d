"""What a module's source does when it is imported, beyond defining names."""

import ast
import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from marin_steps._code.modules import Module, changed_by, module_level, runs_only_as_script
from marin_steps._code.syntax import dotted

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_CONTAINERS = {"dict", "list", "set", "defaultdict", "OrderedDict", "Counter", "deque", "WeakValueDictionary"}
_MACHINE_CALLS = {"time", "monotonic", "perf_counter", "now", "utcnow", "getpid", "gethostname", "mkdtemp"}


class AtImport:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._body = [statement for statement in module.tree.body if not runs_only_as_script(statement)]

    @functools.cached_property
    def calls(self) -> dict[str, set[str]]:
        """From the name of each function to the names that it calls. The module's own calls are under ""."""
        found: defaultdict[str, set[str]] = defaultdict(set)
        pending: list[tuple[str, ast.AST]] = [("", statement) for statement in self._body]
        while pending:
            caller, node = pending.pop()
            called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
            found[caller].update(name for each in called for name in dotted(each)[-1:])
            if isinstance(node, ast.FunctionDef):
                if self._module.is_step_function(node):
                    continue  # Calling it runs nothing.
                pending += [(caller, each) for each in node.decorator_list]
                pending += [(caller or node.name, each) for each in node.body]
            elif not isinstance(node, ast.Lambda):
                pending += [(caller, child) for child in ast.iter_child_nodes(node)]
        return found

    @functools.cached_property
    def has_effects(self) -> bool:
        """Whether a name may hold something that its own statements do not show."""
        return any(self._has_effect(node) for statement in self._body for node in module_level(statement))

    def _has_effect(self, node: ast.AST) -> bool:
        if isinstance(node, _DEFINITIONS):
            names = [dotted(getattr(each, "func", each))[:1] for each in node.decorator_list]
            return any(name and name[0] in self._module.statements for name in names)
        if isinstance(node, ast.If):
            imports = any(isinstance(child, ast.Import | ast.ImportFrom) for child in module_level(node))
            return imports and dotted(node.test)[-1:] != ("TYPE_CHECKING",)
        return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)

    def settings_of(self, packages: set[str]) -> Iterator[ast.stmt]:
        """The statements that set something in one of these imported packages, as `numpy.random.seed(1)` does."""
        for statement in self._body:
            nodes = [node for node in module_level(statement) if not isinstance(node, _DEFINITIONS)]
            targets = [self._module.imports.get(name, ()) for node in nodes for name in changed_by(node)]
            if any(target[0] in packages for each in targets for target in each):
                yield statement

    def calls_that_use(self, name: str) -> Iterator[ast.stmt]:
        """The statements such as `configure(3)`, whose function uses the name itself."""
        for statement in self._body:
            match statement:
                case ast.Expr(ast.Call(ast.Name(function))):
                    readings = map(self._module.reading, self._module.statements.get(function, ()))
                    if any(path[0] == name for reading in readings for path in reading.uses):
                        yield statement

    def starts_as_written(self, name: str) -> bool:
        """Whether the name's first value is a literal or an empty container, as a cache's is."""
        match self._module.statements.get(name):
            case [ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value)]:
                if isinstance(value, ast.Call):
                    is_container = not _CONTAINERS.isdisjoint(dotted(value.func)[-1:])
                    arguments = [*value.args, *(keyword.value for keyword in value.keywords)]
                    return is_container and all(isinstance(each, ast.Name | ast.Constant) for each in arguments)
                with contextlib.suppress(ValueError, TypeError):
                    ast.literal_eval(value)
                    return True
        return False

    def describes_the_machine(self, name: str) -> bool:
        """As the time at which the program began does, or the version of a library."""
        match self._module.statements.get(name):
            case [ast.Assign(value=ast.Call(function, [], []))] if _MACHINE_CALLS.intersection(dotted(function)[-1:]):
                return True
            case [ast.Assign() as statement]:
                return any(path[-1] == "__version__" for path in self._module.reading(statement).uses)
        return False


at_import = functools.lru_cache(maxsize=4096)(AtImport)


def called_at_import(modules: Iterable[Module]) -> set[str]:
    """The bare names of the functions that these modules call, directly or not, while they are imported."""
    tables = [at_import(module).calls for module in modules]
    found, pending = set[str](), [""]
    while pending:
        caller = pending.pop()
        new = {name for calls in tables for name in calls.get(caller, ())} - found
        found |= new
        pending += new
    return found
