"""The few held-out rows on which every run is scored along its way."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from marin_data import Batch, validation_set
from marin_steps import StepContext

from experiments.runs.results import source_name
from experiments.runs.run import Run
from experiments.runs.scoring import Scoring

_ROWS = 16
# A run takes the first count of evaluations that stays within this share of its FLOPs. Even the smallest run compiles.
_EVALUATIONS, _COST, _COMPILING_FLOPS = (20, 10, 5, 2), 0.02, 5e10


@dataclass(frozen=True)
class Sample:
    """`sources` has each one's cache, whether only its held-out split counts, and the documents that are left out."""

    name: str
    """Equal for runs that are scored on the same rows."""
    sources: tuple[tuple[str, bool, tuple[int, ...]], ...]
    seq_len: int
    every: int

    @classmethod
    def of(cls, run: Run, scoring: Scoring, store: StepContext) -> Self:
        names, left_out = scoring.sources[:: math.ceil(len(scoring.sources) / _ROWS)], scoring.left_out or {}
        sources = tuple(
            (run.data.cache_path(store, name), name in scoring.held_out, tuple(left_out.get(name, ())))
            for name in names
        )
        # A cache's folder ends in its fingerprint, wherever the store lies.
        facts = run.seq_len, [(cache.rpartition("/")[2], *rest) for cache, *rest in sources]
        forward_pass = _ROWS * run.seq_len * run.flops / run.tokens / 3
        affordable = min(run.steps / 2, _COST * (run.flops + _COMPILING_FLOPS) / forward_pass)
        every = run.steps // next((count for count in _EVALUATIONS if count <= affordable), 1)
        return cls(f"sample-{hashlib.sha256(repr(facts).encode()).hexdigest()[:8]}", sources, run.seq_len, every)

    def key(self, metric: str) -> str:
        """In a run's log."""
        return f"eval/{self.name}/{'loss' if metric == 'loss' else 'bpb'}"


class SampleRows:
    """One validation source, so one call to the devices scores it. Its weights make each source count the same."""

    def __init__(self, sample: Sample) -> None:
        parts, rows = [], _ROWS // len(sample.sources)
        for cache, held_out, left_out in sample.sources:
            source = validation_set(cache, sample.seq_len, held_out=held_out, max_rows=rows, leave_out=left_out)
            batch = source.rows(0, source.num_rows)
            parts.append(batch._replace(loss_weight=batch.loss_weight / max(1, source.num_bytes)))
        self._batch = Batch(*map(np.concatenate, zip(*parts, strict=True)))
        self.num_rows, self.num_bytes = len(self._batch.tokens), len(parts)

    def rows(self, start: int, stop: int) -> Batch:
        return Batch._make(array[start:stop] for array in self._batch)


@dataclass(frozen=True)
class WatchedData:
    """A run's data, with the sample to evaluate on, and its sources under the names that the ladder gave them."""

    data: Any
    validation: Mapping[str, SampleRows]

    def row_sources(self, start: int, stop: int) -> list[str]:
        return list(map(source_name, self.data.row_sources(start, stop)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.data, name)
