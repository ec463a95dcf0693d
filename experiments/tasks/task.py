"""A task's settings, and the items that they give."""

import dataclasses
import hashlib
import json
import logging
import random
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from experiments.errors import LadderError
from experiments.tasks.items import Item
from experiments.tasks.layouts import Row, read_item
from experiments.tasks.records import data_files, labels_beside, read_labels, read_records

logger = logging.getLogger(__name__)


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

    def __post_init__(self) -> None:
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
    everything = _read(task.path, task.cloze)
    chosen = _sample(len(everything), task.limit or len(everything), f"{task.seed}")
    if not task.shots:
        return [everything[index] for index in chosen]
    by_subject: dict[str, dict[str, Item]] = defaultdict(dict)
    for example in _read(task.examples, task.cloze) if task.examples else everything:
        by_subject[example.description].setdefault(example.solved, example)
    pools = {subject: list(examples.values()) for subject, examples in by_subject.items()}
    only_pool = next(iter(pools.values())) if len(pools) == 1 else []
    return [_with_examples(everything[i], pools.get(everything[i].description, only_pool), task, i) for i in chosen]


def _read(location: str, cloze: bool) -> list[Item]:
    files, others = data_files(location)
    items: list[Item] = []
    ignored: dict[str, None] = {}
    for file in files:
        records = read_records(file)
        if not records:
            raise LadderError(f"{file} holds no items.")
        for (place, value), label in zip(records, _labels(file, len(records)), strict=True):
            try:
                item = read_item(row := Row(value), file, label, cloze)
                if not item.choices[item.answer].strip():
                    raise LadderError("the right answer is empty")
            except LadderError as error:
                raise LadderError(f"{place}: {error}.") from None
            items.append(dataclasses.replace(item, origin=place))
            ignored |= dict.fromkeys(row.unread())
    for kind, names in (("keys", list(ignored)), ("files", others)):
        if names:
            logger.warning("%s: ignoring the %s %s.", location, kind, ", ".join(map(repr, names[:20])))
    return items


def _labels(file: str, count: int) -> list[str] | list[None]:
    if (beside := labels_beside(file)) is None:
        return [None] * count
    if len(labels := read_labels(beside)) != count:
        raise LadderError(f"{beside} has {len(labels):,} answers, and {file} has {count:,} items.")
    return labels


def _with_examples(item: Item, pool: list[Item], task: Task, index: int) -> Item:
    """An item is never its own example. One more is drawn than is needed, in case it is drawn."""
    drawn = [pool[place] for place in _sample(len(pool), task.shots + 1, f"{task.seed}/{index}")]
    others = [example.solved for example in drawn if example.solved != item.solved]
    if len(others) < task.shots:
        raise LadderError(
            f"{item.origin}: {task.examples or task.path} has only {len(others)} examples for it, and "
            f"{task.shots} shots were asked for."
        )
    return dataclasses.replace(item, context="\n\n".join([*others[: task.shots], item.context]))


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
        digest.update(json.dumps([item.prompt, item.choices, item.answer, item.always_spaced]).encode())
    return digest.hexdigest()
