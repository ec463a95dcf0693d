"""Which files of a data set's repository make up a subset's split, by the conventions of `datasets`."""

import glob
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from fsspec.utils import glob_translate

from marin_data._errors import DataError, quoted
from marin_data._text.listing import format_by_name, is_clutter

Sizes = dict[str, int]

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SHARDED = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}")


def split_files(
    name: str, configs: list[dict[str, Any]], subset: str | None, split: str, list_below: Callable[[str], Sizes]
) -> Sizes:
    """`configs` is from the data set's card. `list_below` gives the files below a folder of the repository."""
    config = _config(name, configs, subset) if configs else {"data_dir": subset}
    folder = posixpath.normpath(config.get("data_dir") or ".")
    if declared := config.get("data_files"):
        splits = _declared_splits(declared)
        patterns = [posixpath.normpath(posixpath.join(folder, each)) for each in splits[_split(name, split, splits)]]
        files = _matching(patterns, list_below)
        if unknown := [path for path in files if not format_by_name(path)]:
            raise DataError(f'The data set "{name}" holds {quoted(unknown, 3)}, in a format that cannot be read.')
    else:
        root = "" if folder == "." else folder
        by_split = _splits_by_name(root, _of_main_format(list_below(root)))
        files = by_split[_split(name, split, by_split)] if by_split else {}
    if not files:
        place = f' in the subset "{subset}"' if subset else ""
        raise DataError(
            f'The data set "{name}" has no JSON, Parquet, Arrow, CSV or text files{place}. One that is made by a '
            'script may have a Parquet copy under the revision "refs/convert/parquet".'
        )
    return dict(sorted(files.items()))


def _config(name: str, configs: list[dict[str, Any]], subset: str | None) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    marked = [key for key, config in by_name.items() if config.get("default") or len(by_name) == 1]
    if (chosen := subset or next(iter(marked), "default")) not in by_name:
        problem = f'has no subset "{subset}"' if subset else "has several subsets"
        raise DataError(f'The data set "{name}" {problem}. Set subset to one of {quoted(by_name, 20)}.')
    return by_name[chosen]


def _split(name: str, split: str, splits: dict[str, Any]) -> str:
    if split not in splits:
        raise DataError(f'The data set "{name}" has no split "{split}". Set split to one of {quoted(splits, 20)}.')
    return split


def _declared_splits(declared: Any) -> dict[str, list[str]]:
    if isinstance(declared, list) and all(isinstance(entry, dict) for entry in declared):
        declared = {entry["split"]: entry["path"] for entry in declared}
    splits = declared if isinstance(declared, dict) else {"train": declared}
    return {str(split): [paths] if isinstance(paths, str) else list(paths) for split, paths in splits.items()}


def _matching(patterns: Iterable[str], list_below: Callable[[str], Sizes]) -> Sizes:
    files: Sizes = {}
    for pattern in patterns:
        root, matches = posixpath.dirname(pattern), re.compile(glob_translate(pattern)).match
        while glob.has_magic(root):
            root = posixpath.dirname(root)
        files |= {path: size for path, size in list_below(root).items() if matches(path) and not is_clutter(path)}
    return files


def _of_main_format(files: Sizes) -> Sizes:
    """Where the card names no files, the data is the format that takes the most room."""
    formats = {path: kind for path in files if not is_clutter(path) and (kind := format_by_name(path))}
    room: Counter[str] = Counter()
    for path, kind in formats.items():
        room[kind] += files[path]
    main = max(room, key=room.__getitem__, default=None)
    return {path: files[path] for path, kind in formats.items() if kind == main}


def _splits_by_name(root: str, files: Sizes) -> dict[str, Sizes]:
    """By shards' names, or else by folders', or else by files'. Where none says its split, all are for training."""
    for split_of in (_split_of_shard, lambda path: _split_in(posixpath.dirname(path)), _split_in):
        splits: dict[str, Sizes] = {}
        for path, size in files.items():
            if split := split_of(path.removeprefix(root).lstrip("/")):
                splits.setdefault(split, {})[path] = size
        if splits:
            return splits
    return {"train": files} if files else {}


def _split_of_shard(path: str) -> str | None:
    return match[1] if (match := _SHARDED.match(path)) else None


def _split_in(path: str) -> str | None:
    words = set(re.split(r"[-._ /0-9]", path))
    return next((split for split, names in _SPLIT_WORDS.items() if words & names), None)
