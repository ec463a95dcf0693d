"""What a run's metrics.jsonl says, whether the run has ended or not."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from experiments.files import read_bytes

Record = dict[str, Any]
Points = tuple[tuple[float, float], ...]
"""Shares of the run, each with the loss on the sample there."""


@dataclass(frozen=True)
class Spike:
    """It is a stored result. `step` counts from 0, and `source` is the one whose rows had the highest loss."""

    step: int
    loss: float
    usual: float
    source: str | None


def read_log(run_folder: str) -> list[Record]:
    """A run that has not started has no records, and one that is going may end in half a line."""
    records = []
    with contextlib.suppress(FileNotFoundError):
        for line in read_bytes(f"{run_folder}/metrics.jsonl").splitlines():
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def sample_curves(records: Iterable[Record], steps: int) -> dict[str, Points]:
    """By the log's key, which names the sample and the unit."""
    curves: dict[str, Points] = {}
    for record in records:
        for key, loss in record.items():
            if key.startswith("eval/sample-") and loss is not None:
                curves[key] = (*curves.get(key, ()), (record["step"] / steps, loss))
    return curves


def spikes_in(records: Iterable[Record]) -> tuple[Spike, ...]:
    return tuple(
        Spike(record["step"] - 1, record["train/loss"], record["train/spike_over"], _worst_source(record))
        for record in records
        if record.get("train/spike_over") and record["train/loss"]
    )


def _worst_source(record: Record) -> str | None:
    keys = [key for key in record if key.startswith("train/") and key.endswith("/loss") and key != "train/loss"]
    worst = max(keys, key=lambda key: record[key] or 0, default=None)
    return worst and worst.removeprefix("train/").removesuffix("/loss")
