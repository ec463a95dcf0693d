"""The hash of small values. Bulk data takes XXH3, which is 30 times faster."""

import hashlib
import json
from typing import Any


def hash_json(value: object) -> str:
    """SHA-256 of `value` as ASCII JSON, with sorted keys and no spaces."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def with_hash(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"hash": hash_json(record)}


def checked_json(content: bytes) -> dict[str, Any] | None:
    """The record that `with_hash` was given, from its JSON. None if that is damaged."""
    try:
        record = dict(json.loads(content))
    except (TypeError, ValueError):
        return None
    return record if record.pop("hash", None) == hash_json(record) else None


def hash_to_int(value: object) -> int:
    """The first 63 bits of `hash_json`."""
    return int(hash_json(value)[:16], 16) >> 1
