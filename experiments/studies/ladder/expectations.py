"""Forecasts beyond the law of optimal runs: a chosen size, repeated text, and tasks. They are a step's result."""

from dataclasses import dataclass

from marin_scaling import AccuracyForecast, ChosenModel, IsoFlopRecord, forecast_accuracy, forecast_models


@dataclass(frozen=True)
class Expectation:
    """A loss, between `low` and `high` at 95%."""

    loss: float
    low: float
    high: float
    assumes_fresh_text: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Question:
    records: tuple[IsoFlopRecord, ...]
    models: tuple[ChosenModel, ...]
    chance: dict[str, float]


def expect_losses(question: Question) -> list[Expectation]:
    return [
        Expectation(each.loss, each.low, each.high, each.assumes_fresh_text, tuple(each.warnings))
        for each in forecast_models(question.records, question.models)
    ]


def expect_accuracies(question: Question) -> list[AccuracyForecast]:
    return list(forecast_accuracy(question.records, question.models, chance=question.chance))
