"""A row's keys, and templates that are filled from them."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from experiments.errors import LadderError

Row = dict[str, Any]

_FIELD = re.compile(r"\{\{|\}\}|\{(?P<keys>[^{}]+?)(?:!(?P<edit>\w+))?\}")
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_LIST_OF_STRINGS = re.compile(rf"\[(?:\s*+(?:{_STRING.pattern})\s*+,?)*+\s*\]")
_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
# What `{key!edit}` does to a text, for the benchmarks whose prompts lm-eval edits.
_EDITS: dict[str, Callable[[str], str]] = {
    "strip": str.strip,
    "capitalize": str.capitalize,
    "words": lambda text: text.strip().replace("_", " "),
    "last_word": lambda text: text.rstrip().rpartition(" ")[2],
    "without_last_word": lambda text: text.rstrip().rpartition(" ")[0],
}


def as_row(value: object) -> Row:
    """Keys are in lower case, and nested ones are joined by dots. A list of objects gives a list for each key."""
    if not isinstance(value, dict):
        raise LadderError(f"expected an object, not {brief(value)}")
    row: Row = {}
    for key, field in _flattened(value):
        if row.get(key) is None:
            row[key] = field
        elif field is not None:
            raise LadderError(f'the key "{key}" occurs twice, in different spellings; keep one')
    return row


def _flattened(value: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, field in value.items():
        name = prefix + str(key).strip().lower()
        if name in ("choices", "question") and isinstance(nested := decoded(field), dict | list):
            field = nested if name == "choices" or "stem" in nested else field
        if isinstance(field, list) and field and all(isinstance(each, dict) for each in field):
            keys = dict.fromkeys(key for each in field for key in each)
            field = {key: [each.get(key) for each in field] for key in keys}
        if isinstance(field, dict):
            yield from _flattened(field, f"{name}.")
        else:
            yield name, field


def decoded(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python or NumPy prints it."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    with suppress(*_NOT_A_LITERAL):
        return json.loads(text)
    with suppress(*_NOT_A_LITERAL):
        # NumPy prints no commas, and Python would join its strings into one.
        if _LIST_OF_STRINGS.fullmatch(text):
            return [ast.literal_eval(string) for string in _STRING.findall(text)]
        return ast.literal_eval(text)
    return value


@cache
def fields(template: str) -> tuple[tuple[str, ...], ...]:
    """The keys of each field. `{a|b}` is one field, which a row may have under either key."""
    return tuple(_keys(field["keys"]) for field in _FIELD.finditer(template) if field["keys"])


@cache
def keys_of(template: str) -> frozenset[str]:
    return frozenset(key for keys in fields(template) for key in keys)


@cache
def is_one_field(template: str) -> bool:
    field = _FIELD.fullmatch(template)
    return bool(field and field["keys"] and not field["edit"])


def fill(template: str, row: Row) -> str:
    return _FIELD.sub(lambda field: _field_text(field, row) if field["keys"] else field[0][0], template)


def own_words(template: str, row: Row) -> str:
    """What the row puts into the template."""
    texts = [_field_text(field, row) for field in _FIELD.finditer(template) if field["keys"]]
    return " ".join(filter(None, texts))


def value_of(template: str, row: Row) -> Any:
    """A template that is only a field gives the row's value, which may be a list or a number."""
    return _value(fields(template)[0], row) if is_one_field(template) else fill(template, row)


@cache
def _keys(written: str) -> tuple[str, ...]:
    return tuple(key.strip().lower() for key in written.split("|"))


def _value(keys: tuple[str, ...], row: Row) -> Any:
    first, *others = [key for key in keys if not is_blank(row.get(key))] or keys[:1]
    if differing := [key for key in others if row[key] != row[first]]:
        raise LadderError(f'it has both "{first}" and "{differing[0]}"; give a `template`, or put one in `ignore`')
    return row.get(first)


def _field_text(field: re.Match[str], row: Row) -> str:
    if field["edit"] and field["edit"] not in _EDITS:
        raise LadderError(f"{field[0]} in the template is no key; write a brace that is text twice")
    keys = _keys(field["keys"])
    text = as_text(_value(keys, row), f'"{keys[0]}"')
    return _EDITS[field["edit"]](text) if field["edit"] else text


def is_blank(value: object) -> bool:
    """pandas writes NaN for a cell that is empty."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def as_text(value: object, what: str) -> str:
    if isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value)):
        return value
    if is_blank(value):
        return ""
    if type(value) not in (int, float):
        raise LadderError(f"{what} must be text, not {brief(value)}")
    return str(value)


def brief(value: object) -> str:
    return ascii(value)[:80]
