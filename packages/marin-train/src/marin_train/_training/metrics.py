"""The run's log: one JSON object a line, under the names that Levanter uses."""

import json
import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Self

from jax._src import distributed

from marin_train._storage import Location, filesystem, reaching
from marin_train._training.evaluation import Evaluation

Metrics = dict[str, Any]

logger = logging.getLogger(__name__)

_UPLOAD_SECONDS = 30
_OPENING = b'{"step": '


def is_first_host() -> bool:
    """By the rank that `initialize_distributed` was given. On a TPU, `jax.process_index()` may differ from that."""
    return distributed.global_state.process_id == 0


class MetricsLog:
    """Writes `metrics.jsonl` and calls the callback, on the first host only.

    A run that resumes at `step` takes the later steps again and repeats that step's evaluation, so their lines go.
    The earlier lines come from the run in `history`, which is this one or the one that it branches from.
    """

    def __init__(
        self,
        output_path: Location,
        step: int,
        log_every: int,
        history: Location | None,
        callback: Callable[[Metrics], object] | None,
    ) -> None:
        self._fs, folder = filesystem(output_path)
        self._path = f"{folder}/metrics.jsonl"
        self._callback = callback
        self._leads = is_first_host()
        self._appendable = "file" in self._fs.protocol
        self._text = bytearray()  # An object store cannot append, so there the whole log is kept and put again.
        self._uploaded = time.monotonic()
        if not self._leads:
            return
        with reaching(output_path):
            self._set_aside_if_foreign()
            if step and history is not None:
                self._text += _lines_before(history, step, log_every)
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

    def _set_aside_if_foreign(self) -> None:
        """The log is about to be replaced, and may hold what a user or another program put there."""
        text = self._fs.cat_file(self._path) if self._fs.exists(self._path) else b""
        *lines, torn = text.split(b"\n")
        records = [_record(line) for line in lines]
        is_ours = all(records) and any("run/platform" in record for record in records)
        if text and not (is_ours and _OPENING.startswith(torn[: len(_OPENING)])):
            copy = f"{self._path.removesuffix('.jsonl')}.{zlib.crc32(text):08x}.jsonl"
            self._fs.pipe_file(copy, text)
            logger.warning("%s holds lines that train() did not write. It is kept as %s.", self._path, copy)


def read_log(run: Location) -> list[Metrics]:
    """The records of a run's log, if it has one. A damaged line gives an empty record."""
    return [_record(line) for line in _whole_lines(run)]


def _whole_lines(run: Location) -> list[bytes]:
    fs, folder = filesystem(run)
    try:
        *lines, _torn = fs.cat_file(f"{folder}/metrics.jsonl").split(b"\n")
    except FileNotFoundError:
        return []
    return list(lines)


def evaluation_metrics(evaluation: Evaluation) -> Metrics:
    metrics = {"eval/macro_loss": evaluation.loss, "eval/macro_bpb": evaluation.bits_per_byte}
    for name, score in evaluation.sources.items():
        metrics |= {f"eval/{name}/loss": score.loss, f"eval/{name}/bpb": score.bits_per_byte}
    return metrics


def _as_json(record: Metrics) -> Metrics:
    """JSON has no NaN."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}


def _record(line: bytes) -> Metrics:
    """Empty for a line that is not one of the log's."""
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int) and "parameter_count" in record else {}
    except (ValueError, KeyError, TypeError):
        return {}


def _lines_before(run: Location, step: int, log_every: int) -> bytes:
    """Damage to the log must not stop a run from resuming. It is named, and costs only the lines that it hit."""
    name = f"{os.fspath(run).rstrip('/')}/metrics.jsonl"
    if not (lines := _whole_lines(run)):
        logger.warning("%s is missing or empty. Training goes on, with no log of the first %d steps.", name, step)
        return b""
    kept, broken, reached = [], [], 0
    for number, line in enumerate(lines, start=1):
        if not (record := _record(line)):
            broken.append(number)
            continue
        if record["step"] < step or (record["step"] == step and "train/loss" in record):
            kept.append(line + b"\n")
        reached = max(reached, record["step"])
    if broken:
        logger.warning("%s is damaged: %d lines are left out, the first being line %d.", name, len(broken), broken[0])
    elif reached + log_every <= step:
        logger.warning("%s is cut short: it ends at step %d, and the checkpoint is at step %d.", name, reached, step)
    return b"".join(kept)
