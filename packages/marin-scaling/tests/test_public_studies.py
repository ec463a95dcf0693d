"""Variants, tuning and mixtures on runs that others published, and that this repository may not hold."""

from pathlib import Path

import pytest
import studies
from marin_scaling import compare_variants, read_runs

TABLES = Path(__file__).parent / "../../../../shared/data/scaling"
pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason="needs the public run tables in ../shared/data/scaling")


def test_muonh_beats_adamh_by_less_as_compute_grows():
    (muonh,) = compare_variants(read_runs(TABLES / "marin_optimizers.csv"), "marin_moe_adamh").values()
    assert (muonh.verdict, muonh.trend) == ("better", "shrinks")
    assert (muonh.budgets[0].multiplier, muonh.budgets[-1].multiplier) == pytest.approx((1.32, 1.14), abs=0.01)


@pytest.mark.full
def test_tuning_small_models_gives_up_little_in_large_ones():
    full, *thin = (excess for excess, _ in studies.steplaw(TABLES / "steplaw.csv").values())
    assert full < 0.0015
    assert max(thin) < 0.0025


@pytest.mark.full
def test_32_small_runs_rank_the_mixtures_of_larger_ones():
    assert all(studies.regmix(TABLES / "regmix.csv", 32, draws=[0]) > [0.96, 0.955, 0.92])
