"""Which rows a run reads. One that starts from another run goes on in that run's order, where it stopped."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from marin_data import LmDataConfig
from marin_steps import StepContext

from experiments.runs.mixture import Mixture
from experiments.runs.run import Run
from experiments.runs.saved_model import SavedModel


@dataclass(frozen=True)
class Onward:
    """A mixture from `first_row` on. It is in stored fingerprints."""

    whole: LmDataConfig
    first_row: int

    @property
    def tokenizer(self) -> str:
        return self.whole.tokenizer

    def open(self, seq_len: int, *, total_rows: int) -> "LaterRows":
        return LaterRows(self.whole.open(seq_len, total_rows=self.first_row + total_rows), self.first_row)


class LaterRows:
    """marin-data's rows, numbered from `first`."""

    def __init__(self, data: Any, first: int) -> None:
        self._data, self._first = data, first
        self.seq_len, self.vocab_size, self.validation = data.seq_len, data.vocab_size, data.validation

    def rows(self, start: int, stop: int) -> Any:
        return self._data.rows(self._first + start, self._first + stop)

    def row_sources(self, start: int, stop: int) -> Any:
        return self._data.row_sources(self._first + start, self._first + stop)

    def trace(self, row: int) -> Any:
        return self._data.trace(self._first + row)

    def identity(self, rows: int) -> str:
        return f"{self._data.identity(self._first + rows)} from row {self._first}"

    def usage(self, rows: int) -> list[Any]:
        pairs = zip(self._data.usage(self._first), self._data.usage(self._first + rows), strict=True)
        return [
            replace(end, tokens=tokens, share=tokens / (rows * self.seq_len), epochs=end.epochs - start.epochs)
            for start, end in pairs
            if (tokens := end.tokens - start.tokens)
        ]


@dataclass(frozen=True)
class _Place:
    """Where a run lies in the order of rows that `origin` began."""

    origin: Run
    first_row: int
    stages: dict[int, Mapping[str, float]]
    """By their first row. Those of the earlier runs are among them."""


def run_data(run: Run, ctx: StepContext, until: int | None = None) -> LmDataConfig | Onward:
    """The rows of the run's steps, or of those before `until`."""
    place, data = _place(run), run.data
    end = place.first_row + (until or run.steps) * run.batch_size
    if (origin := place.origin) is not run:
        data = replace(data, weights=_above_zero(origin.data.weights), seed=origin.data.seed)
    config = data.config(ctx, {row: weights for row, weights in place.stages.items() if row < end}, origin.seed)
    return Onward(config, place.first_row) if place.first_row else config


def _place(run: Run) -> _Place:
    place = _after_the_base(run) or _Place(run, 0, {})
    own = {place.first_row + step * run.batch_size: each for step, each in run.data.stage_steps(run.steps).items()}
    return replace(place, stages=place.stages | own)


def _after_the_base(run: Run) -> _Place | None:
    if not isinstance(run.data, Mixture) or run.data.seed is not None:
        return None
    base = run.init
    if isinstance(base, SavedModel) and base.run is None:
        # A folder does not say what its run read. If that was this mixture with this seed, these rows are new.
        return _Place(run, base.info.rows, {}) if base.info.context_length == run.seq_len else None
    base = base.run if isinstance(base, SavedModel) else base
    if base is None or not isinstance(base.data, Mixture) or base.seq_len != run.seq_len:
        return None
    earlier = _place(base)
    mixed = earlier.origin.data.weights, *earlier.stages.values()
    if any(_above_zero(weights).keys() - run.data.corpus.sources.keys() for weights in mixed):
        return None
    # Seeds share their first weights, so only their rows can set them apart.
    first_row = earlier.first_row + base.rows + run.seed * run.rows
    return _Place(earlier.origin, first_row, earlier.stages | {first_row: run.data.weights})


def _above_zero(weights: Mapping[str, float]) -> dict[str, float]:
    return {name: weight for name, weight in weights.items() if weight}
