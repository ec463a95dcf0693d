"""The files that a path, a folder or a glob stands for."""

import glob
import os
import re
from pathlib import Path
from typing import IO

from marin_sft._errors import ChatError
from marin_sft._reading.notices import Notices

_DATA = re.compile(r".*\.((jsonl|ndjson|json)(\.(gz|gzip|zst|zstd|xz|bz2))?|parquet|pq)", re.IGNORECASE | re.DOTALL)
_PAPERWORK = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|_success|thumbs\.db|desktop\.ini", re.IGNORECASE)
# JSON that the datasets library and LLaMA-Factory keep beside the data.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def expand(path: str, notices: Notices) -> list[str]:
    if os.path.isdir(path):
        return _in_folder(path, notices)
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
        return matches
    raise ChatError(f"No file is at or matches {path}.")


def open_file(path: str) -> IO[bytes]:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise ChatError(f"{path} cannot be read: {error.strerror}") from error


def _in_folder(folder: str, notices: Notices) -> list[str]:
    data, skipped = [], []
    for path in sorted(glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)):
        name = os.path.basename(path)
        if os.path.isdir(path) or _PAPERWORK.fullmatch(name):
            continue
        if _DATA.fullmatch(name) and name not in _METADATA:
            data.append(path)
        else:
            skipped.append(os.path.relpath(path, folder))
    notices.skipped_files(folder, skipped)
    if not data:
        raise ChatError(f"The folder {folder} holds no JSONL, JSON or Parquet file.")
    return data
