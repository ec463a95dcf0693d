"""The runs in a JSON value, however a script, pandas or a tracker laid them out."""

import ast
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

KnownColumns = Callable[[Sequence[str]], int]


def runs_in(value: Any, known_columns: KnownColumns) -> list[Any]:
    """The runs of a file's only value. One that is no table is one run."""
    if not isinstance(value, dict):
        return _under_header(value) if isinstance(value, list) else [value]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        rows = _under_header([value["columns"], *value["data"]])
        index = value.get("index")
        return _named(zip(index, rows, strict=True)) if isinstance(index, list) and len(index) == len(rows) else rows

    lists = {name: item for name, item in value.items() if isinstance(item, list) and item}
    wrapped = {name: item for name, item in lists.items() if all(isinstance(run, dict) for run in item)}
    tables = {name: runs for name, runs in wrapped.items() if known_columns(list(flattened(runs[0]))) > 1} or wrapped
    if len(tables) > 1:
        return [{"label": label} | run for label, runs in tables.items() for run in runs]
    if tables:
        return next(iter(tables.values()))
    if len(lists) == len(value) and len({len(item) for item in lists.values()}) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return _from_objects(value, known_columns)


def flattened(run: Mapping[Any, object]) -> dict[str, str]:
    """Each value as text. Those of an inner dict, or of one that is written out as text, are named "outer/inner"."""
    cells, pending = {}, [("", run)]
    while pending:
        prefix, mapping = pending.pop()
        for key, value in mapping.items():
            if isinstance(value, str) and value[:1] == "{" and (inner := _written_dict(value)) is not None:
                pending.append((f"{prefix}{key}/", inner))
            if isinstance(value, Mapping):
                pending.append((f"{prefix}{key}/", value))
            else:
                is_missing = value is None or (isinstance(value, float) and math.isnan(value))
                cells[f"{prefix}{key}"] = "" if is_missing else str(value).strip()
    return cells


def _written_dict(text: str) -> dict[object, object] | None:
    """As Python or JSON writes one, such as W&B's `summary`. `ast.literal_eval` would refuse a nan or a true."""

    def value(node: ast.expr) -> object:
        if isinstance(node, ast.Dict):
            return {str(value(key)): value(item) for key, item in zip(node.keys, node.values, strict=True) if key}
        return node.value if isinstance(node, ast.Constant) else ast.unparse(node)

    try:
        with warnings.catch_warnings(action="ignore"):  # JSON has escapes that Python lacks.
            found = value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return found if isinstance(found, dict) else None


def _from_objects(value: dict[str, Any], known_columns: KnownColumns) -> list[Any]:
    """An object of columns or of runs, as pandas writes them, by itself or under one key."""
    objects = {name: item for name, item in value.items() if isinstance(item, dict) and item}
    if len(objects) == len(value) > 1:
        first = next(iter(objects.values()))
        as_columns, as_runs = known_columns(list(value)), known_columns(list(flattened(first)))
        if as_columns <= as_runs and as_runs > 1:
            return _named(objects.items())
        if as_columns > as_runs or all(row.isdigit() for row in first):
            rows: dict[str, dict[str, Any]] = {}
            for name, cells in objects.items():
                for row, cell in cells.items():
                    rows.setdefault(row, {})[name] = cell
            return _named(rows.items())
    if len(objects) == 1 and known_columns(list(value)) < 2:
        (inner,) = objects.values()
        if all(isinstance(item, dict | list) for item in inner.values()):
            return runs_in(inner, known_columns)
    return [value]


def _under_header(rows: list[Any]) -> list[Any]:
    if rows and all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return [dict(zip(map(str, rows[0]), row, strict=True)) for row in rows[1:]]
    return rows


def _named(runs: Iterable[tuple[object, Any]]) -> list[Any]:
    """A key that is no row number names its run, unless the run has a name."""
    return [run if str(key).isdigit() or not isinstance(run, dict) else {"run_id": key} | run for key, run in runs]
