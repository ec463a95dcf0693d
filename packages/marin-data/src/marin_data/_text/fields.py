"""From a record with fields to its text: one field, or a template over several."""

import string
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from marin_data._errors import DataError
from marin_data._text.records import NAMES_SHOWN, BadRecord, Wanted, decode

_ABSENT = object()


class Fields:
    def __init__(self, text_key: str, template: str | None) -> None:
        self._parts = None if template is None else _parse(template)
        self.keys = [key for _, key in self._parts if key] if self._parts else [text_key]
        """The fields that are read. Dots lead into objects and lists, unless a field has that very name."""
        remedy = "Make the template of" if self._parts else "Set `text_key` to one of"
        self.wanted = Wanted(self.keys, other_fields=False, remedy=remedy)

    def text(self, record: object) -> str:
        if not isinstance(record, dict):
            if not isinstance(record, str) or len(self.keys) > 1:
                raise BadRecord(f"this is a JSON {type(record).__name__}, where an object should be")
            record = {self.keys[0]: record}
        if self._parts:
            values = {key: _as_text(key, self._template_value(record, key)) for key in self.keys}
            filled = "".join(literal + values.get(key, "") for literal, key in self._parts)
            return filled if any(values.values()) else ""
        value = record.get(self.keys[0])
        return value if type(value) is str else _as_text(self.keys[0], self._value(record, self.keys[0]))

    def _value(self, record: dict[str, Any], key: str) -> object:
        if (value := _follow(record, key)) is _ABSENT:
            role = "which the template names" if self._parts else "the text_key"
            names = list(islice(_paths(record), NAMES_SHOWN))
            raise BadRecord(f'there is no "{key}", {role}, among {names}')
        return value

    def _template_value(self, record: dict[str, Any], key: str) -> object:
        value = self._value(record, key)
        return "" if value is None else value if isinstance(value, str | bytes | dict | list) else str(value)


def has_fields(record: object, keys: Sequence[str]) -> bool:
    """Whether a record has all these fields, each with a single value."""
    values = (_follow(record, key) for key in keys)
    return all(value is not _ABSENT and not isinstance(value, dict | list) for value in values)


def _parse(template: str) -> list[tuple[str, str]]:
    """Each stretch of plain text, with the field after it, or ""."""
    advice = 'It names fields in braces, as in "{title}: {text}", and a brace itself is written twice.'
    try:
        parts = list(string.Formatter().parse(template))
    except (TypeError, ValueError) as error:
        raise DataError(f"The template {template!r} cannot be read ({error}). {advice}") from None
    if not any(key for _, key, _, _ in parts) or any(key == "" or spec or how for _, key, spec, how in parts):
        raise DataError(f"The template {template!r} cannot be read. {advice}")
    return [(literal, key or "") for literal, key, _, _ in parts]


def _follow(value: object, key: str) -> object:
    if isinstance(value, dict) and key in value:
        return value[key]
    for step in key.split("."):
        if isinstance(value, dict):
            value = value.get(step, _ABSENT)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif value is not None:
            return _ABSENT
    return value


def _paths(value: object, depth: int = 3) -> Iterator[str]:
    """The keys that lead to a record's values."""
    members = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, member in members:
        below = list(islice(_paths(member, depth - 1), NAMES_SHOWN)) if depth else []
        yield from [f"{key}.{path}" for path in below] or [str(key)]


def _as_text(key: str, value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # Older Parquet writers do not mark their strings as such.
        return decode(value)
    kind = "null" if value is None else f"of type {type(value).__name__}"
    inside = [f"{key}.{path}" for path in islice(_paths(value), NAMES_SHOWN)]
    raise BadRecord(f'"{key}" is {kind}, not a string' + (f"; it holds {inside}" if inside else ""))
