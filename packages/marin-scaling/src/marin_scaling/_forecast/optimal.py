"""The optimal run for a budget, its loss, and how far to trust both."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.ensemble import Ensemble, fit_ensemble
from marin_scaling._forecast.trend import Z_95
from marin_scaling._isoflop.grouping import group_by_budget
from marin_scaling._isoflop.laws import ScalingFit, Sweep, fit_sweep, line_through
from marin_scaling._labels import only_label
from marin_scaling._laws.points import Costs
from marin_scaling._laws.surface import LossSurface
from marin_scaling._records import IsoFlopRecord, positive
from marin_scaling._table.reader import Runs

_FARTHEST = 1e12
# In log tokens: the scatter of optima where few show it, and the drift of alpha over each e-fold beyond the runs.
_USUAL_SCATTER = 0.15
_ALPHA_DRIFT = 0.03
# Beyond this multiple of the largest run, no public table has checked a forecast.
_FARTHEST_CHECKED = 400
_NOTABLE_GAP = math.log(1.1)


@dataclass(frozen=True)
class Forecast:
    """`low` and `high` bound, at 95%, the loss of one optimal run; `tokens_low` and `tokens_high` the optimum.

    `unique_tokens` is the corpus's limit, where the run passes it. With no evidence on what repeats cost, the forecast
    `assumes_fresh_text`.
    """

    flops: float
    tokens: float
    params: float
    loss: float
    low: float
    high: float
    tokens_low: float
    tokens_high: float
    warnings: tuple[str, ...] = ()
    unique_tokens: float | None = field(default=None, metadata={"fingerprint": "unless_default"})
    assumes_fresh_text: bool = field(default=False, metadata={"fingerprint": "unless_default"})


@dataclass(frozen=True)
class Forecaster:
    """`law` is the IsoFLOP law, or else the best surface's, or else the line through the best runs.

    A climb with under three bracketed budgets takes its surface's, which all its runs inform.
    """

    sweep: Sweep
    ensemble: Ensemble
    law: ScalingFit
    surface_law: ScalingFit | None

    @property
    def flops_range(self) -> tuple[float, float]:
        flops = self.ensemble.methods.frontier.flops
        return math.exp(flops[0]), math.exp(flops[-1])

    def predict(self, flops: Iterable[float]) -> list[Forecast]:
        budgets = [positive("A budget to forecast", budget) for budget in flops]
        smallest, largest = self.flops_range
        for budget in budgets:
            if not smallest / 1e3 <= budget <= largest * _FARTHEST:
                raise ScalingError(
                    f"{budget:g} FLOPs is too far from the runs ({smallest:.3g} to {largest:.3g}) to forecast. "
                    "Check that both are in FLOPs."
                )
        x = np.log(budgets)
        loss, loss_std = self.ensemble.predict(x)
        tokens = _log_tokens(self.law, x)
        loss_reach, tokens_reach = Z_95 * loss_std, Z_95 * self._tokens_std(x)
        logs = [tokens, Costs.of(self.sweep.usable).params_for(x - tokens), loss, loss - loss_reach, loss + loss_reach]
        logs += [tokens - tokens_reach, tokens + tokens_reach]
        rows = np.exp(np.clip(logs, -700, 700)).T.tolist()
        warnings = self.warnings()
        return [
            replace(Forecast(budget, *row), warnings=(*warnings, *too_far_to_check(budget / largest)))
            for budget, row in zip(budgets, rows, strict=True)
        ]

    def warnings(self) -> tuple[str, ...]:
        notes = []
        if not self.surface_law and not self.sweep.law:
            notes.append("No run shows the best size for its compute, so the forecasts only continue the runs' trend.")
        elif self.law != self.sweep.law:
            notes.append("The law of optimal tokens comes from the loss surface, not from parabolas.")
        elif self.surface_law:
            ends = np.log(self.flops_range)
            gaps = _log_tokens(self.surface_law, ends) - _log_tokens(self.law, ends)
            if np.abs(gaps).max() > _NOTABLE_GAP:
                notes.append(
                    f"The loss surface disagrees with the parabolas: its alpha is {self.surface_law.alpha:.3f}, not "
                    f"{self.law.alpha:.3f}, and it wants {math.exp(gaps[0]):.2f} times the tokens at the smallest "
                    f"budget and {math.exp(gaps[1]):.2f} times at the largest. Parabolas are biased on wide or "
                    "off-centre grids, and a surface where its form does not fit."
                )
        if not self.ensemble.backtests:
            notes.append("There are too few budgets for a backtest, so the intervals rest on assumptions alone.")
        return tuple(notes)

    def _tokens_std(self, x: Floats) -> Floats:
        """The error of the fitted line, the drift of its slope, and its distance from the surfaces' optima."""
        optima = [(budget.flops, budget.optimal_tokens) for budget in self.sweep.budgets if budget.optimal_tokens]
        if self.law == self.sweep.law:
            seen, tokens = np.log(optima).T
            squares = np.sum((tokens - _log_tokens(self.law, seen)) ** 2)
            variance = (squares + _USUAL_SCATTER**2) / (len(seen) - 1)
        else:
            seen, variance = np.log(self.flops_range), (2 * _USUAL_SCATTER) ** 2
        variance *= 1 / len(seen) + (x - seen.mean()) ** 2 / np.sum((seen - seen.mean()) ** 2)
        variance += (_ALPHA_DRIFT * (x - np.clip(x, seen[0], seen[-1]))) ** 2
        for name, surface in self.ensemble.methods.surfaces.items():
            gap = _log_tokens(_law_of(surface), x) - _log_tokens(self.law, x)
            variance += self.ensemble.weights[name] * gap**2
        return np.asarray(np.sqrt(variance))


