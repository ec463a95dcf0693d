import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_scaling import CompletedAdamH, IsoFlopRecord, fit_scaling_laws, next_candidate
from sweeps import BUDGETS, LAW, laws, run, sweep


def budgets_of(runs):
    return fit_scaling_laws(runs).budgets["runs"]


def law_of(runs):
    return fit_scaling_laws(runs).scaling_fits["runs"]


def one_budget(losses):
    """From the smallest model to the largest."""
    return [replace(run(1e19, 2e7 * 2**index), metric=loss) for index, loss in enumerate(losses)]


@given(laws(), st.integers(0, 100))
def test_a_clean_table_gives_plain_least_squares(law, seed):
    runs = sweep(law=law, sizes=(0.25, 0.5, 0.9, 2, 4.5), noise=0.0005, seed=seed)
    optima = []
    for flops in BUDGETS:
        x, y = np.array([(math.log10(r.tokens), r.metric) for r in runs if r.flops == flops]).T
        a, b, _ = np.polyfit(x, y, 2)
        optima.append(-b / (2 * a))
    alpha, intercept = np.polyfit(np.log10(BUDGETS), optima, 1)
    assert law_of(runs) == pytest.approx((alpha, 10**intercept), rel=1e-6)


@given(laws())
def test_a_centred_sweep_gives_the_true_exponent(law):
    assert law_of(sweep(law=law)).alpha == pytest.approx(law.alpha / (law.alpha + law.beta), abs=1e-6)


@given(st.permutations(sweep(noise=0.002) + sweep(label="other")))
def test_neither_row_order_nor_other_labels_matter(runs):
    assert law_of(runs) == law_of(sweep(noise=0.002))


def test_minima_and_curves_describe_each_budget():
    result = fit_scaling_laws(sweep())
    assert [minimum.flops for minimum in result.minima_records] == list(BUDGETS)
    for minimum in result.minima_records:
        params, tokens = LAW.optimal_split(minimum.flops)
        assert (minimum.optimal_params, minimum.optimal_tokens) == pytest.approx((params, tokens), rel=0.03)
        a, b, c, token_min, token_max = result.fit_curves["runs", minimum.flops]
        assert np.polyval((a, b, c), math.log10(minimum.optimal_tokens)) == pytest.approx(minimum.loss_at_optimal)
        assert token_min < tokens < token_max


@pytest.mark.parametrize("count", [1, 2, 5, 7])
def test_too_few_runs_give_reasons_and_no_fit(count):
    result = fit_scaling_laws(sweep()[:count])
    assert result.scaling_fits == {}
    assert "needs 2 bracketed budgets" in result.warnings["runs"][-1]


def test_no_runs_give_no_fit():
    assert fit_scaling_laws([]).scaling_fits == {}


@given(st.lists(st.floats(0.99, 1.01), min_size=10, max_size=10), st.floats(0.01, 100))
def test_flops_within_a_per_cent_are_one_budget_and_those_of_1_5_and_2_4_are_two(jitter, scale):
    runs = sweep((1.5e19 * scale, 2.4e19 * scale))
    budgets = budgets_of([replace(r, flops=r.flops * factor) for r, factor in zip(runs, jitter, strict=True)])
    assert [len(budget.runs) for budget in budgets] == [5, 5]
    assert [budget.flops / scale for budget in budgets] == pytest.approx([1.5e19, 2.4e19], rel=0.025)


def test_a_declared_budget_wins():
    close = [replace(r, budget=r.flops) for r in sweep((1e19, 1.02e19))]
    assert [budget.flops for budget in budgets_of(close)] == [1e19, 1.02e19]
    apart = [replace(r, budget=1e19, flops=r.flops * 1.5**index) for index, r in enumerate(sweep((1e19,)))]
    assert [(budget.flops, len(budget.runs)) for budget in budgets_of(apart)] == [(1e19, 5)]
    assert any("The laws follow the budgets" in note for note in fit_scaling_laws(apart).warnings["runs"])


