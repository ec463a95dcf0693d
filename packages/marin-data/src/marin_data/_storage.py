"""Files on local disk or in a bucket."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from marin_data._errors import DataError, missing_extra, without_secrets
from marin_data._s3 import s3_settings

REMOTE_THREADS = 16
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
TEMPORARY_SUFFIX = r"\.[0-9a-f]{32}\.tmp"


def scheme_of(location: str) -> str:
    match = re.match(r"([A-Za-z][\w+.-]*)://", location)
    return match[1] if match else "file"


def as_location(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise DataError(f"{name} must be a path or a URL, not {value!r}.")
    return str(os.fspath(value))


def filesystem(location: str) -> tuple[Any, str]:
    """The fsspec filesystem of a path or URL, and the absolute path inside it."""
    import fsspec

    scheme = scheme_of(location)
    try:
        if scheme == "file":  # `url_to_fs` would take a name that holds "::" for a chain of URLs.
            local = fsspec.filesystem("file")
            before, dots, after = f"{local._strip_protocol(location)}/".rpartition("/../")
            # After a link, ".." leads to the parent of the link's target.
            return local, os.path.normpath(f"{os.path.realpath(before + dots)}/{after}" if before else dots + after)
        fs, path = fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and scheme in _EXTRAS:
            raise missing_extra(f"Reaching {location}", _EXTRAS[scheme]) from error
        raise DataError(f"Cannot reach {location}: {error}") from None
    fs.invalidate_cache()  # Other machines write here too.
    return fs, path


def changed_at(info: dict[str, Any]) -> float | None:
    """When a file last changed, from its fsspec listing, if the store says."""
    if "mtime" in info and isinstance(info["mtime"], float):
        # Locally "created" is the inode's change time, which also moves when an older file is put in this one's place.
        return max(info["mtime"], float(info.get("created") or 0))
    stamp = info.get("LastModified") or info.get("mtime")
    return stamp.timestamp() if isinstance(stamp, datetime) else None


@contextmanager
def reaching(location: str) -> Iterator[None]:
    """Reports a store's failure, such as a denied permission or a full disk, with the place where it happened."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Cloud clients' errors, missing credentials among them, share no base class.
        cause = error if without_secrets(location) == location else None  # A traceback would show its message.
        raise DataError(f"Cannot use {location}: {error}") from cause


class Folder:
    """Where one cache lives. Files are written whole, and appear at once or not at all."""

    def __init__(self, location: str) -> None:
        self.scheme = scheme_of(location)
        if self.scheme not in ("file", *_EXTRAS):
            raise DataError(
                f'A cache cannot live at {location}: the scheme "{self.scheme}" is not supported. '
                "Use a local folder, s3:// or gs://."
            )
        self.fs, path = filesystem(location)
        self.path = path.rstrip("/")
        self.location = self.path if self.scheme == "file" else f"{self.scheme}://{self.path}"

    def read(self, name: str) -> bytes | None:
        with reaching(f"{self.location}/{name}"):
            try:
                return bytes(self.fs.cat_file(f"{self.path}/{name}"))
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes) -> None:
        with reaching(f"{self.location}/{name}"):
            if self.scheme != "file":
                self.fs.pipe_file(f"{self.path}/{name}", content)
                return
            target = Path(self.path, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary = target.with_name(f"{target.name}.{uuid.uuid4().hex}.tmp")
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            try:
                temporary.replace(target)
            except FileNotFoundError:
                self.write(name, content)  # Another builder of this cache has just swept up the temporary files.

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A local folder for a file that `move_in` will take. It is on the same disk, if this folder is local."""
        with reaching(self.location):
            made = tempfile.TemporaryDirectory(prefix=".scratch-", dir=self.path if self.scheme == "file" else None)
        with made:
            yield Path(made.name)

    def move_in(self, file: Path, name: str) -> None:
        with reaching(f"{self.location}/{name}"):
            if self.scheme != "file":
                self.fs.put_file(str(file), f"{self.path}/{name}")
                return
            Path(self.path, name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(Path(self.path, name))

    def remove(self, name: str) -> None:
        with reaching(f"{self.location}/{name}"), suppress(FileNotFoundError):
            self.fs.rm_file(f"{self.path}/{name}")
        if self.scheme == "file":
            with suppress(OSError):
                os.removedirs(Path(self.path, name).parent)

    def sizes(self) -> dict[str, int]:
        """Every file's size, by its name in the folder."""
        with reaching(self.location):
            self.fs.invalidate_cache()
            found = self.fs.find(self.path, detail=True)
            return {path[len(self.path) + 1 :]: info["size"] for path, info in found.items()}

    def changed_at(self, name: str) -> float:
        with reaching(f"{self.location}/{name}"), suppress(FileNotFoundError):
            return changed_at(self.fs.info(f"{self.path}/{name}")) or 0.0
        return 0.0

    def kvstore_spec(self) -> dict[str, Any]:
        """The same place, as tensorstore names it. On S3 this changes when the credentials are renewed."""
        if self.scheme == "file":
            return {"driver": "file", "path": f"{self.path}/"}
        bucket, _, path = f"{self.path}/".partition("/")
        spec: dict[str, Any] = {"driver": _EXTRAS[self.scheme], "bucket": bucket, "path": path}
        if self.scheme == "s3":
            with reaching(self.location):
                spec |= s3_settings(self.fs, bucket)
        return spec
