"""The keys of a JSON object, in any letter case, with a record of those that nothing read."""

from collections.abc import Iterable
from typing import Any

from marin_sft._errors import ChatError, describe
from marin_sft._format.messages import as_list
from marin_sft._reading.json_text import parse_json

Object = dict[str, Any]


class Fields:
    """A null counts as absent. Objects opened with `child` share their parent's record."""

    def __init__(self, value: object, kind: str = "row", family: list["Fields"] | None = None) -> None:
        if not isinstance(value, dict):
            raise ChatError(f"expected a JSON object, not {describe(value)}")
        self.values: Object = {}
        for key, field in value.items():
            if field is not None and self.values.setdefault(str(key).strip().lower(), field) is not field:
                raise ChatError(f"the key {describe(key)} occurs twice, in different spellings; keep one")
        self.kind, self._read = kind, set[str]()
        self._family = [] if family is None else family
        self._family.append(self)

    def child(self, value: object, kind: str) -> "Fields":
        return Fields(value, kind, self._family)

    def take(self, *synonyms: str) -> Any:
        """The value under whichever of these keys is used. An empty one gives way to another."""
        present = [key for key in synonyms if key in self.values]
        if not present:
            return None
        self._read.update(present)
        chosen, *others = [key for key in present if self.values[key] not in ("", [])] or present[:1]
        if differing := [key for key in others if self.values[key] != self.values[chosen]]:
            remedy = "keep one, or say what each is with `columns`" if self.kind == "row" else "keep one"
            raise ChatError(f'"{chosen}" and "{differing[0]}" mean the same but hold different values; {remedy}')
        return self.values[chosen]

    def mark_read(self, keys: Iterable[str]) -> None:
        self._read.update(self.values.keys() & keys)

    def unread(self) -> list[str]:
        """Over the whole family, once. Emptying it breaks a cycle that would keep a large row in memory."""
        names = [
            f"the {fields.kind} key {describe(key)}"
            for fields in self._family
            for key, value in fields.values.items()
            if key not in fields._read and value not in ("", [], {})
        ]
        self._family.clear()
        return names


def listed(value: object, what: str) -> list[Any]:
    value = decoded(value, what)
    return [value] if isinstance(value, dict) else list(as_list(value, what))


def decoded(value: Any, what: str) -> Any:
    """Tables often hold nested data as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ChatError as error:
        raise ChatError(f"{what} is a string, and {error}") from None
