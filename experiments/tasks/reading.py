"""A row as an item, in the layout that was chosen for it."""

import re

from experiments.errors import LadderError
from experiments.tasks.items import Item
from experiments.tasks.layouts import LETTERED, LETTERS, Layout
from experiments.tasks.rows import (
    Row,
    as_text,
    brief,
    decoded,
    fill,
    is_blank,
    is_one_field,
    keys_of,
    own_words,
    value_of,
)


def read_item(row: Row, layout: Layout, origin: str) -> Item:
    _refuse_a_shown_answer(row, layout)
    if layout.continuation and layout.answer:
        return _with_several_contexts(row, layout, layout.continuation, origin)
    question = layout.clean(own_words(layout.template, row))
    if not question.strip() and not _may_be_empty(row, layout):
        raise LadderError("the question is empty")
    if layout.continuation:
        choices, answer = [_continuation(row, layout.continuation)], 0
    else:
        choices, answer = _choices_and_answer(layout.choices, row, layout)
    texts: tuple[str, ...] = ()
    if LETTERED in keys_of(layout.template):
        if not 2 <= len(choices) <= len(LETTERS):
            raise LadderError(f"choices under letters must number 2 to {len(LETTERS)}, not {len(choices)}")
        texts, choices = tuple(choices), list(LETTERS[: len(choices)])
        row = row | {LETTERED: "\n".join(f"{letter}. {text}" for letter, text in zip(choices, texts, strict=True))}
    context = layout.clean(fill(layout.template, row))
    description = fill(layout.description, row) if own_words(layout.description, row) else ""
    return Item(
        context, tuple(choices), answer, description, origin, layout.always_spaced, question=question, texts=texts
    )


def _refuse_a_shown_answer(row: Row, layout: Layout) -> None:
    answer = layout.answer or layout.continuation or ""
    if is_one_field(answer) and (shown := keys_of(answer) & keys_of(layout.template) & row.keys()):
        raise LadderError(f'the `template` has "{min(shown)}", which would show the item its own answer')


def _may_be_empty(row: Row, layout: Layout) -> bool:
    """In our own layout, a context of "" scores the choices alone. A template may also be fixed text."""
    keys = keys_of(layout.template) - {LETTERED}
    is_ours = is_one_field(layout.template) and not layout.always_spaced
    return not keys or (is_ours and any(isinstance(row.get(key), str) for key in keys))


def _with_several_contexts(row: Row, layout: Layout, continuation: str, origin: str) -> Item:
    contexts, answer = _choices_and_answer((layout.template,), row, layout)
    choices = (_continuation(row, continuation),) * len(contexts)
    return Item("", choices, answer, origin=origin, beginnings=tuple(contexts), question="")


def _continuation(row: Row, template: str) -> str:
    value = value_of(template, row)
    may_name_a_choice = {"answer", "continuation"} <= keys_of(template) and is_blank(row.get("continuation"))
    if may_name_a_choice and not isinstance(value, str):
        raise LadderError(f'there are no "choices" for the answer {brief(value)}; a text to score is a "continuation"')
    if not (text := as_text(value, "the continuation")).strip():
        raise LadderError("the right answer is empty")
    return text


def _choices_and_answer(templates: tuple[str, ...], row: Row, layout: Layout) -> tuple[list[str], int]:
    """A blank is no choice, but it keeps its place while the answer is looked up."""
    written = _texts(templates, row, "the choices")
    labels = _texts(layout.labels[: len(written)], row, "the labels") if layout.labels and len(written) > 1 else []
    if labels and (len(labels) > len(written) or any(map(str.strip, written[len(labels) :]))):
        raise LadderError(f"there are {len(written)} choices and {len(labels)} labels for them")
    answers = _answers(layout.answer or "", row)
    places = {_place(answer, written, labels) for answer in answers} if answers or len(written) > 1 else {0}
    if not places:
        raise LadderError(
            "it has no answer. A test split often hides them, so use the validation split. Otherwise name the key "
            "in `answer`, or put the answers beside this file as NAME-labels.lst"
        )
    if len(places) > 1:
        raise LadderError(f"its answers {brief(answers)} name different choices; put all keys but one in `ignore`")
    choices = [layout.clean(text) for text in written]
    kept = [place for place, text in enumerate(choices) if text.strip()]
    if (place := places.pop()) not in kept:
        raise LadderError("the right answer is empty")
    if len(kept) == 1 < len(written):
        raise LadderError("all its choices but one are blank")
    return [choices[place] for place in kept], kept.index(place)


def _texts(templates: tuple[str, ...], row: Row, what: str) -> list[str]:
    """One template gives the whole list. Several give one text each."""
    if len(templates) > 1:
        return [fill(template, row) if _has_text(template, row) else "" for template in templates]
    values = decoded(value_of(templates[0], row))
    if not isinstance(values, list) or not values:
        raise LadderError(f"{what} must be a list of texts, not {brief(values)}")
    return [as_text(value, f"each of {what}") for value in values]


def _has_text(template: str, row: Row) -> bool:
    return not keys_of(template) or bool(own_words(template, row).strip())


def _answers(template: str, row: Row) -> list[object]:
    """A row may give its answer under several keys. Test splits hide it as a blank or -1."""
    given = [row.get(key) for key in sorted(keys_of(template))] if is_one_field(template) else [fill(template, row)]
    return [answer for answer in given if not is_blank(answer) and answer not in (-1, "-1")]


def _place(answer: object, choices: list[str], labels: list[str]) -> int:
    """An answer is a choice's label. Failing that, it is a number from 0, a letter or a choice's text."""
    word = str(answer).strip()
    name = re.sub(r"(?<=\d)\.0+$", "", word).lower()  # A column of pandas with a gap in it holds floats.
    labels = [label.strip().lower() for label in labels]
    if name in labels:
        return labels.index(name)
    spellings = [] if labels and labels[0].isdigit() else [[str(place) for place in range(len(choices))]]
    if isinstance(answer, str):
        spellings.append([letter.lower() for letter in LETTERS[: len(choices)]])
    readings = {spelling.index(name) for spelling in spellings if name in spelling}
    texts = [choice.strip() for choice in choices]
    if isinstance(answer, str) and word in texts and not any(texts[place] == word for place in readings):
        readings.add(texts.index(word))
    if len(readings) == 1:
        return readings.pop()
    problem = "could be a choice's text or another's place" if readings else "is none of its choices"
    raise LadderError(f"the answer {brief(answer)} {problem}; list in `labels` what the answers call each choice")
