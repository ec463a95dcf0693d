"""The loss by source, and spikes."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from marin_train import MeshConfig, init_model, train
from marin_train._training.diagnosis import SpikeWatch
from plain_decoder import plain_sums, quick_jit
from toy_data import CONFIG, MODEL, CountingRows, Rows, logged


@dataclass(frozen=True)
class TwoSources(CountingRows):
    noisy_step: int | None = None

    def row_sources(self, start, stop):
        return ["a" if row % 8 in (0, 1, 6) else "b" for row in range(start, stop)]

    def _row(self, index):
        tokens, weights, segments = super()._row(index)
        is_noise = index // 8 == self.noisy_step and self.row_sources(index, index + 1) == ["b"]
        return np.random.default_rng(index).permutation(tokens) if is_noise else tokens, weights, segments


@pytest.mark.parametrize(
    "execution", [{}, pytest.param({"mesh": MeshConfig(2, 2, 2), "microbatch_size": 1}, marks=pytest.mark.full)]
)
def test_a_sources_loss_is_that_of_its_rows(tmp_path, execution):
    train(replace(CONFIG, **execution), TwoSources(), tmp_path, progress=False, until=1)
    rows = TwoSources().rows(0, 8)
    for name, own in ("a", [0, 1, 6]), ("b", [2, 3, 4, 5, 7]):
        _, nats, weight = quick_jit(plain_sums)(init_model(MODEL), Rows(*(array[own] for array in rows)))
        assert logged(tmp_path, f"train/{name}/loss") == pytest.approx([float(nats / weight)], rel=1e-5)


def test_a_spike_between_the_logged_steps_is_logged_with_its_source(tmp_path):
    records, config = [], replace(CONFIG, steps=120, log_every=50)
    train(config, TwoSources(noisy_step=90), tmp_path, callback=records.append, progress=False)
    (spike,) = [record for record in records if "train/spike_over" in record]
    assert spike["step"] == 91
    assert spike["train/b/loss"] > 10 * max(spike["train/a/loss"], spike["train/spike_over"])


def test_noise_is_no_spike_and_one_spike_hides_no_other():
    losses = 3 + 5 / np.arange(1, 5001) ** 0.5 + np.random.default_rng(0).normal(0, 0.05, 5000)
    losses[[2000, 2003]] += 50, 1
    watch = SpikeWatch()
    assert [step for step, loss in enumerate(losses) if watch.observe(loss)] == [2000, 2003]
