"""What a piece of source means, apart from how it is written, and which outside names it uses."""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Dotted: TypeAlias = tuple[str, ...]
Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNREAD = {"ctx", "kind", "type_comment", "type_params", "returns", "annotation", "simple"}
_MUTATORS = {"append", "appendleft", "add", "extend", "insert", "update", "setdefault", "pop", "remove", "clear"}


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def imported_names(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, Dotted]]:
    """Each name that the statement binds, and the absolute dotted path that it stands for."""
    for alias in node.names:
        path = tuple(alias.name.split("."))
        if isinstance(node, ast.Import):
            yield (alias.asname, path) if alias.asname else (path[0], path[:1])
        else:
            parents = package.split(".") if package and node.level else []
            base = parents[: len(parents) + 1 - node.level] + (node.module.split(".") if node.module else [])
            yield alias.asname or alias.name, (*base, *path)


@dataclass
class _Scope:
    uses: set[Dotted] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)
    outer: set[str] = field(default_factory=set)
    imports: defaultdict[str, list[Dotted]] = field(default_factory=lambda: defaultdict(list))


class Reading:
    """One pass over a node. Comments, layout, docstrings and annotations leave no trace in `digest`.

    Python's own `ast.dump` and `ast.unparse` change between versions, so the text that is hashed is made here.
    """

    def __init__(self, node: ast.AST, package: str) -> None:
        self._package = package
        self._text: list[str] = []
        self._scope = _Scope()
        self.imported: set[Dotted] = set()  # What it uses of the imports that are inside it.
        self.mutated: set[str] = set()
        self._visit(node)
        self.uses, self.bound = self._scope.uses, self._scope.bound
        self.digest = short_hash(" ".join(self._text))

    def _visit(self, node: Any) -> None:
        kind, scope = type(node), self._scope
        if kind is ast.Name:
            self._text.append(node.id)
            if type(node.ctx) is ast.Load:
                scope.uses.add((node.id,))
            else:
                scope.bound.add(node.id)
        elif kind is ast.Constant:
            self._text.append(ascii(node.value))
        elif kind is ast.Attribute and (path := dotted(node)):
            self._text.append(".".join(path))
            scope.uses.add(path)
            if path[-1] in _MUTATORS or type(node.ctx) is not ast.Load:
                self.mutated.add(path[0])
        elif kind is list:
            self._text.append("[")
            for item in node:
                if not _is_inert(item):
                    self._visit(item)
            self._text.append("]")
        elif not isinstance(node, ast.AST):
            self._text.append(ascii(node))
        elif kind is ast.JoinedStr:
            self._visit_f_string(node)
        elif kind in _FUNCTIONS or kind in _COMPREHENSIONS or kind is ast.ClassDef:
            self._visit_scope(node)
        else:
            self._note_bindings(node)
            self._visit_fields(node)

    def _visit_fields(self, node: ast.AST) -> None:
        self._text.append(f"({type(node).__name__}")
        for name in node._fields:
            value = getattr(node, name, None)
            # Empty fields are skipped, since each new Python adds some.
            if name not in _UNREAD and value is not None and value != []:
                self._text.append(f"{name}=")
                self._visit(value)
        self._text.append(")")

    def _visit_f_string(self, node: Any) -> None:
        # Python 3.12 cuts the literal text into other pieces than 3.11 does.
        literal = ""
        self._text.append("(f")
        for piece in node.values:
            if isinstance(piece, ast.Constant):
                literal += str(piece.value)
            else:
                self._text.append(ascii(literal))
                literal = ""
                self._visit(piece)
        self._text.append(ascii(literal) + ")")

    def _visit_scope(self, node: Any) -> None:
        outer, inner = self._scope, _Scope()
        self._scope = inner
        self._visit_fields(node)
        self._scope = outer
        # Defaults, decorators and a comprehension's first iterable are evaluated outside: `def f(rate=rate)`.
        if isinstance(node, _FUNCTIONS):
            evaluated_outside = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            evaluated_outside += getattr(node, "decorator_list", [])
        else:
            evaluated_outside = [node.generators[0].iter] if isinstance(node, _COMPREHENSIONS) else []
        for expression in evaluated_outside:
            outer.uses |= Reading(expression, self._package).uses
        local = set() if isinstance(node, ast.ClassDef) else inner.bound - inner.outer
        for path in inner.uses:
            self.imported.update(target + path[1:] for target in inner.imports.get(path[0], ()))
            if path[0] not in local:
                outer.uses.add(path)
        if isinstance(node, _DEFINITIONS):
            outer.bound.add(node.name)

    def _note_bindings(self, node: ast.AST) -> None:
        kind, scope = type(node), self._scope
        if isinstance(node, ast.arg):
            scope.bound.add(node.arg)
        elif kind is ast.Subscript and isinstance(node, ast.Subscript):
            if type(node.ctx) is not ast.Load and (path := dotted(node.value)):
                self.mutated.add(path[0])
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for name, target in imported_names(node, self._package):
                scope.bound.add(name)
                scope.imports[name].append(target)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            scope.outer.update(node.names)
            self.mutated.update(node.names)


def dotted(node: ast.AST) -> Dotted:
    """`a.b.c` as a tuple, or an empty one if the chain does not start at a name."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return (node.id, *reversed(attributes)) if isinstance(node, ast.Name) else ()


def _is_inert(node: object) -> bool:
    return type(node) is ast.Pass or (type(node) is ast.Expr and type(node.value) is ast.Constant)
