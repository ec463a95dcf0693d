import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marin_scaling import IsoFlopRecord, ScalingError, VariantComparison, compare_seeds, compare_variants
from scipy import stats
from variant_trials import STRUCTURES, add_seeds, comparisons, has_verdict, trial


def runs_of(seed=0, **settings):
    return trial(np.random.default_rng(seed), **settings)


def compared(runs, flops=()):
    return compare_variants(runs, "baseline", flops)["variant"]


@pytest.mark.parametrize(("truth", "verdict"), [(0.6, "worse"), (1.1, "better"), (2, "better")])
@pytest.mark.parametrize("settings", [{}, {"shift": 1.3}, {"grid": 1.25}])
def test_without_noise_the_multiplier_comes_back(truth, verdict, settings):
    found = compared(runs_of(multiplier=truth, noise=0, seeds=2, **settings))
    assert (found.multiplier, found.verdict) == (pytest.approx(truth, rel=0.03), verdict)


@pytest.mark.parametrize(("growth", "trend"), [(1.2, "grows"), (1, "undecided"), (0.85, "shrinks")])
def test_a_gain_that_changes_with_scale(growth, trend):
    found = compared(runs_of(multiplier=1.4, growth=growth, noise=0.001, seeds=2), [1e21, 1e23])
    assert (found.trend, found.growth) == (trend, pytest.approx(growth, rel=0.04))
    widths = [point.high / point.low for point in (found.budgets[-1], *found.targets)]
    assert widths == sorted(widths)


def test_a_shrinking_gain_fades_and_never_turns_into_a_loss():
    found = compared(runs_of(multiplier=1.3, growth=0.85, noise=0.001, seeds=2), [1e21, 1e25])
    assert found.budgets[-1].multiplier > found.targets[0].multiplier > found.targets[1].multiplier > 1


def test_pairing_cancels_the_noise_that_both_share():
    runs = runs_of(multiplier=1.2, seeds=3, structure={"run": 0.3, "start": 3})
    unpaired = [replace(run, seed=(run.seed + 1) % 3) if run.label == "variant" else run for run in runs]
    assert compared(runs).noise == pytest.approx(0.3 * 0.005 * math.sqrt(2), rel=0.5)
    assert compared(unpaired).noise > 5 * compared(runs).noise
    assert compared(runs).verdict == "better"


def test_an_open_question_says_how_many_seeds_would_decide_it():
    verdicts = []
    for seed in range(6):
        found = compared(runs_of(seed, multiplier=1.1))
        assert found.verdict == "undecided"
        assert f"About {found.more_seeds} more seed" in found.summary
        verdicts.append(compared(runs_of(seed + 6, multiplier=1.1, seeds=1 + found.more_seeds)).verdict)
    assert verdicts.count("better") >= 4


@settings(max_examples=5)
@given(st.permutations(runs_of(multiplier=1.3, budgets=3)))
def test_the_order_of_runs_does_not_matter(runs):
    assert compared(runs) == compared(runs_of(multiplier=1.3, budgets=3))


def test_a_copy_of_the_baseline_is_no_variant():
    runs = [run for run in runs_of() if run.label == "baseline"]
    found = compared(runs + [replace(run, label="variant") for run in runs])
    assert (found.multiplier, found.verdict, found.more_seeds) == (pytest.approx(1), "undecided", None)
    assert "changes anything" in found.warnings[-1]


def test_a_diverged_run_is_named_and_changes_little():
    runs = runs_of(multiplier=1.5, noise=0.001)
    found = compared([*runs[:-1], replace(runs[-1], metric=math.nan, name="wide")])
    assert found.multiplier == pytest.approx(compared(runs).multiplier, rel=0.02)
    assert "such as wide" in found.warnings[0]


@pytest.mark.parametrize(
    ("numbers", "verdict", "headline"),
    [
        ((1.25, 1.04, 1.5), "better", "muon needs 20% less compute than adam (95% interval: 4% to 33%)."),
        ((0.8, 0.5, 0.9), "worse", "muon needs 25% more compute than adam (95% interval: 11% to 100%)."),
        (
            (1, 0.77, 1.14),
            "undecided",
            "The runs cannot tell muon from adam: it needs between 12% less and 30% more compute.",
        ),
    ],
)
def test_the_headline_is_one_sentence_that_starts_the_summary(numbers, verdict, headline):
    interval = dict(zip(("multiplier", "low", "high"), numbers, strict=True))
    found = VariantComparison(label="muon", baseline="adam", verdict=verdict, **interval)
    assert found.headline == headline
    assert found.summary.startswith(headline)


def test_seeds_are_compared_by_a_paired_t_test_that_counts_the_comparisons():
    baseline, variant = {0: 3.0, 1: 3.2, 2: 3.1, 3: 9.0}, {0: 2.97, 1: 3.16, 2: 3.08}
    found = compare_seeds(baseline, variant)
    expected = stats.ttest_rel(np.log([2.97, 3.16, 3.08]), np.log([3.0, 3.2, 3.1])).confidence_interval()
    assert (found.verdict, found.seeds, found.more_seeds) == ("better", 3, None)
    assert (found.low, found.high) == pytest.approx(np.expm1(expected))
    many = compare_seeds(baseline, variant, comparisons=8)
    assert (many.verdict, many.more_seeds) == ("undecided", 2)
    assert compare_seeds({0: 3.0}, {0: 2.0}).verdict == "undecided"


