"""A user's `keep(text)`."""

import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import xxhash

from marin_data._errors import DataError
from marin_data._storage import reaching

Keep = Callable[[str], bool]


@dataclass(frozen=True)
class _FileFunction:
    """Carries the file's source, so that a worker on another machine runs the same code."""

    path: str
    name: str
    source: bytes

    def __call__(self, text: str) -> Any:
        return getattr(_run_file(self.path, self.source), self.name)(text)


def load_keep(keep: Keep | str | None) -> Keep | None:
    if not isinstance(keep, str):
        return keep
    path, _, name = keep.rpartition(":")
    if not path or not name.isidentifier():
        raise DataError(f'A filter is written as FILE.py:NAME, such as "filters.py:keep", not "{keep}".')
    with reaching(path), open(path, "rb") as file:
        function = _FileFunction(os.path.abspath(path), name, file.read())
    if not callable(getattr(_run_file(function.path, function.source), name, None)):
        raise DataError(f'{path} has no function "{name}".')
    return function


def keep_identity(keep: Keep | None) -> str | None:
    """A hash of the function's settings and its file. Where those cannot be read, no earlier work matches it."""
    if keep is None:
        return None
    try:
        module: Any = inspect.getmodule(getattr(keep, "func", keep))
        return xxhash.xxh3_128_hexdigest(pickle.dumps((keep, inspect.getsource(module))))
    except (AttributeError, OSError, TypeError, pickle.PicklingError):
        return uuid.uuid4().hex


@cache
def _run_file(path: str, source: bytes) -> ModuleType:
    module = ModuleType(f"_filter_{xxhash.xxh3_64_hexdigest(source)}")
    module.__file__, sys.modules[module.__name__] = path, module
    sys.path.append(os.path.dirname(path))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise DataError(f"The filter's file {path} cannot be run: {error!r}") from error
    return module