def forecast_law(records: Runs) -> ScalingFit:
    """The law of optimal tokens that forecasts follow. Unlike the IsoFLOP law, it needs no bracketed budget."""
    return fit_forecaster(fit_sweep(only_label(records))).law


def too_far_to_check(multiple: float) -> list[str]:
    """`multiple` is a forecast's compute over the largest run's."""
    note = f"Forecasts beyond {_FARTHEST_CHECKED} times the largest run have never been checked on real runs."
    return [note] if multiple > _FARTHEST_CHECKED else []


def as_budgets(flops: float | Iterable[float]) -> list[float]:
    return list(flops) if isinstance(flops, Iterable) else [flops]


def fit_forecaster(sweep: Sweep, backtest: bool = True) -> Forecaster:
    sweep = _in_budget_units(sweep)
    ensemble = fit_ensemble(sweep.usable, sweep.budgets, backtest)
    surface_law = _law_of(ensemble.best_surface) if ensemble.best_surface else None
    few_parabolas = sweep.is_climb and sum(budget.bracketed for budget in sweep.budgets) < 3
    law = (None if few_parabolas else sweep.law) or surface_law or _law_of_best_runs(sweep)
    return Forecaster(sweep, ensemble, law, surface_law)


def _in_budget_units(sweep: Sweep) -> Sweep:
    """Where the runs' FLOPs are counted otherwise than their declared budgets, the budgets win."""
    if sweep.flops_match_budgets:
        return sweep

    def converted(runs: Sequence[IsoFlopRecord]) -> tuple[IsoFlopRecord, ...]:
        return tuple(replace(run, flops=run.budget) for run in runs if run.budget is not None)

    budgets = tuple(replace(b, tried=converted(b.tried), runs=converted(b.runs)) for b in sweep.budgets)
    return replace(sweep, usable=list(converted(sweep.usable)), budgets=budgets)


def _log_tokens(law: ScalingFit, log_flops: Floats) -> Floats:
    return math.log(law.A) + law.alpha * log_flops


def _law_of(surface: LossSurface) -> ScalingFit:
    total = surface.alpha + surface.beta
    balance = math.log(surface.beta * surface.B) - math.log(surface.alpha * surface.A)
    log_a = (balance - surface.alpha * math.log(6)) / total
    return ScalingFit(surface.alpha / total, math.exp(min(max(log_a, -200.0), 200.0)))


def _law_of_best_runs(sweep: Sweep) -> ScalingFit:
    best = [min(group, key=lambda run: run.metric) for group in group_by_budget(sweep.usable).values()]
    for runs in (best, sweep.usable):
        if law := line_through([(run.flops, run.tokens) for run in runs]):
            return law
    raise ScalingError("The runs span too little compute to say how tokens grow with it. Add a budget.")
