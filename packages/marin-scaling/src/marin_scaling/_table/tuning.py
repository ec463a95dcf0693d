"""A table of runs that vary the learning rate and the batch."""

import math
import os
import statistics
from collections.abc import Mapping
from pathlib import Path

from marin_scaling._errors import ScalingError
from marin_scaling._table.columns import Names, how_to_name, key, listing, match, unit
from marin_scaling._table.pooling import pooled_settings
from marin_scaling._table.reader import RunTable, read_run_table, warn
from marin_scaling._table.sheet import naming
from marin_scaling._tuning.grid import TuningRun

_SETTINGS: Names = {
    "lr": (
        *("lr", "learning_rate", "peak_lr", "max_lr", "base_lr", "peak_learning_rate", "max_learning_rate"),
        *("optimizer/learning_rate", "optimizer/lr"),
    ),
    "batch_tokens": (
        *("batch_tokens", "tokens_per_batch", "tokens_per_step", "batch_size_tokens", "total_batch_size"),
        *("global_batch_size", "train_batch_size", "trainer/train_batch_size", "batch_size", "batch", "bs"),
    ),
    "seq_len": ("seq_len", "sequence_length", "seq_length", "max_seq_len", "context_length", "block_size"),
}
# A batch of fewer than this is probably counted in sequences.
_FEWEST_BATCH_TOKENS = 16_384


def read_tuning_runs(
    path: str | os.PathLike[str],
    metric: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
) -> dict[str, list[TuningRun]]:
    """As `read_runs`, by label, from a table that also has the columns `lr` and, if it likes, `batch_tokens`."""
    labels, notes = read_tuning_table(Path(path), metric, columns or {}, where or {})
    warn(notes)
    return labels


def read_tuning_table(
    path: Path, metric: str | None, columns: Mapping[str, str], where: Mapping[str, str]
) -> tuple[dict[str, list[TuningRun]], list[str]]:
    chosen = {"lr" if field == "learning_rate" else field: name for field, name in columns.items()}
    table = read_run_table(path, metric, chosen, where, settings=_SETTINGS)
    labels: dict[str, list[TuningRun]] = {}
    with naming(path):
        if "lr" not in table.columns:
            raise ScalingError(
                f"Found no column for the learning rate. {listing(table.sheet.header)} {how_to_name('lr')}"
            )
        batches, notes = _batches(table)
        rates = table.sheet.numbers(table.columns["lr"])
        for run, row, rate, batch in zip(table.runs, table.sheet.rows, rates, batches, strict=True):
            try:
                labels.setdefault(run.label, []).append(TuningRun(run.params, run.tokens, rate, batch, run.metric))
            except ScalingError as error:
                raise ScalingError(f"{row.place}: {error}") from None
    others = [name for name in table.sheet.header if name not in table.columns.values()]
    if "lr" not in chosen and (rival := next(filter(None, (match(others, name) for name in _SETTINGS["lr"])), None)):
        notes.append(f"The rate is taken from column {table.columns['lr']!r}, not from {rival!r}. {how_to_name('lr')}")
    notes += pooled_settings(table.runs, list(zip(rates, batches, strict=True)), table.sheet, table.columns)
    # FLOPs play no part in tuning.
    return labels, [note for note in table.notes if not note.startswith("FLOPs are absent")] + notes


def _batches(table: RunTable) -> tuple[list[float] | list[None], list[str]]:
    column = table.columns.get("batch_tokens")
    if column is None:
        return [None] * len(table.runs), [f"There is no column for the batch. {how_to_name('batch_tokens')}"]
    batches = [batch * unit(column) for batch in table.sheet.numbers(column)]
    for row, batch in zip(table.sheet.rows, batches, strict=True):
        if batch < 1000 and abs(batch - round(batch)) > 1e-6:
            raise ScalingError(
                f"{row.place}: {row.cells[column]!r} in column {column!r} is read as a batch of {batch:g}. Write it in "
                "full, with no separator of thousands."
            )
    typical = statistics.median([batch for batch in batches if not math.isnan(batch)] or [math.inf])
    if "token" in key(column) or typical >= _FEWEST_BATCH_TOKENS:
        return batches, []
    if "seq_len" not in table.columns:
        return batches, [
            f"Column {column!r} seems to count sequences, so the tuned batch is in sequences too. "
            f"For tokens, add their length. {how_to_name('seq_len')}"
        ]
    lengths = table.sheet.numbers(table.columns["seq_len"])
    note = f"A batch's tokens are taken as {column!r} times {table.columns['seq_len']!r}."
    return [batch * length for batch, length in zip(batches, lengths, strict=True)], [note]
