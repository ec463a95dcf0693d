"""A row as an item: in our own layout, or in a benchmark's with the prompt that lm-eval gives it."""

import dataclasses
import json
import posixpath
import re
import string
from typing import Any

from experiments.errors import LadderError
from experiments.tasks.items import Item

_ANSWER_KEYS = ("answer", "answerkey", "label", "gold", "target", "answer_index")
_LETTERS = string.ascii_uppercase
# What the benchmarks' own files hold beside the item.
_BOOKKEEPING = {"id", "idx", "ind", "index", "source_id", "split", "split_type", "ctx"}


class Row:
    """A row's keys in any letter case, with a record of those that were read."""

    def __init__(self, value: object) -> None:
        if not isinstance(value, dict):
            raise LadderError(f"expected an object, not {_brief(value)}")
        self._values = {str(key).strip().lower(): field for key, field in value.items() if field is not None}
        if len(self._values) < sum(field is not None for field in value.values()):
            raise LadderError("a key occurs twice, in different spellings; keep one")
        self._read = set(_BOOKKEEPING)

    def has(self, *keys: str) -> bool:
        return all(key in self._values for key in keys)

    def take(self, *keys: str) -> Any:
        """The value under the first of these keys that is there."""
        key = next((key for key in keys if key in self._values), keys[0])
        self._read.add(key)
        return self._values.get(key)

    def text(self, *keys: str) -> str:
        return _text(self.take(*keys), f'"{keys[0]}"')

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]


def read_item(row: Row, file: str, label: str | None, cloze: bool) -> Item:
    """`label` is the row's line of a separate file of answers."""
    if row.has("context") and not row.has("question"):
        return _own(row, label)
    return dataclasses.replace(_benchmarks(row, file, label, cloze), always_spaced=True)


def _benchmarks(row: Row, file: str, label: str | None, cloze: bool) -> Item:
    if row.has("endings"):
        return _hellaswag(row, label)
    if row.has("goal", "sol1", "sol2"):
        choices = row.text("sol1"), row.text("sol2")
        return Item(_question(row.text("goal")), choices, _answer(row, choices, label))
    if row.has("question") or row.has("question_stem") or row.has("input", "a"):
        return _exam(row, file, label, cloze)
    if row.has("text") and not any(map(row.has, (*_ANSWER_KEYS, "choices"))):
        context, _, word = row.text("text").rstrip().rpartition(" ")
        return Item(context, (word,), 0)
    raise LadderError(
        'expected "context" with "choices" and "answer" or with a "continuation", or the keys of ARC, HellaSwag, '
        f"PIQA, MMLU or LAMBADA, not {_brief(row.unread())}"
    )


def _own(row: Row, label: str | None) -> Item:
    context = row.text("context")
    if not row.has("choices"):
        if options := [key for key in ("options", "endings", "a", "choice1") if row.has(key)]:
            raise LadderError(f'"{options[0]}" is not read beside "context"; give a list of "choices"')
        right = row.take("continuation", "completion", "answer", "target")
        if not isinstance(right, str):
            raise LadderError(f'there are no "choices", and the "continuation" is {_brief(right)}, not text')
        return Item(context, (_text(right, "the continuation"),), 0)
    choices = _choices(row.take("choices"))
    return Item(context, choices, _answer(row, choices, label) if len(choices) > 1 else 0)


def _hellaswag(row: Row, label: str | None) -> Item:
    def cleaned(text: str) -> str:
        """WikiHow's half of the items has markup in brackets."""
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = f"{row.text('ctx_a')} {row.text('ctx_b').capitalize()}" if row.has("ctx_a") else row.text("ctx")
    choices = tuple(map(cleaned, _choices(row.take("endings"))))
    return Item(cleaned(f"{row.text('activity_label')}: {context}"), choices, _answer(row, choices, label))