def test_a_diverged_seed_counts_against_its_side():
    sound, lower = dict.fromkeys(range(4), 3.0), {0: 2.9, 1: 2.91, 2: 2.9, 3: math.nan}
    assert compare_seeds(sound, lower).verdict == compare_seeds(lower, sound).verdict == "undecided"
    assert compare_seeds(sound, {0: math.nan, 1: math.nan}).verdict == "worse"
    assert compare_seeds({0: math.nan}, sound).verdict == "better"
    assert compare_seeds({0: math.nan}, {0: math.nan}).verdict == "undecided"


@pytest.mark.parametrize("failure", [math.nan, 10.8], ids=["no loss", "no learning"])
@pytest.mark.parametrize(
    ("fails", "verdict"),
    [
        (lambda run: run.flops > 1e19, "worse"),
        (lambda run: run.seed == 1 and run.flops < 1e19, "undecided"),
        (lambda run: run.flops == 9e18, "undecided"),
    ],
    ids=["at scale", "one seed", "one budget"],
)
def test_divergence_counts_against_its_side(failure, fails, verdict):
    runs = runs_of(multiplier=1.5, noise=0.001, seeds=2)
    runs = [replace(run, metric=failure) if run.label == "variant" and fails(run) else run for run in runs]
    found, mirrored = compared(runs, 1e21), compare_variants(runs, "variant")["baseline"]
    assert (found.verdict, found.diverged, found.multiplier, found.is_close) == (verdict, "variant", None, False)
    assert found.headline.startswith("variant diverged where baseline did not")
    assert mirrored.verdict == {"worse": "better"}.get(verdict, verdict)


def test_a_variant_that_always_diverged_is_worse():
    assert compared([replace(r, metric=math.nan) if r.label == "variant" else r for r in runs_of()]).verdict == "worse"


def test_variants_and_looks_widen_the_intervals_alike():
    runs = runs_of(multiplier=1.2, variants=3, seeds=2)
    alone = [run for run in runs if run.label in ("baseline", "variant")]
    assert compared(runs) == compare_variants(alone, "baseline", looks=3)["variant"]
    assert compared(runs).low < compared(alone).low
    with pytest.raises(ScalingError, match="1 or more"):
        compare_variants(runs, "baseline", looks=0)


def test_seeds_are_added_only_to_a_close_comparison():
    large, close, equal = (add_seeds(np.random.default_rng(0), multiplier=truth) for truth in (2, 1.25, 1))
    assert (len(large), len(close) > 1, len(equal)) == (1, True, 1)
    assert [looks[-1][0].verdict for looks in (large, close, equal)] == ["better", "better", "undecided"]


@pytest.mark.full
@pytest.mark.parametrize("settings", [{}, {"noise": 0.03}, {"variants": 8}])
def test_noise_that_a_label_shares_seldom_passes_for_a_gain(settings):
    rng, structure = np.random.default_rng(0), STRUCTURES["half shared by a label"]
    trials = 60 if "variants" in settings else 200
    assert sum(has_verdict(rng, structure=structure, **settings) for _ in range(trials)) <= 0.05 * trials


def test_what_cannot_be_compared_says_why():
    found = compared(runs_of(budgets=1))
    assert (found.multiplier, found.verdict) == (None, "undecided")
    assert "two budgets" in found.warnings[-1]
    with pytest.raises(ScalingError, match="baseline's label 'adam'"):
        compare_variants(runs_of(), "adam")


@pytest.mark.full
def test_equal_variants_seldom_get_a_verdict_and_unequal_ones_mostly_do():
    rng = np.random.default_rng(1)
    equal = [
        found.verdict
        for structure in STRUCTURES.values()
        for seeds in (1, 2)
        for found in comparisons(20, rng, seeds=seeds, structure=structure)
    ]
    assert equal.count("undecided") >= 0.95 * len(equal)
    assert [found.verdict for found in comparisons(30, rng, multiplier=1.3, seeds=3)].count("better") >= 27


def test_a_large_effect_is_not_hidden_by_differing_from_size_to_size():
    sizes = [
        (flops, params, per_token)
        for flops in (4e8, 1e9, 2.5e9)
        for params, per_token in ((1142, 4116), (5324, 21072), (62644, 310752))
    ]
    losses = {
        "noisy": [4.454, 4.283, 5.672, 4.257, 3.846, 4.883, 4.317, 3.682, 4.615],
        "clean": [4.256, 3.777, 4.868, 4.199, 3.628, 4.547, 4.057, 3.460, 4.046],
    }
    runs = [
        IsoFlopRecord(flops / per_token, loss, flops, params, label, flops)
        for label, column in losses.items()
        for (flops, params, per_token), loss in zip(sizes, column, strict=True)
    ]
    assert compare_variants(runs, "noisy")["clean"].verdict == "better"