@pytest.mark.parametrize(
    ("losses", "reason", "extend"),
    [
        ([3.1, 3.0], "2 usable sizes", "larger"),
        ([3.0, 3.0, 3.0, 3.0], "flat", "larger"),
        ([3.0, 3.04, 3.05, 3.03], "concave", "smaller"),
        ([3.2, 3.1, 3.04, 3.01], "largest model is best", "larger"),
        ([3.01, 3.04, 3.1, 3.2], "smallest model is best", "smaller"),
    ],
)
def test_a_budget_without_a_minimum_is_left_out_with_advice(losses, reason, extend):
    bad, good = one_budget(losses), sweep((1e17, 1e21), law=replace(LAW, A=800))
    result = fit_scaling_laws(bad + good)
    budget = result.budgets["runs"][1]
    assert not budget.bracketed
    assert reason in budget.reason
    assert budget.extend == extend
    assert budget.next_params > bad[-1].params if extend == "larger" else budget.next_params < bad[0].params
    assert 6 * budget.next_params * budget.next_tokens == pytest.approx(1e19)
    assert result.scaling_fits["runs"] == law_of(good)
    assert any(reason in note and f"to {extend} models" in note for note in result.warnings["runs"])


def test_a_sweep_of_two_sizes_a_budget_gets_advice_on_each():
    assert [budget.extend for budget in budgets_of(sweep(sizes=(0.25, 0.5)))] == ["larger"] * 5


def test_a_few_lone_runs_do_not_unmake_a_sweep():
    assert law_of(sweep() + sweep((1e21, 1e22, 1e23), [1])) == law_of(sweep())


def test_seeds_of_one_size_are_not_three_sizes():
    runs = [replace(r, metric=r.metric + 0.001 * seed) for r in one_budget([3.1, 3.0]) for seed in range(3)]
    assert "2 usable sizes" in budgets_of(runs)[0].reason


@given(st.sampled_from([-4.0, -3.0, -2.0, 2.0, 3.0, 4.0]), laws())
def test_following_the_advice_brackets_the_budget(offset, law):
    runs = sweep((1e19,), [math.exp(offset + step) for step in (-0.5, 0, 0.5)], law)
    for _ in range(12):
        if (budget := budgets_of(runs)[0]).bracketed:
            break
        runs.append(run(1e19, budget.next_params, law))
    assert budget.optimal_params == pytest.approx(law.optimal_split(1e19)[0], rel=0.4)


def test_the_next_candidate_is_untried_and_on_the_side_that_is_lacking():
    candidates = CompletedAdamH().candidates(1e20, 4096)

    def budget(chosen, losses):
        pairs = zip(chosen, losses, strict=True)
        return budgets_of([IsoFlopRecord(c.tokens, loss, c.flops, c.params, "runs") for c, loss in pairs])[0]

    assert next_candidate(budget(candidates[:3], [3.2, 3.1, 3.05]), candidates) == candidates[3]
    assert next_candidate(budget(candidates[-3:], [3.2, 3.1, 3.05]), candidates) is None
    assert next_candidate(budget(candidates[:3], [3.2, 3.1, 3.2]), candidates) is None


@given(st.integers(0, 34), st.sampled_from([math.nan, math.inf, None, 0.0, -1.0, 5.5, 11.0, 1e30]))
def test_a_diverged_run_is_listed_and_the_law_barely_moves(index, loss):
    runs = sweep(sizes=np.geomspace(0.25, 4, 7))
    clean = law_of(runs)
    runs[index] = replace(runs[index], metric=loss, name="the-bad-one")
    result = fit_scaling_laws(runs)
    assert [left.record.name for left in result.left_out["runs"]] == ["the-bad-one"]
    assert "the-bad-one" in result.warnings["runs"][0]
    assert result.scaling_fits["runs"].alpha == pytest.approx(clean.alpha, abs=0.005)


@given(laws(), st.integers(0, 100))
def test_ordinary_noise_leaves_no_run_out(law, seed):
    assert fit_scaling_laws(sweep(law=law, noise=0.01, seed=seed)).left_out["runs"] == ()


def test_numpy_integers_become_floats():
    record = IsoFlopRecord(np.int64(10**12), 2, np.int64(10**18), np.int64(10**10), "runs")
    assert 6 * record.params * record.tokens == 6e22
