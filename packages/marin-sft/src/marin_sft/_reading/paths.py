"""The files that a path, a folder or a glob stands for."""

import glob
import os
import re
from pathlib import Path
from typing import IO

from marin_sft._errors import ChatError
from marin_sft._reading.notices import skipped_files

_DATA = re.compile(r".*\.((jsonl|ndjson|json)(\.(gz|gzip|zst|zstd|xz|bz2))?|parquet|pq)", re.IGNORECASE | re.DOTALL)
_PAPERWORK = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|_success|thumbs\.db|desktop\.ini", re.IGNORECASE)
# JSON that the datasets library and LLaMA-Factory keep beside the data.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_UNREADABLE_DATA = re.compile(r"\.(csv|tsv|xlsx?|arrow|feather|zip|tar|tgz|7z)(\.\w{2,4})?$", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id|idation)?|dev|eval(uation)?|held.?out)(set)?(?![a-z])", re.I)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(set)?(?![a-z])", re.IGNORECASE)


def expand(path: str) -> list[str]:
    if os.path.isdir(path):
        return _without_held_out(_in_folder(path), path)
    if os.path.exists(path):
        return [path]
    if "://" in path:
        raise ChatError(f"{path} is not a local path. Download it, or open it yourself and pass the open file.")
    # The part that exists is a path, whatever brackets it has.
    folder = os.path.dirname(path)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    pattern = glob.escape(folder) + path.removeprefix(folder)
    if matches := sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True))):
        return _without_held_out(matches, folder or ".", path.removeprefix(folder))
    raise ChatError(f"No file is at or matches {path}.")


def open_file(path: str) -> IO[bytes]:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise ChatError(f"{path} cannot be read: {error.strerror}") from error


def _in_folder(folder: str) -> list[str]:
    data, skipped = [], []
    for path in sorted(glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)):
        name = os.path.basename(path)
        if os.path.isdir(path) or _PAPERWORK.fullmatch(name):
            continue
        if _DATA.fullmatch(name) and name not in _METADATA:
            data.append(path)
        elif _UNREADABLE_DATA.search(name):
            raise ChatError(f"{path} is not JSONL, JSON or Parquet. Convert it, or give the files to read by name.")
        else:
            skipped.append(os.path.relpath(path, folder))
    skipped_files(folder, skipped)
    if not data:
        raise ChatError(f"The folder {folder} holds no JSONL, JSON or Parquet file.")
    return data


def _without_held_out(files: list[str], folder: str, pattern: str = "") -> list[str]:
    """A test or validation file is read only if the user asked for that split."""
    names = {file: os.path.relpath(file, folder) for file in files}
    held_out = [name for name in names.values() if _HELD_OUT.search(name)]
    others = [file for file, name in names.items() if not _HELD_OUT.search(name)]
    is_asked_for = not others and _HELD_OUT.search(os.path.basename(os.path.abspath(folder)) + "/" + pattern)
    if not held_out or is_asked_for:
        return files
    # Without a training split beside it, "unit_test_chats.jsonl" may well be training data.
    if not any(_TRAIN.search(names[file]) for file in others) or any(map(_TRAIN.search, held_out)):
        raise ChatError(f"{held_out[0]} in {folder} may be a held-out split. Give the files to read by name.")
    skipped_files(folder, held_out)
    return others
