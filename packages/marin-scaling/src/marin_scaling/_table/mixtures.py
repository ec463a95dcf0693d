"""A table of runs that vary a mixture's weights."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from marin_scaling._arrays import Floats
from marin_scaling._errors import ScalingError
from marin_scaling._mixture.runs import MixtureRun
from marin_scaling._table import doubts
from marin_scaling._table.columns import NAMES, SIZES, assign_columns, count_known, key, match
from marin_scaling._table.files import read_table
from marin_scaling._table.history import final_rows
from marin_scaling._table.pooling import pooled_settings
from marin_scaling._table.reader import records_of, warn
from marin_scaling._table.roles import MIXING, for_study
from marin_scaling._table.sheet import Sheet, matches, naming

Patterns = str | Sequence[str]

_NAMES = {field: NAMES[field] for field in (*SIZES, "label", "name", "seed")}
# Rounded weights add up to within this share of their whole.
_ROUNDED = 0.05


@dataclass(frozen=True)
class Mixtures:
    """`sheet` has a row for each of `runs`."""

    runs: list[MixtureRun]
    sheet: Sheet
    notes: list[str]


def read_mixture_runs(
    path: str | os.PathLike[str],
    weights: Patterns = "w_*",
    losses: Patterns = "loss_*",
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
) -> list[MixtureRun]:
    """As `read_runs`, from the columns that `weights` and `losses` name or match. Sizes are optional."""
    table = read_mixture_table(Path(path), weights, losses, columns or {}, where or {})
    warn(table.notes)
    return table.runs


def read_mixture_table(
    path: Path, weights: Patterns, losses: Patterns, chosen: Mapping[str, str], where: Mapping[str, str]
) -> Mixtures:
    if unknown := sorted(chosen.keys() - _NAMES.keys()):
        raise ScalingError(f"{unknown[0]!r} is not a field of a run. Map {', '.join(_NAMES)} to the table's names.")
    with naming(path):
        sheet = _open(path, [*_listed(weights), *_listed(losses)])
        sources, scores = sheet.matching(weights), sheet.matching(losses)
        if both := [name for name in sources if name in scores]:
            raise ScalingError(f"Column {both[0]!r} is matched both as a weight and as a loss.")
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
        records, history = records_of(sheet, columns)[0], list[str]()
        if chosen.get("name") != "":
            kept, history = final_rows(records, sheet, columns)
            records, sheet = [records[index] for index in kept], sheet.only(kept)
        table = _mixtures(sheet, sources, scores, columns)

    if len(labels := dict.fromkeys(record.label for record in records)) > 1 and not set_aside:
        history += _several_labels(list(labels), len(records), columns["label"])
    read = columns | {name: name for name in (*sources, *scores)}
    pooled = pooled_settings(records, [tuple(run.weights.values()) for run in table.runs], sheet, read)
    notes = assigned + skipped + set_aside + history + table.notes + pooled + doubts.unfinished(sheet)
    return Mixtures(table.runs, sheet, notes)


def read_mixtures(path: Path, weights: Patterns, sources: Sequence[str], chosen: Mapping[str, str]) -> Mixtures:
    """Mixtures to predict, which need no losses. Their columns are matched to the `sources` of a law."""
    with naming(path):
        sheet = _open(path, [*_listed(weights), *sources])
        found = {source: column for source in sources if (column := match(sheet.header, source))}
        picked = [name for pattern in _listed(weights) for name in matches(sheet.header, pattern)]
        for name in picked:
            if name not in found.values() and np.nan_to_num(sheet.shares(name)).any():
                raise ScalingError(f"Column {name!r} gives weight to a source that no run has.")
        if not found:
            raise ScalingError(f"No column is named as one of the runs' weights, such as {sources[0]!r}.")
        sheet, notes = sheet.without_remarks(list(found.values()))
        others = [name for name in sheet.header if name not in found.values()]
        present = {field: name for field, name in chosen.items() if not name or match(others, name)}
        table = _mixtures(
            sheet, list(found.values()), [], assign_columns(others, present, _NAMES, needs_sizes=False)[0]
        )
    if absent := [repr(source) for source in sources if source not in found]:
        notes.append(f"There is no column for {', '.join(absent)}, which get no weight.")
    runs = [MixtureRun(dict(zip(found, r.weights.values(), strict=True)), {}, r.params, r.tokens) for r in table.runs]
    return Mixtures(runs, sheet, [f"In {path.name}: {note}" for note in notes + table.notes])


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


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
    return Mixtures(runs, sheet, notes + _odd_sums(weights.sum(axis=1), sheet, sources))


def _odd_sums(sums: Floats, sheet: Sheet, sources: Sequence[str]) -> list[str]:
    odd = np.flatnonzero(~_is_whole(sums))
    if not len(odd):
        return []
    for name in (name for name in sheet.header if name and name not in sources):
        try:
            shares = np.nan_to_num(sheet.shares(name))
        except ScalingError:
            continue
        if np.ptp(shares) and _is_whole(sums + shares).all():
            raise ScalingError(
                f"The weights add up only with column {name!r}. Add --weights {shlex.quote(name)}, or in Python add it "
                "to weights=."
            )
    example = f"{sheet.rows[odd[0]].place.lower()}: {sums[odd[0]]:.4g}"
    return [
        f"The weights of {len(odd)} of {len(sums)} rows add up to neither 1 nor 100 ({example}). They are taken as "
        "proportions, which is wrong if a weight is mistyped or a source is missing."
    ]


def _is_whole(sums: Floats) -> NDArray[np.bool_]:
    return np.asarray((np.abs(sums - 1) <= _ROUNDED) | (np.abs(sums / 100 - 1) <= _ROUNDED))


def _several_labels(labels: Sequence[str], runs: int, column: str) -> list[str]:
    """A label for each run or so only names its mixture."""
    return [
        f"The runs of {len(labels)} labels are fitted as one. If they differ by more than their mixtures, keep one "
        f"with --where {shlex.quote(f'{column}={labels[0][:100]}')}."
    ] * (runs >= 4 * len(labels))
