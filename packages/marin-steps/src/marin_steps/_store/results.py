"""A step's return value, on its way into the record and back."""

import contextlib
import dataclasses
import enum
import inspect
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

from marin_steps._canonical import Encoder, Json, dumps
from marin_steps._errors import StepError


@dataclasses.dataclass(frozen=True)
class Artifact:
    """The result of a step that returns None. A result that subclasses it gets its step's `path` filled in."""

    path: str = dataclasses.field(default="", kw_only=True)

    def __fspath__(self) -> str:
        return self.path


class _DigestForm(Encoder):
    """Canonical, with paths inside the store made relative so that the store can move."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._root = prefix + "/"

    def text(self, value: str) -> Json:
        return {"stored": value.removeprefix(self._root)} if value.startswith(self._root) else value


class _StoredForm(_DigestForm):
    """Keeps what the canonical form drops: every field, the order of mappings, and where classes are defined."""

    def rule_of(self, field: "dataclasses.Field[Any]") -> str | None:
        return None

    def order(self, pairs: list[Json], where: str) -> list[Json]:
        return pairs

    def class_name(self, kind: type) -> str:
        return f"{kind.__module__}:{kind.__qualname__}"


def encode_result(result: object, prefix: str) -> tuple[Json, Json]:
    """The form that is stored, and the form that is hashed."""
    return _StoredForm(prefix).encode(result, "result"), _DigestForm(prefix).encode(result, "result")


def points_to_files(stored: Json, fingerprint: str) -> bool:
    """Whether a result is of no use without its step's files: it is an `Artifact`, or it holds a path to them."""
    match stored:
        case None | {"dataclass": _, "fields": {"path": ""}}:
            return True
    return fingerprint[:12] in dumps(stored)


class ResultReader:
    """Rebuilds a stored result. It imports nothing, so a record cannot make the reader run foreign code."""

    def __init__(self, prefix: str, run: Callable[..., Any] | None, result_type: Any) -> None:
        self._prefix, self._run, self._result_type = prefix, run and inspect.unwrap(run), result_type

    def read(self, stored: Json, path: str) -> Any:
        result = Artifact() if stored is None else self._decode(stored)
        if isinstance(result, Artifact) and not result.path:
            object.__setattr__(result, "path", path)
        return result

    def _decode(self, value: Json) -> Any:
        match value:
            case list():
                return [self._decode(item) for item in value]
            case {"dataclass": name, "fields": fields}:
                return self._construct(self.find_class(name), {key: self._decode(item) for key, item in fields.items()})
            case {"enum": name, "member": member}:
                kind = self.find_class(name)
                return kind[member] if isinstance(member, str) else kind(member)
            case {"mapping": pairs}:
                return dict(self._decode(pairs))
            case {"tuple": items} | {"sequence": items}:
                return tuple(self._decode(items))
            case {"set": items}:
                return set(self._decode(items))
            case {"frozenset": items}:
                return frozenset(self._decode(items))
            case {"float": text}:
                return float(text)
            case {"bytes": text}:
                return bytes.fromhex(text)
            case {"path": text}:
                return Path(self._decode(text))
            case {"stored": relative}:
                return f"{self._prefix}/{relative}"
        return value

    @staticmethod
    def _construct(kind: Any, fields: dict[str, Any]) -> Any:
        derived = {f.name for f in dataclasses.fields(kind) if not f.init} if dataclasses.is_dataclass(kind) else set()
        instance = kind(**{name: value for name, value in fields.items() if name not in derived})
        for name in derived & fields.keys():
            object.__setattr__(instance, name, fields[name])
        return instance

    def find_class(self, recorded: str) -> Any:
        module, _, qualname = recorded.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if _is_storable(found):
            return found
        # The class is local to a function, or has moved, or was defined in a script that is now imported.
        name = qualname.rpartition(".")[2]
        for kind in self._declared_classes():
            if kind.__name__ == name:
                return kind
        raise StepError(f"its class {recorded} is not imported. Pass that class as the step's result_type")

    def _declared_classes(self) -> list[type]:
        pending = list(getattr(self._run, "__globals__", {}).values())
        for cell in getattr(self._run, "__closure__", None) or ():
            with contextlib.suppress(ValueError):
                pending.append(cell.cell_contents)
        pending = [*filter(_is_storable, pending), *_hints(self._run), self._result_type]
        found: list[type] = []
        while pending:
            hint = pending.pop()
            pending += typing.get_args(hint)
            if _is_storable(hint) and hint not in found:
                found.append(hint)
                pending += _hints(hint)
        return found


def _is_storable(kind: object) -> bool:
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, enum.Enum)
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


def _hints(owner: Any) -> list[Any]:
    try:
        return list(typing.get_type_hints(owner).values())
    except (NameError, TypeError):
        return []
