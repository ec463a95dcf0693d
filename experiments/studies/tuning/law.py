"""The best multiples of a recipe's rates, as laws of size and tokens. These classes are stored as results."""

import math
from dataclasses import dataclass

from marin_scaling import CandidateConfig, TuningPrior, TuningRun, fit_tuning

from experiments.runs import Multiples

# The recipe already scales its rates, so without evidence the best multiple is the same at every size.
_NO_TREND = TuningPrior(0, 0, 0, 0, spread=0.1)


@dataclass(frozen=True)
class PowerLaw:
    """`value`, between `low` and `high` at 95%, holds at `params` and `tokens`."""

    value: float
    low: float
    high: float
    params: float
    tokens: float
    params_exponent: float = 0.0
    tokens_exponent: float = 0.0

    def at(self, run: CandidateConfig) -> float:
        size, length = run.params / self.params, run.tokens / self.tokens
        return float(f"{self.value * size**self.params_exponent * length**self.tokens_exponent:.2g}")


@dataclass(frozen=True)
class TunedRates:
    learning_rate: PowerLaw
    adam_lr: PowerLaw | None
    batch: float

    def __call__(self, run: CandidateConfig) -> Multiples:
        return Multiples(self.learning_rate.at(run), self.adam_lr.at(run) if self.adam_lr else 1.0, self.batch)


def fit_rates(learning_rate: tuple[TuningRun, ...], adam_lr: tuple[TuningRun, ...], batch: float) -> TunedRates:
    """From the runs that vary each rate, and the best multiple of the batch."""
    return TunedRates(_fit(learning_rate), _fit(adam_lr) if adam_lr else None, batch)


def _fit(runs: tuple[TuningRun, ...]) -> PowerLaw:
    best = min((run for run in runs if run.tokens == runs[-1].tokens and math.isfinite(run.loss)), key=lambda r: r.loss)
    params, tokens = best.params, best.tokens
    if len({run.learning_rate for run in runs if math.isfinite(run.loss)}) < 3:
        return PowerLaw(best.learning_rate, best.learning_rate / 2, best.learning_rate * 2, params, tokens)
    law = fit_tuning(runs, prior=_NO_TREND)
    here, larger, longer = law.predict(params, tokens), law.predict(2 * params, tokens), law.predict(params, 2 * tokens)
    exponents = (math.log2(there.learning_rate / here.learning_rate) for there in (larger, longer))
    assert here.learning_rate_low and here.learning_rate_high, "The rate was varied."
    return PowerLaw(here.learning_rate, here.learning_rate_low, here.learning_rate_high, params, tokens, *exponents)
