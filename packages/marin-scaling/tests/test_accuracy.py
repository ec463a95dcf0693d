import math
from dataclasses import replace

import numpy as np
import pytest
from marin_scaling import ScalingError, TaskScore, forecast_accuracy
from sweeps import LAW, grid

MODEL = (2e9, 2e11)
RUNS = grid(noise=0.001)


def sigmoid(loss, centre, chance=0.25):
    return chance + (1 - chance) / (1 + math.exp(3 * (loss - centre)))


def scored(**tasks):
    """Each task maps a run to its accuracy, or to that and its bits per byte."""
    rng = np.random.default_rng(0)

    def score(name, accuracy, bits=None):
        return TaskScore(name, accuracy + rng.normal(0, 0.004), bits)

    return [replace(run, tasks=[score(name, *np.atleast_1d(of(run))) for name, of in tasks.items()]) for run in RUNS]


@pytest.mark.parametrize("chance", [None, {"easy": 0.25, "guess": 0.25}])
def test_a_task_is_forecast_unless_the_runs_answer_it_by_chance(chance):
    runs = scored(easy=lambda run: sigmoid(run.metric, 2.7), guess=lambda run: 0.25)
    (forecast,) = forecast_accuracy(runs, [MODEL], chance=chance)
    easy, guess, truth = *forecast.tasks.values(), sigmoid(LAW.loss(*MODEL), 2.7)
    assert easy.low < truth < easy.high < easy.low + 0.3
    assert easy.value == pytest.approx(truth, abs=0.04)
    assert (guess.value, guess.low, guess.high) == (None, None, None)
    assert "by chance" in guess.reason
    assert forecast.mean.low < (truth + 0.25) / 2 < forecast.mean.high


@pytest.mark.full
def test_bits_per_byte_help_where_the_loss_misleads():
    def by_size(params, tokens):
        bits = replace(LAW, B=20).loss(params, tokens)
        return sigmoid(bits, 2.2), bits

    truth, _ = by_size(5e8, 5e11)
    with_bits, without = (
        forecast_accuracy(scored(task=lambda run, n=n: by_size(run.params, run.tokens)[:n]), [(5e8, 5e11)])[0].mean
        for n in (2, 1)
    )
    assert abs(with_bits.value - truth) < 0.7 * abs(without.value - truth)


@pytest.mark.full
def test_the_mean_is_near_the_tasks_mean_and_missing_scores_are_passed_over():
    runs = scored(a=lambda run: sigmoid(run.metric, 2.7), b=lambda run: sigmoid(run.metric, 3.1, 0.5))
    runs[3], runs[7] = replace(runs[3], tasks=()), replace(runs[7], tasks=[TaskScore("a", math.nan)])
    (forecast,) = forecast_accuracy(runs, [MODEL])
    assert forecast.mean.value == pytest.approx(np.mean([task.value for task in forecast.tasks.values()]), abs=0.03)
    assert all(0 <= each.low < each.value < each.high <= 1 for each in (forecast.mean, *forecast.tasks.values()))


@pytest.mark.parametrize(
    ("runs", "chance", "message"),
    [
        (RUNS, None, "No usable run has a task"),
        (scored(task=lambda run: 40), None, "shares from 0 to 1"),
        (scored(task=lambda run: 0.4), {"task": 25}, "shares from 0 to 1"),
        (scored(task=lambda run: 0.4), {"tusk": 0.25}, "none of the tasks"),
    ],
)
def test_what_is_no_accuracy_is_refused(runs, chance, message):
    with pytest.raises(ScalingError, match=message):
        forecast_accuracy(runs, [MODEL], chance=chance)
