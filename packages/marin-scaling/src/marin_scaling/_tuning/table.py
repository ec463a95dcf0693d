"""A table of runs that vary the learning rate and the batch."""

import math
import shlex
import statistics
from collections.abc import Iterable, Mapping

import numpy as np

from marin_scaling._arrays import codes
from marin_scaling._errors import ScalingError
from marin_scaling._table import checks
from marin_scaling._table.columns import how_to_name, key, listing
from marin_scaling._table.frames import TableSource
from marin_scaling._table.reader import RunTable, read_run_table, records_or_table, warn
from marin_scaling._table.sheet import Sheet, naming
from marin_scaling._tuning.grid import TuningRun

TuningRuns = Iterable[TuningRun] | TableSource

_SETTINGS = ("lr", "batch_tokens", "micro_batch", "accumulation", "devices", "seq_len")
# Parts of the names that count a whole step's batch, over all devices and accumulated steps.
_WHOLE = ("token", "total", "global", "effective", "gbs", "trainertrain")
# A batch of fewer than this is probably counted in sequences.
_FEWEST_BATCH_TOKENS = 16_384


def read_tuning_runs(
    path: TableSource,
    metric: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    where: Mapping[str, str] | None = None,
) -> dict[str, list[TuningRun]]:
    """As `read_runs`, by label, from a table that also has the columns `lr` and, if it likes, `batch_tokens`."""
    labels, notes = read_tuning_table(path, metric, columns or {}, where or {})
    warn(notes)
    return labels


def as_tuning_runs(runs: TuningRuns) -> list[TuningRun]:
    source, records = records_or_table(runs)
    if records is not None:
        return records
    labels = read_tuning_runs(source)
    if len(labels) > 1:
        raise ScalingError(f"The runs have the labels {list(labels)}, and each is tuned alone. Pass the runs of one.")
    return next(iter(labels.values()))


def read_tuning_table(
    path: TableSource, metric: str | None, columns: Mapping[str, str], where: Mapping[str, str]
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
    settings = zip(table.runs, rates, batches, strict=True)
    points = codes((run.label, run.params, run.tokens, run.seed, rate, batch) for run, rate, batch in settings)
    if column := checks.varied_setting(table.sheet, table.sheet.unread(table.columns.values()), points):
        notes.append(checks.split_advice(table.sheet, column))
    return labels, table.notes + notes


def _batches(table: RunTable) -> tuple[list[float] | list[None], list[str]]:
    """The tokens of each run's optimizer step."""
    sheet, factors = table.sheet, _batch_factors(table)
    if not factors:
        return [None] * len(table.runs), [f"There is no column for the batch. {how_to_name('batch_tokens')}"]
    batches = np.array(sheet.counts(factors[0]))
    for row, text, batch in zip(sheet.rows, sheet.texts(factors[0]), batches, strict=True):
        if batch < 1000 and abs(batch - round(batch)) > 1e-6:
            raise ScalingError(
                f"{row.place}: {text!r} in column {factors[0]!r} is read as a batch of {batch:g}. Write it in full, "
                "with no separator of thousands."
            )
    notes = []
    typical = statistics.median([batch for batch in batches if not math.isnan(batch)] or [math.inf])
    counts_sequences = factors[0] in sheet.header and "token" not in key(factors[0]) and typical < _FEWEST_BATCH_TOKENS
    for factor in factors[1:]:
        batches *= np.nan_to_num(sheet.numbers(factor), nan=1)
    if counts_sequences and "seq_len" in table.columns:
        factors.append(table.columns["seq_len"])
        batches *= sheet.numbers(factors[-1])
    elif counts_sequences:
        notes.append(
            f"Column {factors[0]!r} seems to count sequences, so the tuned batch is in sequences too. "
            f"For tokens, add their length. {how_to_name('seq_len')}"
        )
    if len(factors) > 1 or factors[0] == table.columns.get("micro_batch"):
        notes.append(
            f"The batch is taken as {' times '.join(map(repr, factors))}. For another product, give its columns and "
            f"numbers, as in --column {_product_flag([*factors, '8'])}."
        )
    return batches.tolist(), notes


def _batch_factors(table: RunTable) -> list[str]:
    """A whole batch stands alone. A part of one is multiplied by the accumulated steps, and by the devices."""
    sheet, batch, micro = table.sheet, table.columns.get("batch_tokens"), table.columns.get("micro_batch")
    if batch and (batch not in sheet.header or any(word in key(batch) for word in _WHOLE)):
        return [batch]
    if batch and micro and sheet.texts(batch) != sheet.texts(micro):
        return [batch]
    accumulation, devices = (
        [column] if (column := table.columns.get(field)) and _exceeds_one(sheet, column) else []
        for field in ("accumulation", "devices")
    )
    if micro or not batch:
        return [micro, *accumulation, *devices] if micro else []
    # Trainers disagree on whether these names count one device or all, and DeepSpeed's counts accumulated steps too.
    if devices or (accumulation and key(batch) == "trainbatchsize"):
        length = table.columns.get("seq_len", "SEQUENCE_LENGTH")
        raise ScalingError(
            f"Column {batch!r} may or may not include {(devices or accumulation)[0]!r}. Say what a step's tokens are: "
            f"--column {_product_flag([batch, length])}, or --column "
            f"{_product_flag([batch, *accumulation, *devices, length])}. In Python, columns=."
        )
    return [batch, *accumulation]


def _exceeds_one(sheet: Sheet, column: str) -> bool:
    """Such a column may hold a word, as in Lightning's devices=auto."""
    return sheet.is_numeric(column) and any(number > 1 for number in sheet.numbers(column))


def _product_flag(factors: list[str]) -> str:
    return shlex.quote(f"batch_tokens={'*'.join(factors)}")
