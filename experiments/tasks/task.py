"""A task's settings, and the items that they give."""

import dataclasses
import hashlib
import json
import random
import re
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from experiments.errors import LadderError
from experiments.tasks.files import read_rows
from experiments.tasks.items import Item
from experiments.tasks.layouts import LETTERED, choose_layout, layouts_for
from experiments.tasks.reading import read_item
from experiments.tasks.rows import as_row, keys_of

_UNLESS_DEFAULT = {"fingerprint": "unless_default"}
_LAYOUT_SETTINGS = ("template", "choices", "answer", "continuation", "labels")
_WORD_OR_SYMBOL = re.compile(r"""\w+|[^\w\s.,:;?!'"]""")


@dataclass(frozen=True)
class Task:
    path: str
    """A file, or a folder of files of one split."""
    _: KW_ONLY
    shots: int = 0
    """Solved examples before each item."""
    examples: str | None = None
    """A file or folder to draw them from. By default, the task's other items."""
    limit: int | None = None
    """Score only a sample of this many items."""
    seed: int = 0
    cloze: bool = False
    """Ask a question in MMLU's layout for its answer's text. A small model cannot yet pick a letter."""
    template: str | None = field(default=None, metadata=_UNLESS_DEFAULT)
    """The context. Here and in the next four settings, `{key}` stands for a row's value."""
    choices: tuple[str, ...] = field(default=(), metadata=_UNLESS_DEFAULT)
    """A template for each choice, or one `{key}` that holds them all."""
    answer: str | None = field(default=None, metadata=_UNLESS_DEFAULT)
    """Which choice is right: its label, its number from 0, its letter or its text."""
    continuation: str | None = field(default=None, metadata=_UNLESS_DEFAULT)
    """The text to score, where there are no choices."""
    labels: tuple[str, ...] = field(default=(), metadata=_UNLESS_DEFAULT)
    """What the answers call each choice."""
    ignore: tuple[str, ...] = field(default=(), metadata=_UNLESS_DEFAULT)
    """Keys that are no part of the item."""

    def __post_init__(self) -> None:
        for name in ("choices", "labels", "ignore"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        if self.choices and self.continuation:
            raise LadderError(f"The task {self.path} has both `choices` and a `continuation`. Keep one.")
        if self.cloze and LETTERED in keys_of(self.template or ""):
            raise LadderError(f"The task {self.path} has `cloze`, so its `template` cannot have {{{LETTERED}}}.")
        if self.shots < 0 or (self.limit is not None and self.limit < 1):
            raise LadderError(f"The task {self.path} needs `shots` of 0 or more, and a `limit` of 1 or more.")
        if self.examples and not self.shots:
            raise LadderError(f"The task {self.path} has `examples` but no `shots`. Say how many to show.")

    @cached_property
    def pinned(self) -> "PinnedTask":
        """For a step's config. The files are read once, and an edit to them gives another fingerprint."""
        return PinnedTask(self, _digest(read_task(self)))


@dataclass(frozen=True)
class PinnedTask:
    task: Task = field(metadata={"fingerprint": "never"})
    digest: str
    """Of all that a model is shown, so it covers every file and setting."""


def read_task(task: Task | PinnedTask) -> list[Item]:
    """The items, with their examples. A bad row raises a `LadderError` that names its file and line."""
    if isinstance(task, PinnedTask):
        items = read_task(task.task)
        if _digest(items) != task.digest:
            raise LadderError(f"The task {task.task.path} changed while it was being scored. Run the command again.")
        return items
    everything = _read(task.path, task)
    chosen = _sample(len(everything), task.limit or len(everything), f"{task.seed}")
    if not task.shots:
        return [everything[index] for index in chosen]
    by_subject: dict[str, dict[str, Item]] = defaultdict(dict)
    for example in _read(task.examples, task) if task.examples else everything:
        by_subject[example.description].setdefault(example.solved, example)
    pools = {
        subject: [(example.solved, _words(example)) for example in examples.values()]
        for subject, examples in by_subject.items()
    }
    only_pool = next(iter(pools.values())) if len(pools) == 1 else []
    return [_with_examples(everything[i], pools.get(everything[i].description, only_pool), task, i) for i in chosen]


def _read(location: str, task: Task) -> list[Item]:
    layouts = layouts_for({name: getattr(task, name) for name in _LAYOUT_SETTINGS if getattr(task, name)}, task.cloze)
    ignored = tuple(f"{key.strip().lower()}." for key in task.ignore)  # With the dot, nested keys match too.
    items = []
    for record, added in read_rows(location):
        try:
            row = added | as_row(record.value)
            row = {key: value for key, value in row.items() if not f"{key}.".startswith(ignored)}
            items.append(read_item(row, choose_layout(row, layouts), record.place))
        except LadderError as error:
            raise LadderError(f"{record.place}: {error}.") from None
    return items


def _words(item: Item) -> str:
    """The question and its right answer, in a form that letter case, spacing and punctuation do not change."""
    return f" {' '.join(_WORD_OR_SYMBOL.findall(item.own_text.casefold()) or item.own_text.split())} "


def _with_examples(item: Item, pool: list[tuple[str, str]], task: Task, index: int) -> Item:
    """No example holds the item's own question and answer. Spare ones are drawn, to replace those that do."""
    own_words, count = _words(item), task.shots + 1
    while True:
        drawn = [pool[place] for place in _sample(len(pool), count, f"{task.seed}/{index}")]
        others = [solved for solved, words in drawn if own_words not in words and solved != item.solved]
        if len(others) >= task.shots:
            return dataclasses.replace(item, context="\n\n".join([*others[: task.shots], item.context]))
        if count >= len(pool):
            raise LadderError(
                f"{item.origin}: {task.examples or task.path} has only {len(others)} examples for it, and "
                f"{task.shots} shots were asked for."
            )
        count *= 2


def _sample(population: int, count: int, seed: str) -> list[int]:
    """In the file's order. Of Python's draws, only `random()` is promised to stay the same between releases."""
    if count >= population:
        return list(range(population))
    draw, chosen = random.Random(seed).random, set[int]()
    while len(chosen) < count:
        chosen.add(int(draw() * population))
    return sorted(chosen)


def _digest(items: list[Item]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(
            json.dumps([item.prompt, item.choices, item.answer, item.always_spaced, *item.beginnings]).encode()
        )
    return digest.hexdigest()
