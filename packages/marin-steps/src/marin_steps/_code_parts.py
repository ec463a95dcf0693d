"""The kinds of part in a code digest, which maps "module:name" to a hash. docs/step-format.md has the table."""

from collections.abc import Mapping

from marin_steps._canonical import sha256

# A part that ends with one of these is compared only if both sides have it.
VALUE = " (value)"  # What a global name holds.
INDIRECT = " (indirect)"  # A definition that only such a value leads to.
FILE = "(file)"  # A whole module. It stands in for the values, unless both sides have IMPORTED.
IMPORTED = "(imported)"


def is_optional(part: str) -> bool:
    return part.endswith((VALUE, INDIRECT, FILE, IMPORTED))


def source_digest(parts: Mapping[str, str]) -> str:
    return sha256({part: digest for part, digest in parts.items() if not is_optional(part)})


def values_digest(parts: Mapping[str, str]) -> list[str]:
    """A hash of which values are known, and one of what they hold."""
    values = {part: digest for part, digest in parts.items() if part.endswith((VALUE, INDIRECT))}
    return [sha256(sorted(values))[:16], sha256(values)[:16]]
