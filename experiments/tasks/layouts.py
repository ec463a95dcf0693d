"""What a row's keys mean. The common layouts are written in the templates that a user's settings have."""

import dataclasses
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from experiments.errors import LadderError
from experiments.tasks.files import LABELS_KEY
from experiments.tasks.rows import Row, brief, fields, is_blank, keys_of

LETTERS = tuple(string.ascii_uppercase)
LETTERED = "lettered_choices"
"""In a template, this field lists the choices under letters. The model then chooses among the letters."""

_ANSWER = f"{{answer|answerkey|label|gold|target|answer_index|{LABELS_KEY}}}"
# Keys that describe an item or explain its answer, and never belong to its text.
_BOOKKEEPING = re.compile(
    r"(.*[_. ])?(id|idx)|ind|index|qid|uu?id|unnamed: \d+|__index_level_\d+__|source|src|url|license|split(_type)?"
    r"|subject|(sub)?category|topic|domain|tags|difficulty|level|grade|lang(uage)?"
    r"|explanation|rationale|solution|cot_content"
)


@dataclass(frozen=True)
class Layout:
    """`Task` explains the first five fields."""

    template: str
    choices: tuple[str, ...] = ()
    answer: str | None = _ANSWER
    continuation: str | None = None
    labels: tuple[str, ...] = ()
    description: str = ""
    """Left out where the row lacks its keys."""
    always_spaced: bool = True
    clean: Callable[[str], str] = str
    """Applied to the context and to each choice."""
    ignore: tuple[str, ...] = ()

    @cached_property
    def keys(self) -> set[str]:
        templates = [self.template, *self.choices, self.answer, self.continuation, *self.labels]
        return {key for template in templates if template for key in keys_of(template)} | {*self.ignore}

    def fits(self, row: Row) -> bool:
        """Whether the row has all the keys of the context, and something to score."""
        for keys in fields(self.template):
            if row.keys().isdisjoint(keys) and keys != (LETTERED,):
                return False
        scored = [key for template in (*self.choices, self.continuation or "") for key in keys_of(template)]
        return not scored or any(row.get(key) is not None for key in scored)

    def unused(self, row: Row) -> list[str]:
        others = [key for key in row if key not in self.keys and not _BOOKKEEPING.fullmatch(key)]
        return [key for key in others if not is_blank(row[key])]


def _without_markup(text: str) -> str:
    """The half of HellaSwag that comes from WikiHow has markup in brackets."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


_LAMBADA = Layout("{text!without_last_word}", answer=None, continuation="{text!last_word}")


def _common_layouts(cloze: bool) -> list[Layout]:
    """Ours and the CORE suite's, and then the benchmarks' own with the prompts that lm-eval gives them."""
    listed, columns = ("{choices|options}",), tuple(f"{{{letter}}}" for letter in LETTERS[:10])
    texts = ("{choices.text|options.text|question.choices.text}",)
    labels = ("{choices.label|options.label|question.choices.label}",)
    stem = "{question|input|question_stem|question.stem!strip}"
    exam = f"Question: {stem}\nAnswer:" if cloze else f"{stem}\n{{{LETTERED}}}\nAnswer:"
    kind = "questions" if cloze else "multiple choice questions"
    about = f"The following are {kind} (with answers) about {{subject!words}}.\n\n"
    endings = ("{endings}",)
    return [
        Layout("{context|query}", listed, always_spaced=False),
        Layout(
            "{context|query}", answer=None, continuation="{continuation|completion|answer|target}", always_spaced=False
        ),
        Layout("{context_options}", continuation="{continuation}", always_spaced=False),
        Layout("Question: {question|question.stem}\nAnswer:", texts, labels=labels),  # ARC
        Layout("{question_stem}", texts, labels=labels),  # OpenBookQA
        Layout("{activity_label}: {ctx_a} {ctx_b!capitalize}", endings, clean=_without_markup, ignore=("ctx",)),
        Layout("{activity_label}: {ctx}", endings, clean=_without_markup),
        Layout("Question: {goal}\nAnswer:", ("{sol1}", "{sol2}")),  # PIQA
        Layout(exam, listed, labels=LETTERS, description=about),  # MMLU
        Layout(exam, columns, labels=LETTERS, description=about),
        _LAMBADA,
    ]


def layouts_for(settings: dict[str, Any], cloze: bool) -> list[Layout]:
    """The common layouts that have a place for the user's settings, with those in place of their own."""
    layouts = _common_layouts(cloze)
    if "template" in settings:
        # The user's prompt gets none of a benchmark's habits. LAMBADA has no continuation apart from its prompt.
        settings = settings | {"description": "", "always_spaced": False, "clean": str}
        layouts.remove(_LAMBADA)
    needed = [name for name in ("choices", "answer", "continuation") if name in settings]
    layouts = [layout for layout in layouts if all(getattr(layout, name) for name in needed)]
    return [dataclasses.replace(layout, **settings) for layout in layouts]


def choose_layout(row: Row, layouts: list[Layout]) -> Layout:
    """The first that uses every key of the row."""
    nearest: list[str] | None = None
    for layout in layouts:
        if layout.fits(row):
            if not (unused := layout.unused(row)):
                return layout
            nearest = min(nearest or unused, unused, key=len)
    if nearest:
        raise LadderError(
            f"the key {brief(nearest[0])} could change the item, and is not read. Put it in `template`, `choices`, "
            "`answer` or `continuation` as {KEY}, or list it in `ignore`"
        )
    raise LadderError(
        f"no layout has the keys {brief(list(row))}. Say what they mean with `template`, and with `choices` and "
        "`answer` or with `continuation`, writing each key as {KEY}"
    )
