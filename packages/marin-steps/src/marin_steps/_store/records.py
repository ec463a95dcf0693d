"""Where things lie under a prefix, and the record of a finished step. docs/step-format.md is the specification."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from marin_steps._canonical import Json, sha256
from marin_steps._errors import StepError
from marin_steps._files import files_at, is_local
from marin_steps._store.manifest import Manifest

FORMAT_VERSION = 1
BOOKS = ".steps"


@dataclass(frozen=True)
class Record:
    name: str
    version: str
    fingerprint: str
    config: Json
    files: Manifest
    volatile: list[str]
    finished: str
    result: Json = None
    result_digest: str = sha256(None)
    inputs: dict[str, str] = field(default_factory=dict)  # From each dependency's key to its digest.
    code: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    location: str | None = None  # Of adopted data, when it was pinned.
    accepted: list[Json] = field(default_factory=list)

    @property
    def key(self) -> str:
        return f"{self.name}/{self.version}-{self.fingerprint[:12]}"

    @functools.cached_property
    def digest(self) -> str:
        hashes = {name: entry["sha256"] for name, entry in self.files.items()}
        return sha256({"files": hashes, "result": self.result_digest})

    def to_json(self) -> dict[str, Json]:
        content = {name: getattr(self, name) for name in _RECORD_FIELDS}
        return {**content, "digest": self.digest, "code_digest": sha256(self.code)}


_RECORD_FIELDS = [entry.name for entry in fields(Record)]


def pack(kind: str, content: dict[str, Json]) -> bytes:
    return json.dumps({"format": f"marin-steps/{kind}", "format_version": FORMAT_VERSION, **content}).encode()


def unpack(kind: str, data: bytes | None, path: str) -> dict[str, Any] | None:
    """None for a file that is absent, empty or cut short."""
    try:
        content = json.loads(data) if data else None
    except ValueError:
        return None
    if not isinstance(content, dict) or content.get("format") != f"marin-steps/{kind}":
        return None
    if content.get("format_version") != FORMAT_VERSION:
        raise StepError(
            f"{path} is a {kind} of format version {content.get('format_version')}, and this marin-steps reads "
            f"version {FORMAT_VERSION}. Upgrade marin-steps."
        )
    return content


class Store:
    """A step is addressed by its key, NAME/VERSION-FINGERPRINT12."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.is_local = is_local(prefix)
        self.files = files_at(prefix)

    def output(self, key: str) -> str:
        return f"{self.prefix}/{key}"

    def books(self, name: str) -> str:
        """The folder of records, logs and leases. It lies apart from the output, which is all the step's own."""
        return f"{self.prefix}/{name}/{BOOKS}"

    def sidecar(self, key: str, suffix: str) -> str:
        name, _, leaf = key.rpartition("/")
        return f"{self.books(name)}/{leaf}.{suffix}"

    def record_path(self, key: str) -> str:
        return self.sidecar(key, "record.json")

    def partial_path(self, key: str) -> str:
        return self.sidecar(key, "partial.json")

    def log_path(self, key: str, rank: int = 0) -> str:
        return self.sidecar(key, f"rank{rank}.log" if rank else "log")

    def read(self, key: str) -> Record | None:
        path = self.record_path(key)
        content = unpack("record", self.files.read(path), path)
        if content is None:
            return None
        try:
            record = Record(**{name: content[name] for name in _RECORD_FIELDS})
            return record if record.digest == content["digest"] and record.key == key else None
        except (KeyError, TypeError, AttributeError):
            return None

    def create(self, record: Record) -> bool:
        return self.files.create(self.record_path(record.key), pack("record", record.to_json()))

    def replace(self, record: Record) -> None:
        self.files.write(self.record_path(record.key), pack("record", record.to_json()))

    def read_partial(self, key: str) -> dict[str, Any] | None:
        path = self.partial_path(key)
        return unpack("partial", self.files.read(path), path)

    def records_named(self, name: str) -> Iterator[Record]:
        for child in sorted(self.files.children(self.books(name))):
            if child.endswith(".record.json") and (record := self.read(f"{name}/{child.removesuffix('.record.json')}")):
                yield record