def _exam(row: Row, file: str, label: str | None, cloze: bool) -> Item:
    """ARC labels its choices, and is asked for their text. MMLU lists them, and is asked for their letter."""
    if row.has("context"):
        raise LadderError('it has both a "context" and a "question"; join them as the "context"')
    question, options = row.take("question", "question_stem", "input"), _decoded(row.take("choices", "options"))
    if isinstance(question, dict):
        nested = Row(question)
        question, options = nested.take("stem"), nested.take("choices")
    if not (question := _text(question, "the question")).strip():
        raise LadderError("the question is empty")
    if isinstance(options, list) and options and all(isinstance(option, dict) for option in options):
        options = {key: [Row(option).take(key) for option in options] for key in ("text", "label")}
    if isinstance(options, dict):
        labelled = Row(options)
        choices, names = _choices(labelled.take("text")), _choices(labelled.take("label"))
        if len(names) != len(choices):
            raise LadderError(f"there are {len(choices)} choices and {len(names)} labels for them")
        context = question if row.has("question_stem") else _question(question)
        return Item(context, choices, _answer(row, choices, label, names))
    if options is None:
        options = [row.take(letter) for letter in _LETTERS[:10].lower() if row.has(letter)]
    choices = _choices(options)
    if not 2 <= len(choices) <= len(_LETTERS):
        raise LadderError(f'a "question" needs 2 to 26 "choices", not {len(choices)}; a completion has a "context"')
    letters, subject = tuple(_LETTERS[: len(choices)]), _subject(row, file)
    answer = _answer(row, choices, label, letters)
    kind = "questions" if cloze else "multiple choice questions"
    description = f"The following are {kind} (with answers) about {subject}.\n\n" if subject else ""
    if cloze:
        return Item(_question(question.strip()), choices, answer, description)
    listed = "".join(f"\n{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))
    return Item(f"{question.strip()}{listed}\nAnswer:", letters, answer, description)


def _subject(row: Row, file: str) -> str:
    """MMLU's CSV files have it only in their names."""
    named = re.fullmatch(r"(\w+)_(test|val|dev)\.csv(\.gz)?", posixpath.basename(file), re.IGNORECASE)
    subject = row.text("subject") if row.has("subject") else named[1] if named else ""
    return subject.strip().replace("_", " ")


def _question(text: str) -> str:
    return f"Question: {text}\nAnswer:"


def _answer(row: Row, choices: tuple[str, ...], label: str | None, names: tuple[str, ...] = ()) -> int:
    given = [row.take(key) for key in _ANSWER_KEYS if row.has(key)] + [label] * (label is not None)
    found = {_index(answer, choices, names) for answer in given if answer not in ("", -1, "-1")}
    if not found:
        raise LadderError(
            'it has no "answer". A test split often hides them, so use the validation split; a file of answers '
            "goes beside this one, as NAME-labels.lst"
        )
    if len(found) > 1:
        raise LadderError(f"its answers {given} name different choices; keep one")
    return found.pop()


def _index(answer: object, choices: tuple[str, ...], names: tuple[str, ...]) -> int:
    """A choice's own name, if choices have names; else its number from 0, its letter or its text."""
    word = str(answer).strip()
    place = re.sub(r"(?<=\d)\.0+$", "", word).lower()  # A column of pandas with a gap in it holds floats.
    by_name = [name.strip().lower() for name in names]
    if place in by_name:
        return by_name.index(place)
    numbers = [str(number) for number in range(len(choices))] if not (names and names[0].isdigit()) else []
    spellings = [numbers] if not isinstance(answer, str) else [numbers, [*_LETTERS[: len(choices)].lower()]]
    readings = {spelt.index(place) for spelt in spellings if place in spelt}
    if isinstance(answer, str):
        readings |= {choices.index(choice) for choice in choices if choice.strip() == word}
    if len(readings) != 1:
        problem = "could be a choice's text or another's place" if readings else "is none of its choices"
        remedy = f"give its letter, or in JSON a number from 0 to {len(choices) - 1} without quotes"
        raise LadderError(f"the answer {_brief(answer)} {problem}; {remedy}")
    return readings.pop()


def _choices(value: object) -> tuple[str, ...]:
    value = _decoded(value)
    if not isinstance(value, list) or not value:
        raise LadderError(f'the "choices" must be a list of texts, not {_brief(value)}')
    return tuple(_text(choice, "a choice") for choice in value)


def _decoded(value: Any) -> Any:
    """A table holds a list as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(value: object, what: str) -> str:
    if type(value) is int or (type(value) is float and value == value):
        return str(value)
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise LadderError(f"{what} must be text, not {_brief(value)}")
    return value


def _brief(value: object) -> str:
    return "missing" if value is None else ascii(value)[:80]
