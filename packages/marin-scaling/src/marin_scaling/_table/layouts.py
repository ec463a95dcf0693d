"""The runs in a JSON value, however a script, pandas or a tracker laid them out."""

import json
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


def flattened(run: Mapping[str, object]) -> dict[str, str]:
    cells, pending = {}, [("", run)]
    while pending:
        prefix, mapping = pending.pop()
        for key, value in mapping.items():
            if isinstance(value, dict):
                pending.append((f"{prefix}{key}/", value))
            else:
                cells[prefix + key] = (
                    value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)
                )
    return cells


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
