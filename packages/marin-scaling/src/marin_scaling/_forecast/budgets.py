"""How to spend a budget: the best size for a corpus that may run out, and the price of a smaller model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from marin_scaling._arrays import Floats
from marin_scaling._errors import ScalingError
from marin_scaling._forecast.any_model import ModelForecaster, fit_model_forecaster
from marin_scaling._forecast.models import FRESH_TEXT, ChosenModel, predict_models, shows_repeats
from marin_scaling._forecast.optimal import Forecast, as_budgets, fit_forecaster
from marin_scaling._isoflop.laws import fit_sweep
from marin_scaling._labels import only_label
from marin_scaling._laws.points import LOG_6, Costs, Points
from marin_scaling._recipes.candidate import CandidateConfig
from marin_scaling._records import positive
from marin_scaling._table.reader import Runs

# In log tokens, about the optimum for fresh text.
_SHIFTS = np.linspace(-5.0, 5.0, 201)
_SHARES = (0.75, 0.5, 0.25, 0.1)
LARGEST_TRADE = 100.0


@dataclass(frozen=True)
class SmallerModel:
    """A model that reaches the optimal model's loss by training for longer, at `compute_multiple` times its cost.

    All but `params` are None if it would need over 100 times the compute.
    """

    params: float
    tokens: float | None
    flops: float | None
    compute_multiple: float | None


def forecast_loss(
    records: Runs, flops: float | Iterable[float], *, unique_tokens: float | None = None
) -> list[Forecast]:
    """The optimal run at each of `flops`, inside or beyond the runs, which must be of one label.

    With `unique_tokens`, it is the best run on a corpus of that size, repeats counted.
    """
    sweep = fit_sweep(only_label(records))
    forecasts = fit_forecaster(sweep).predict(as_budgets(flops))
    return forecasts if unique_tokens is None else within_corpus(fit_model_forecaster(sweep), forecasts, unique_tokens)


def best_candidate(
    records: Runs, candidates: Iterable[CandidateConfig], *, unique_tokens: float | None = None
) -> CandidateConfig:
    """Of candidates that spend one budget, the one with the best forecast. The runs must be of one label.

    The law says where the optimum is, and the loss surface what it costs to miss it on either side.
    """
    options = sorted(candidates, key=lambda candidate: candidate.tokens)
    if not options:
        raise ScalingError("There is no candidate to choose from. Widen the recipe's limits.")
    sweep = fit_sweep(only_label(records))
    forecaster = fit_forecaster(sweep)
    (optimal,) = forecaster.predict([median(candidate.flops for candidate in options)])
    if unique_tokens is not None and optimal.tokens > unique_tokens:
        (optimal,) = within_corpus(fit_model_forecaster(sweep), [optimal], unique_tokens)
    surface = forecaster.ensemble.best_surface

    def cost(candidate: CandidateConfig) -> float:
        ratio = candidate.tokens / optimal.tokens
        if surface is None:
            return abs(math.log(ratio))
        params, tokens = surface.optimal_split(optimal.flops)
        return surface.loss(params / ratio, tokens * ratio)

    return min(options, key=cost)


def within_corpus(
    model_forecaster: ModelForecaster, forecasts: Sequence[Forecast], unique_tokens: float | None
) -> list[Forecast]:
    limit = math.inf if unique_tokens is None else positive("unique_tokens", unique_tokens)
    return [
        _limited(model_forecaster, forecast, limit) if forecast.tokens > limit else forecast for forecast in forecasts
    ]


def _limited(model_forecaster: ModelForecaster, optimal: Forecast, unique_tokens: float) -> Forecast:
    optimal = replace(optimal, unique_tokens=unique_tokens)
    if not shows_repeats(model_forecaster.runs):
        return replace(optimal, assumes_fresh_text=True, warnings=(*optimal.warnings, FRESH_TEXT))

    # The law of optimal tokens says where the optimum is, and the surface only how far the smaller corpus moves it.
    flops, tokens = _place(model_forecaster, optimal)
    surface = model_forecaster.methods.posteriors["coupled"].law
    before, after = (
        _SHIFTS[surface.log_loss(Points.at(flops, tokens + _SHIFTS, math.log(corpus))).argmin()]
        for corpus in (model_forecaster.methods.corpus, unique_tokens)
    )
    growth = math.exp(after - before)
    params = math.exp(Costs.of(model_forecaster.runs).params_for(np.array([flops - tokens - math.log(growth)]))[0])
    (model,) = predict_models(
        model_forecaster, [ChosenModel(params, optimal.tokens * growth, unique_tokens, math.exp(flops))]
    )
    # The shift is taken to be uncertain by half of itself.
    reach = math.exp(math.hypot(math.log(optimal.tokens_high / optimal.tokens), after - before))
    return replace(
        optimal,
        params=params,
        tokens=model.tokens,
        tokens_low=model.tokens / reach,
        tokens_high=model.tokens * reach,
        loss=model.loss,
        low=model.low,
        high=model.high,
        warnings=tuple(dict.fromkeys([*optimal.warnings, *model.warnings])),
    )


def smaller_models(records: Runs, flops: float, *, unique_tokens: float | None = None) -> list[SmallerModel]:
    """What models of 3/4, 1/2, 1/4 and 1/10 of the optimal size at `flops` need, to reach the optimal one's loss."""
    sweep = fit_sweep(only_label(records))
    model_forecaster = fit_model_forecaster(sweep)
    (optimal,) = within_corpus(model_forecaster, fit_forecaster(sweep).predict([flops]), unique_tokens)
    return trade(model_forecaster, optimal, unique_tokens)


def trade(model_forecaster: ModelForecaster, optimal: Forecast, unique_tokens: float | None) -> list[SmallerModel]:
    corpus = math.log(unique_tokens) if unique_tokens and shows_repeats(model_forecaster.runs) else math.inf
    flops, _ = _place(model_forecaster, optimal)
    params = optimal.params * np.array([1, *_SHARES])
    sizes = Costs.of(model_forecaster.runs).per_token_for(np.log(params)) - LOG_6
    extra = np.linspace(0, math.log(LARGEST_TRADE), 24)

    def lowest_so_far(size: float) -> Floats:
        points = Points.at(flops + extra, flops + extra - size - LOG_6, corpus)
        return np.minimum.accumulate(model_forecaster.predict(points).mean)

    curves = [lowest_so_far(size) for size in sizes]
    wanted = min(curve[0] for curve in curves)
    models = []
    for own_params, size, curve in zip(params[1:].tolist(), sizes[1:], curves[1:], strict=True):
        if curve[-1] > wanted:
            models.append(SmallerModel(own_params, None, None, None))
            continue
        multiple = math.exp(np.interp(-wanted, -curve, extra))
        tokens = multiple * math.exp(flops - size - LOG_6)
        models.append(SmallerModel(own_params, tokens, multiple * optimal.flops, multiple))
    return models


def _place(model_forecaster: ModelForecaster, optimal: Forecast) -> tuple[float, float]:
    """An optimal run's log FLOPs, as the runs count them, and its log tokens."""
    tokens = math.log(optimal.tokens)
    return tokens + Costs.of(model_forecaster.runs).per_token_for(np.log([optimal.params]))[0], tokens
