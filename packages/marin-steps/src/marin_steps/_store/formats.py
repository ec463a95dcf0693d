"""The JSON files that a runner keeps beside an output. docs/step-format.md is the specification."""

import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

from marin_steps._canonical import Json, sha256
from marin_steps._errors import StepError
from marin_steps._store.manifest import Manifest, content_of
from marin_steps._store.patterns import EVERYTHING

VERSIONS = {"record": 2, "partial": 2, "lease": 1, "claim": 1, "ticket": 1, "job": 1}
_CHECKSUM = b', "checksum": "'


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
    # Version 1 has none of the rest.
    unhashed: list[str] | None = None  # What else the step wrote.
    foreign: list[str] = field(default_factory=list)  # What somebody else put among its files.
    upstream: dict[str, Json] = field(default_factory=dict)
    key_orders: dict[str, str] | None = None
    built_as: str | None = None  # The fingerprint of the equivalent step whose config was run.
    patterns: list[str] = field(default_factory=lambda: [EVERYTHING])  # Of adopted data: all that is pinned.
    pinned_later: Manifest = field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"{self.name}/{self.version}-{self.fingerprint[:12]}"

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.files, self.result_digest)

    @functools.cached_property
    def code_digest(self) -> str:
        return sha256(self.code)

    def to_json(self) -> dict[str, Json]:
        content = {name: getattr(self, name) for name in _RECORD_FIELDS}
        return {**content, "digest": self.digest, "code_digest": self.code_digest}

    @classmethod
    def from_json(cls, content: dict[str, Json]) -> Self:
        """Raises ValueError, KeyError, TypeError or AttributeError if it is damaged."""
        if content["format_version"] > 1:
            return cls(**{name: content[name] for name in _RECORD_FIELDS})
        # Accepting a file that somebody had added made it one of the step's own. The reasons still tell which.
        reasons = [reason for event in content["accepted"] for reason in event["reasons"]]
        leaf = f"-{content['fingerprint'][:12]}/"
        added = [each.partition(leaf)[2].removesuffix(" is new") for each in reasons if each.endswith(" is new")]
        record = cls(**{name: content[name] for name in _VERSION_1_FIELDS}, foreign=added)
        if (record.digest, record.code_digest) != (content["digest"], content["code_digest"]):
            raise ValueError("A digest is wrong.")
        return record


_RECORD_FIELDS = [entry.name for entry in fields(Record)]
_VERSION_1_FIELDS = _RECORD_FIELDS[: _RECORD_FIELDS.index("unhashed")]


@dataclass(frozen=True)
class Partial:
    """What is known of an output that is not finished."""

    inputs: dict[str, str]
    code: dict[str, str]
    key: str | None = None
    resumable: bool = True
    failed: bool = False  # The step raised an error.
    wrote: list[str] = field(default_factory=list)  # Known only if the runner outlived the attempt.
    foreign: list[str] = field(default_factory=list)  # What somebody else put there between two attempts.

    def to_json(self) -> dict[str, Json]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, content: dict[str, Json]) -> Self:
        return cls(**{entry.name: content[entry.name] for entry in fields(cls) if entry.name in content})


def digest_of(files: Manifest, result_digest: str) -> str:
    return sha256({"files": {name: content_of(entry) for name, entry in files.items()}, "result": result_digest})


def packages_of(code: Iterable[str]) -> set[str]:
    """The top-level modules in which these parts of a code digest lie."""
    return {part.partition(":")[0].partition(".")[0] for part in code if ":" in part}


def pack(kind: str, content: dict[str, Json]) -> bytes:
    text = json.dumps({"format": f"marin-steps/{kind}", "format_version": VERSIONS[kind], **content}).encode()
    if kind == "lease":
        return text
    return b'%s%s%s"}' % (text[:-1], _CHECKSUM, hashlib.sha256(text).hexdigest().encode())


def unpack(kind: str, data: bytes | None, path: str) -> dict[str, Any] | None:
    """None for a file that is absent, empty or damaged."""
    try:
        content = json.loads(data) if data else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(content, dict) or content.get("format") != f"marin-steps/{kind}":
        return None
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        return None
    if version > VERSIONS[kind]:
        raise StepError(
            f"{path} is a {kind} of format version {version}, and this marin-steps reads up to "
            f"version {VERSIONS[kind]}. Upgrade marin-steps. If no newer one has used the store, the file is "
            "damaged: delete it."
        )
    has_no_checksum = version == 1 and kind in ("record", "partial", "lease") and "checksum" not in content
    return content if has_no_checksum or _is_whole(data or b"", content) else None


def _is_whole(data: bytes, content: dict[str, Any]) -> bool:
    def fits(text: bytes) -> bool:
        return hashlib.sha256(text).hexdigest() == content.get("checksum")

    if fits(data.rpartition(_CHECKSUM)[0] + b"}"):
        return True
    # Somebody's editor may have laid it out anew.
    return fits(json.dumps({name: value for name, value in content.items() if name != "checksum"}).encode())
