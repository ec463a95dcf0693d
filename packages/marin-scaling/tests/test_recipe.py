import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_scaling import (
    CompletedAdamH,
    ScalingError,
    ScalingFit,
    ScalingWarning,
    choose_tpu_slice,
    predict_optimal_config,
)

RECIPE = CompletedAdamH()
DELPHI = {"delphi": ScalingFit(0.5684, 0.04758)}
budgets = st.floats(18.5, 24).map(lambda exponent: 10**exponent)


def test_delphis_budgets_give_its_78_runs():
    counts = [len(RECIPE.candidates(budget, 4096)) for budget in (3e18, 9e18, 1.8e19, 3e19, 9e19, 1.8e20, 3e20)]
    assert counts == [5, 10, 15, 9, 14, 13, 12]


@pytest.mark.parametrize(
    ("flops", "batch", "expected"),
    [
        (1e21, 512, (2560, 26, 3_383_110_656, 46_256_881_664)),
        (1e22, 1024, (3840, 37, 9_714_698_752, 160_369_213_440)),
        (1e23, 2048, (5376, 51, 24_963_098_112, 628_172_521_472)),
    ],
)
def test_delphis_law_gives_its_three_models(flops, batch, expected):
    shape = predict_optimal_config(DELPHI, flops, "delphi", RECIPE, 4096).model_config
    trained = RECIPE.candidate(shape.hidden_dim, flops, 4096, batch)
    assert (shape.hidden_dim, shape.num_layers, trained.params, trained.tokens) == expected
    assert trained.optimizer_config == RECIPE.optimizer(batch, trained.tokens)


@given(st.integers(4, 200), st.sampled_from([1024, 4096]))
def test_counts_follow_the_published_formulas(heads, seq_len):
    d, vocab = 128 * heads, 128_256
    shape, layers = RECIPE.shape(d), round(d / (55 + 4 * math.log2(d)))
    assert shape.params == 2 * vocab * d + layers * (16 * d * d + 2 * d + 256) + d
    per_layer = 32 * d * d + 4 * seq_len * d + 3 * seq_len * heads
    assert shape.flops_per_token(seq_len) == 3 * (layers * per_layer + 2 * d * vocab)


@given(st.sampled_from([2**n for n in range(3, 18)]), st.floats(1e8, 1e13))
def test_the_optimizer_follows_the_published_formulas(batch, tokens):
    r = batch / 64 * 2.5e9 / tokens
    learning_rate = min(0.01, 0.0063 * math.sqrt(batch / 64) * (2.5e9 / tokens) ** 0.3)
    beta2 = min(max(0.9999 ** (batch / 64), 0.9), 0.9999)
    expected = (learning_rate, min(0.01, 0.000656 * r**0.5), 1.85e-8 / r**0.5, 0.9, beta2, 0.1, 1e-7, 0.1, 0.2)
    assert dataclasses.astuple(RECIPE.optimizer(batch, tokens)) == pytest.approx(expected, rel=1e-12, abs=0)


@given(budgets)
def test_every_candidate_spends_the_budget_to_half_a_step(budget):
    candidates = RECIPE.candidates(budget, 4096)
    assert candidates
    for candidate in candidates:
        assert abs(candidate.flops - budget) <= 0.5001 * candidate.flops / candidate.train_steps
        assert candidate.batch_size in {2**n for n in range(3, 14)}
        assert candidate.tokens <= 250.1 * candidate.params


@given(st.floats(19, 23))
def test_the_choice_has_the_fewest_tokens_not_below_the_optimum(exponent):
    flops = 10**exponent
    optimum = DELPHI["delphi"].optimal_tokens(flops)
    chosen = predict_optimal_config(DELPHI, flops, "delphi", RECIPE)
    assert chosen.tokens == min(c.tokens for c in RECIPE.candidates(flops, 4096) if c.tokens >= optimum)


@pytest.mark.parametrize(("scale", "index", "needs"), [(1e-3, -1, "larger"), (1e3, 0, "smaller")])
def test_an_optimum_outside_the_candidates_gives_the_nearest_and_a_warning(scale, index, needs):
    with pytest.warns(ScalingWarning, match=f"outside the recipe's candidates.*needs {needs} models"):
        chosen = predict_optimal_config({"x": ScalingFit(0.5, scale)}, 1e20, "x", RECIPE)
    assert chosen == RECIPE.candidates(1e20, 4096)[index]


def test_any_object_that_lists_candidates_is_a_heuristic():
    class TwoWidths:
        def candidates(self, budget, seq_len):
            return (RECIPE.candidate(width, budget, seq_len) for width in (1024, 4096))

    assert predict_optimal_config(DELPHI, 1e21, "delphi", TwoWidths()).model_config.hidden_dim == 1024


@pytest.mark.parametrize(
    ("flops", "label", "message"),
    [(1e21, "other", "labels with one: 'delphi'"), (1e6, "delphi", "no candidate"), (-1, "delphi", "above zero")],
)
def test_a_prediction_that_cannot_be_made_is_refused(flops, label, message):
    with pytest.raises(ScalingError, match=message):
        predict_optimal_config(DELPHI, flops, label, RECIPE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"min_batch": 1.5}, "whole number"),
        ({"vocab_size": "many"}, "whole number"),
        ({"min_batch": 64, "max_batch": 8}, "min_batch"),
        ({"widths": (100,)}, "multiple of head_dim"),
        ({"widths": ()}, "widths is empty"),
        ({"beta2": 1}, "below 1"),
        ({"warmup": 0.9}, "more than 1"),
    ],
)
def test_a_bad_recipe_is_refused(settings, message):
    with pytest.raises(ScalingError, match=message):
        CompletedAdamH(**settings)


def test_equal_recipes_are_written_alike():
    assert repr(CompletedAdamH(depth_base=55, widths=[256, 128.0])) == repr(CompletedAdamH(widths=(128, 256)))


@given(budgets.filter(lambda budget: budget < 1e23))
def test_the_slice_is_the_smallest_with_twice_the_memory(budget):
    candidate = RECIPE.candidates(budget, 4096)[-1]
    chips = int(choose_tpu_slice(candidate).removeprefix("v4-")) // 2
    assert chips * 32 * 2**30 >= 2 * candidate.memory_bytes > 32 * candidate.params
    assert chips == 4 or chips * 16 * 2**30 < 2 * candidate.memory_bytes


def test_a_slice_that_does_not_exist_is_refused():
    huge = RECIPE.candidate(32768, 1e25, 4096)
    with pytest.raises(ScalingError, match="more than v5e-256 has"):
        choose_tpu_slice(huge, "v5e")
    with pytest.raises(ScalingError, match="Choose from v4"):
        choose_tpu_slice(huge, "v9")
