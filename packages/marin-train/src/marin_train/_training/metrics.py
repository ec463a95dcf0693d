"""The run's log: one JSON object a line, under the names that Levanter uses."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax

from marin_train._storage import Location, filesystem
from marin_train._training.evaluation import Evaluation

Metrics = dict[str, Any]

_UPLOAD_SECONDS = 30


class MetricsLog:
    """Writes `metrics.jsonl` and calls the callback, on the first host only.

    A run that resumes at `step` takes the later steps again and repeats that step's evaluation, so their lines go.
    """

    def __init__(self, output_path: Location, step: int, callback: Callable[[Metrics], object] | None) -> None:
        self._fs, folder = filesystem(output_path)
        self._path = f"{folder}/metrics.jsonl"
        self._callback = callback
        self._leads = jax.process_index() == 0
        self._appendable = "file" in self._fs.protocol
        self._text = bytearray()  # An object store cannot append, so there the whole log is kept and put again.
        self._uploaded = time.monotonic()
        if not self._leads:
            return
        if step and self._fs.exists(self._path):
            *lines, _torn = self._fs.cat_file(self._path).split(b"\n")
            self._text += b"".join(line + b"\n" for line in lines if _precedes(line, step))
        if self._appendable:
            self._fs.pipe_file(f"{self._path}.new", bytes(self._text))
            os.replace(f"{self._path}.new", self._path)
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def write(self, records: Iterable[Metrics]) -> None:
        if not self._leads:
            return
        records = list(records)
        text = "".join(json.dumps(_as_json(record)) + "\n" for record in records).encode()
        if self._appendable:
            with self._fs.open(self._path, "ab") as file:
                file.write(text)
        else:
            self._text += text
            if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
                self.flush()
        if self._callback is not None:
            for record in records:
                self._callback(record)

    def flush(self) -> None:
        if self._leads and not self._appendable:
            self._fs.pipe_file(self._path, bytes(self._text))
            self._uploaded = time.monotonic()


def evaluation_metrics(evaluation: Evaluation) -> Metrics:
    metrics = {"eval/macro_loss": evaluation.loss, "eval/macro_bpb": evaluation.bits_per_byte}
    for name, score in evaluation.sources.items():
        metrics |= {f"eval/{name}/loss": score.loss, f"eval/{name}/bpb": score.bits_per_byte}
    return metrics


def _as_json(record: Metrics) -> Metrics:
    """JSON has no NaN."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}


def _precedes(line: bytes, step: int) -> bool:
    try:
        record = json.loads(line)
    except ValueError:  # A crash of the machine can leave zeros in a file. That must not stop the run from resuming.
        return False
    return bool(record["step"] < step or (record["step"] == step and "train/loss" in record))
