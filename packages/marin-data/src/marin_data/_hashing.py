"""The hash of small values. Bulk data takes XXH3, which is 30 times faster."""

import hashlib
import json


def hash_json(value: object) -> str:
    """SHA-256 of `value` as ASCII JSON, with sorted keys and no spaces."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def hash_to_int(value: object) -> int:
    """The first 63 bits of `hash_json`."""
    return int(hash_json(value)[:16], 16) >> 1
