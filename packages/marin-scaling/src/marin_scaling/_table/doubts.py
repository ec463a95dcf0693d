"""What the user should hear about a table that was read: units, rival columns, unfinished runs and near labels."""

import math
import re
import statistics
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from marin_scaling._errors import ScalingError
from marin_scaling._records import IsoFlopRecord
from marin_scaling._table.columns import is_loss, key
from marin_scaling._table.sheet import Sheet
from marin_scaling._table.tasks import bits_column

# Ways of counting FLOPs differ from 6ND by less than this factor, and units by more.
_PLAUSIBLE_COST = 30
_PLAUSIBLE_COUNT = 5000
_UNFINISHED = {"running", "crashed", "failed", "killed", "preempted"}
_MOST_SHOWN = 5


def rival_losses(sheet: Sheet, columns: Mapping[str, str]) -> list[str]:
    """Other columns that could be the loss. A task's bits per byte is none, nor are the parts of a mean."""
    metric = columns["metric"]
    if key(metric) not in ("loss", "metric", "bitsperbyte"):
        return [f"The loss is taken from column {metric!r}."]
    others = [name for name in sheet.header if name not in columns.values()]
    of_tasks = {bits_column(others, name) for name in others if "acc" in name.casefold()}
    rivals = [
        name for name in others if name not in of_tasks and (is_loss(name) or re.search("ppl$|perplex", key(name)))
    ]
    parts = [name for name in rivals if name.endswith(f"/{metric}")]
    if parts and _lies_among(sheet, metric, parts):
        rivals = [name for name in rivals if name not in parts]
    rivals = [name for name in rivals if any(sheet.texts(name)) and sheet.texts(name) != sheet.texts(metric)]
    if not rivals:
        return []
    shown = ", ".join(map(repr, rivals[:_MOST_SHOWN])) + " and others" * (len(rivals) > _MOST_SHOWN)
    return [f"The loss is taken from column {metric!r}, not from {shown}. Choose with --metric, or in Python metric=."]


def _lies_among(sheet: Sheet, metric: str, parts: Sequence[str]) -> bool:
    if {key(name.rpartition("/")[0]) for name in parts} & {"train", "eval", "val", "valid", "validation", "test"}:
        return False
    try:
        rows = zip(*(sheet.numbers(name) for name in (metric, *parts)), strict=True)
    except ScalingError:
        return False
    known = [(mean, [part for part in row if not math.isnan(part)]) for mean, *row in rows if not math.isnan(mean)]
    return all(min(row) - 1e-3 <= mean <= max(row) + 1e-3 for mean, row in known if row)


def doubtful_units(runs: Sequence[IsoFlopRecord]) -> list[str]:
    sizes = [(run.tokens, run.params, run.flops) for run in runs if run.tokens > 0 and run.params > 0 and run.flops > 0]
    if not sizes:
        return []
    cost = statistics.median(c / (6 * n) / d for d, n, c in sizes)
    if not 1 / _PLAUSIBLE_COST < cost < _PLAUSIBLE_COST:
        return [f"FLOPs are {cost:.2g} times 6 × parameters × tokens. Check the three columns' units."]
    return [
        f"The median run has only {median:.3g} {name}. If that means millions or billions, write 125M or 1.25e8."
        for name, column in (("tokens", 0), ("parameters", 1))
        if (median := statistics.median(run[column] for run in sizes)) < _PLAUSIBLE_COUNT
    ]


def unfinished(sheet: Sheet) -> list[str]:
    """W&B also calls a run crashed that only failed to sign off, so its state alone does not rule a run out."""
    counts = {
        name: sum(text.casefold() in _UNFINISHED for text in sheet.texts(name))
        for name in sheet.header
        if key(name) in ("state", "status")
    }
    return [
        f"Column {name!r} says that {count} of the runs did not finish. A run cut short misleads the fit: "
        f"leave them out with --where {name}=finished, or in Python where=."
        for name, count in counts.items()
        if count
    ]


def alike_labels(labels: Iterable[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for label in sorted(set(labels)):
        spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), []).append(label)
    return [
        f"The labels {' and '.join(map(repr, group))} differ only in case or form, and are fitted apart."
        for group in spellings.values()
        if len(group) > 1
    ]
