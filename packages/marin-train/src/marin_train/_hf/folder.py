"""The files of a model or tokenizer that lies in a folder, at a URL or on the Hugging Face Hub."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from marin_train._errors import TrainError
from marin_train._storage import Location, filesystem, missing_extra, reaching

_HUB_NAME = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.*))?")


@dataclass(frozen=True)
class HfFolder:
    name: str
    find: Callable[[str], Path | None]
    """A local copy of the named file, or None where there is no such file."""

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise TrainError(f"{self.name} has no {filename}.")
        return path

    def json(self, filename: str) -> dict[str, Any]:
        """The object in a file, which is empty where there is no such file."""
        path = self.find(filename)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise TrainError(f"{filename} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise TrainError(f"{filename} of {self.name} must hold a JSON object.")
        return content


@contextmanager
def open_folder(source: Location) -> Iterator[HfFolder]:
    """A path that exists is never taken for a Hub name."""
    name = os.fspath(source)
    local = Path(name).expanduser()
    hub = _HUB_NAME.fullmatch(name) if isinstance(source, str) else None
    if local.is_dir():
        yield HfFolder(name, lambda filename: local / filename if (local / filename).is_file() else None)
    elif local.exists():
        raise TrainError(f"{name} is a file. Give the folder that holds it.")
    elif hub and (name.startswith("hf://") or hub["folder"] is None):
        yield HfFolder(name, lambda filename: _from_hub(hub, filename))
    elif "://" in name:
        with TemporaryDirectory() as scratch:
            yield HfFolder(name, lambda filename: _from_url(name, filename, Path(scratch)))
    else:
        raise TrainError(f'There is no folder {name}, and it is not a Hub name of the form "owner/model".')


def _from_url(url: str, filename: str, scratch: Path) -> Path | None:
    copy = scratch / filename
    with reaching(url):
        fs, path = filesystem(url)
        if not copy.exists() and fs.isfile(f"{path}/{filename}"):
            fs.get_file(f"{path}/{filename}", str(copy))
    return copy if copy.exists() else None


def _from_hub(name: re.Match[str], filename: str) -> Path | None:
    try:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    except ImportError as error:
        raise missing_extra(f"There is no folder {name[0]}. Fetching it from the Hub", "hub") from error
    file = posixpath.join(name["folder"] or "", filename)
    try:
        return Path(hf_hub_download(name["repo"], file, revision=name["revision"]))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # Offline, the cache still remembers which files the repository lacks.
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if offline and try_to_load_from_cache(name["repo"], file, revision=name["revision"]) is not None:
            return None
        raise TrainError(f"There is no folder {name[0]}, and the Hub did not give its {filename}: {error}") from None


def as_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
