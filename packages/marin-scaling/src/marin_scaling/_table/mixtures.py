"""A table of runs that vary a mixture's weights."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from marin_scaling._errors import ScalingError
from marin_scaling._mixture.runs import MixtureRun, check_counts
from marin_scaling._table import doubts
from marin_scaling._table.columns import NAMES, SIZES, assign_columns, count_known, is_loss, key, listing, match
from marin_scaling._table.files import read_table
from marin_scaling._table.history import final_rows
from marin_scaling._table.mixture_doubts import disagreements, odd_sums
from marin_scaling._table.reader import records_of, warn
from marin_scaling._table.roles import MIXING, for_study
from marin_scaling._table.sheet import Sheet, listed, matches, naming
from marin_scaling._table.tasks import ACCURACY

Patterns = str | Sequence[str]

_NAMES = {field: NAMES[field] for field in (*SIZES, "label", "name", "seed")}
_USUAL_LOSSES = ("loss_*", "*/loss", "*/bits_per_byte", "loss", "bits_per_byte")


@dataclass(frozen=True)
class Mixtures:
    """`sheet` has a row for each of `runs`."""

    runs: list[MixtureRun]
    sheet: Sheet
    notes: list[str]


def read_mixture_runs(
    path: str | os.PathLike[str],
    weights: Patterns = "w_*",
    losses: Patterns = (),
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
) -> list[MixtureRun]:
    """As `read_runs`, from the columns that `weights` and `losses` name or match. Sizes are optional.

    Without `losses`, they are the first of "loss_*", "*/loss", "*/bits_per_byte", "loss" and "bits_per_byte" to match.
    """
    table = read_mixture_table(Path(path), weights, losses, columns or {}, where or {})
    warn(table.notes)
    return table.runs


def read_mixture_table(
    path: Path, weights: Patterns, losses: Patterns, chosen: Mapping[str, str], where: Mapping[str, str]
) -> Mixtures:
    if unknown := sorted(chosen.keys() - _NAMES.keys()):
        raise ScalingError(f"{unknown[0]!r} is not a field of a run. Map {', '.join(_NAMES)} to the table's names.")
    with naming(path):
        sheet = _open(path, [*listed(weights), *listed(losses or _USUAL_LOSSES)])
        losses = losses or _usual_losses(sheet.header)
        sources, scores = sheet.matching(weights), sheet.matching(losses)
        if both := [name for name in sources if name in scores]:
            raise ScalingError(f"Column {both[0]!r} is matched both as a weight and as a loss.")
        if rising := [name for name in scores if ACCURACY.search(name) and not is_loss(name)]:
            raise ScalingError(
                f"Column {rising[0]!r} is an accuracy, and a loss is better when lower. Use the task's bits per byte, "
                "or a column of its error rate."
            )
        if len(sources) < 2:
            raise ScalingError(f"A mixture needs two sources, and the only column of weights is {sources[0]!r}.")
        sheet, skipped = sheet.where(where).without_remarks([*sources, *scores])
        sheet, set_aside = for_study(sheet, MIXING, where)
        if not sheet.rows:
            raise ScalingError("The table holds no runs.")
        sheet = sheet.with_mark_of(scores[0])
        others = [name for name in sheet.header if name not in sources and name not in scores]
        columns, assigned = assign_columns(others, chosen, _NAMES, needs_sizes=False)
        columns["metric"] = scores[0]
        history: list[str] = []
        if chosen.get("name") != "":
            kept, history = final_rows(records_of(sheet, columns)[0], sheet, columns)
            sheet = sheet.only(kept)
        check_counts(len(sheet.rows), len(sources), len(scores))
        table = _mixtures(sheet, sources, scores, columns)
        read = [*sources, *scores, *(name for field, name in columns.items() if field != "label")]
        notes = assigned + skipped + set_aside + history + table.notes + disagreements(table.runs, sheet, read)
    return Mixtures(table.runs, sheet, notes + doubts.unfinished(sheet))


def read_mixtures(path: Path, weights: Patterns, sources: Sequence[str], chosen: Mapping[str, str]) -> Mixtures:
    """Mixtures to predict, which need no losses. Their columns are matched to the `sources` of a law."""
    with naming(path):
        sheet = _open(path, [*listed(weights), *sources])
        found = {source: column for source in sources if (column := match(sheet.header, source))}
        picked = [name for pattern in listed(weights) for name in matches(sheet.header, pattern)]
        for name in picked:
            if name not in found.values() and np.nan_to_num(sheet.shares(name)).any():
                raise ScalingError(f"Column {name!r} gives weight to a source that no run has.")
        if not found:
            raise ScalingError(f"No column is named as one of the runs' weights, such as {sources[0]!r}.")
        sheet, notes = sheet.without_remarks(list(found.values()))
        others = [name for name in sheet.header if name not in found.values()]
        present = {field: name for field, name in chosen.items() if not name or match(others, name)}
        columns, _ = assign_columns(others, present, _NAMES, needs_sizes=False)
        table = _mixtures(sheet, list(found.values()), [], columns)
    if absent := [repr(source) for source in sources if source not in found]:
        notes.append(f"There is no column for {', '.join(absent)}, which get no weight.")
    runs = [MixtureRun(dict(zip(found, r.weights.values(), strict=True)), {}, r.params, r.tokens) for r in table.runs]
    return Mixtures(runs, sheet, [f"In {path.name}: {note}" for note in notes + table.notes])


def _usual_losses(header: Sequence[str]) -> str:
    for pattern in _USUAL_LOSSES:
        if matches(header, pattern):
            return pattern
    likely = [name for name in header if is_loss(name)]
    raise ScalingError(f"Choose the losses with --losses, or in Python losses=. {listing(likely or header)}")


def _open(path: Path, patterns: Sequence[str]) -> Sheet:
    def known(header: Sequence[str]) -> int:
        named = {name for name in header if key(name) in map(key, patterns)}
        return len(named.union(*(matches(header, pattern) for pattern in patterns))) + count_known(header, {})

    return Sheet(path, *read_table(path, known))


def _mixtures(sheet: Sheet, sources: Sequence[str], scores: Sequence[str], columns: Mapping[str, str]) -> Mixtures:
    weights = np.array([sheet.shares(name) for name in sources]).T
    notes = ["An empty weight is taken as zero."] * bool(np.isnan(weights).any())
    weights = np.nan_to_num(weights)
    losses = {name: sheet.numbers(name) for name in scores}
    sizes = replace(sheet, mark=sheet.mark or ".")
    records = records_of(sizes, {field: name for field, name in columns.items() if field in SIZES})[0]
    runs = []
    for index, (row, record) in enumerate(zip(sheet.rows, records, strict=True)):
        # Where FLOPs are all that there is, they tell the sizes apart.
        params = record.params if columns.keys() & {"params", "tokens"} else record.flops
        try:
            runs.append(
                MixtureRun(
                    dict(zip(sources, weights[index].tolist(), strict=True)),
                    {name: column[index] for name, column in losses.items()},
                    *(None if math.isnan(size) else size for size in (params, record.tokens)),
                )
            )
        except ScalingError as error:
            raise ScalingError(f"{row.place}: {error}") from None
    return Mixtures(runs, sheet, notes + odd_sums(weights.sum(axis=1), sheet, sources))
