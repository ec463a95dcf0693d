"""The loss of a model of a chosen size, length and corpus."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from marin_scaling._errors import ScalingError
from marin_scaling._forecast.anywhere import Blend, fit_blend
from marin_scaling._forecast.optimal import FARTHEST_CHECKED, TOO_FAR_TO_CHECK, Forecast
from marin_scaling._forecast.trend import Z_95
from marin_scaling._isoflop.laws import fit_sweep
from marin_scaling._laws.points import Costs, Points
from marin_scaling._records import IsoFlopRecord, epochs, only_label, positive
from marin_scaling._text import count

# Below two epochs a repeat costs less than runs differ by.
_TELLING_EPOCHS = 1.95
# The multiple of the runs' range, in length or in epochs, beyond which a forecast says so.
_NOTABLY_BEYOND = 2.0
# Beyond these multiples of the runs' sizes and tokens, a number was surely typed in other units.
_LEAST, _MOST = 1e-3, 1e8
FRESH_TEXT = (
    "The forecast assumes fresh text: the model would repeat its corpus, and no run shows what that costs. "
    "Add a few small runs of 4 or more epochs, with their unique_tokens."
)


class ChosenModel(NamedTuple):
    """Without `unique_tokens` its text is fresh. Without `flops` it costs what the table's runs of its size do."""

    params: float
    tokens: float
    unique_tokens: float | None = None
    flops: float | None = None


AnyModel = ChosenModel | Forecast | Sequence[float]


@dataclass(frozen=True)
class ModelForecast:
    """`low` and `high` bound one run's loss at 95%.

    It `assumes_fresh_text` where the model would repeat its corpus and no run shows what that costs.
    """

    params: float
    tokens: float
    unique_tokens: float | None
    flops: float
    loss: float
    low: float
    high: float
    assumes_fresh_text: bool = False
    warnings: tuple[str, ...] = ()


def forecast_models(records: Iterable[IsoFlopRecord], models: Iterable[AnyModel]) -> list[ModelForecast]:
    """One forecast for each (params, tokens) or (params, tokens, unique tokens), from the runs of one label.

    The runs may be an IsoFLOP sweep, a grid of sizes by tokens, or a sweep with further runs that have no budget.
    """
    return predict_models(fit_blend(fit_sweep(only_label(records))), models)


def predict_models(blend: Blend, models: Iterable[AnyModel]) -> list[ModelForecast]:
    forecasts = []
    for model in (priced(model, blend.runs) for model in models):
        point = as_point(model, blend.runs)
        assumes_fresh_text = bool(point.epochs[0] > 0) and not shows_repeats(blend.runs)
        point = point.fresh() if assumes_fresh_text else point
        mean, variance = (float(array[0]) for array in blend.predict(point))
        reach = Z_95 * math.sqrt(variance)
        loss, low, high = np.exp(np.clip([mean, mean - reach, mean + reach], -700, 700)).tolist()
        doubts = _doubts(blend, point) + (FRESH_TEXT,) * assumes_fresh_text
        flops = model.flops or math.nan
        forecasts.append(ModelForecast(*model[:3], flops, loss, low, high, assumes_fresh_text, doubts))
    return forecasts


def shows_repeats(runs: Sequence[IsoFlopRecord]) -> bool:
    return any(epochs(run) >= _TELLING_EPOCHS for run in runs)


def priced(model: AnyModel, runs: Sequence[IsoFlopRecord]) -> ChosenModel:
    """The model, checked against the runs, with its FLOPs filled in."""
    if isinstance(model, Forecast):
        model = ChosenModel(model.params, model.tokens, model.unique_tokens)
    if not isinstance(model, Sequence) or isinstance(model, str) or not 2 <= len(model) <= 4:
        raise ScalingError(f"A model is (params, tokens) or (params, tokens, unique_tokens), not {model!r}.")
    given = {
        name: positive(f"A model's {name}", value)
        for name, value in zip(ChosenModel._fields, model, strict=False)
        if value is not None
    }
    for name, kind in (("params", "params"), ("tokens", "tokens"), ("unique_tokens", "tokens"), ("flops", "flops")):
        least, most = (extreme(getattr(run, kind) for run in runs) for extreme in (min, max))
        allowed = (least * _LEAST**2, most * _MOST**2) if name == "flops" else (least * _LEAST, most * _MOST)
        if name in given and not allowed[0] <= given[name] <= allowed[1]:
            raise ScalingError(
                f"A model's {name} of {given[name]:g} is too far from the runs' {kind} ({count(least)} to "
                f"{count(most)}) to forecast. Write whole counts, such as 7e9."
            )
    per_token = math.exp(Costs.of(runs).per_token_for(np.log([given["params"]]))[0])
    return ChosenModel(**{"flops": per_token * given["tokens"], **given})


def as_point(model: AnyModel, runs: Sequence[IsoFlopRecord]) -> Points:
    _, tokens, unique_tokens, flops = priced(model, runs)
    return Points.at(math.log(flops or math.nan), np.log([tokens]), math.log(unique_tokens or math.inf))


def _doubts(blend: Blend, point: Points) -> tuple[str, ...]:
    seen, notes = Points.of(blend.runs), []
    if (longer := math.exp(point.length[0] - seen.length.max())) > _NOTABLY_BEYOND:
        notes.append(
            f"A model has {count(longer)} times the tokens for each parameter of the longest run. "
            "A few long runs of small models would narrow its interval."
        )
    if math.exp(point.epochs[0] - seen.epochs.max()) > _NOTABLY_BEYOND:
        epochs_wanted, epochs_seen = math.exp(point.epochs[0]), math.exp(seen.epochs.max())
        notes.append(f"A model has {count(epochs_wanted)} epochs, and no run has more than {count(epochs_seen)}.")
    if point.flops[0] - seen.flops.max() > math.log(FARTHEST_CHECKED):
        notes.append(TOO_FAR_TO_CHECK)
    if (leanings := blend.leanings(point)) and not any(map(blend.trials, leanings)):
        notes.append("There are too few runs for a backtest, so a model's interval rests on assumptions alone.")
    return tuple(notes)
