"""A table in memory: a pandas or Polars frame, or dicts. Neither library is imported."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from marin_scaling._errors import ScalingError


class Frame(Protocol):
    @property
    def columns(self) -> Any: ...


TableSource = str | os.PathLike[str] | Frame | Iterable[Mapping[str, object]]


def is_frame(table: object) -> bool:
    return hasattr(type(table), "columns")


def rows_of(table: Any) -> Any:
    if hasattr(type(table), "collect"):
        table = table.collect()
    if hasattr(type(table), "iter_rows"):
        return table.iter_rows(named=True)
    if hasattr(type(table), "itertuples"):
        return _pandas_rows(table)
    if is_frame(table) or not isinstance(table, Iterable):
        raise ScalingError(f"A table is a path, a pandas or Polars frame, or dicts, not a {type(table).__name__}.")
    return table


def _pandas_rows(frame: Any) -> Iterator[object]:
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    names = ["/".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise ScalingError(f"Several columns are called {max(names, key=names.count)!r}. Rename all but one.")
    for cells in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield dict(zip(names, cells, strict=True))
