import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from marin_scaling import MixtureLimits, MixtureRun, ScalingError, design_mixtures, fit_mixture_law, next_mixtures
from mixture_trials import SHAPES, Corpus, rank_scores, search


def corpus_of(shape="transfer", seed=0, **settings):
    return Corpus(np.random.default_rng(seed), shape=shape, **settings)


def runs_of(corpus, count, seed=0):
    return [corpus.run(weights) for weights in design_mixtures(corpus.limits, count, seed=seed)]


def only(name, runs):
    return [replace(run, losses={name: run.losses[name]}) for run in runs]


CORPUS = corpus_of()
RUNS = runs_of(CORPUS, 20)


@pytest.fixture(scope="module")
def law():
    return fit_mixture_law(RUNS)


def test_the_proposal_takes_nearly_all_the_gain_and_its_interval_holds_it(law):
    proposal = law.propose(CORPUS.limits)
    assert CORPUS.gain(proposal.weights) > 0.95 * CORPUS.best_gain()
    assert 0 < proposal.gain_low < CORPUS.gain(proposal.weights) < proposal.gain_high < 2 * proposal.gain
    assert proposal.weights["s3"] < 0.01
    assert proposal.gain == pytest.approx(1 - sum(proposal.losses.values()) / sum(proposal.given_losses.values()))


def test_each_source_helps_its_own_loss_most_and_junk_helps_none(law):
    effects = law.propose().effects
    assert [max(effects, key=lambda source: effects[source][loss]) for loss in law.methods] == ["s0", "s1", "s2"]
    assert max(effects["s3"].values()) < 0


def test_the_skill_is_that_on_new_runs(law):
    new = runs_of(CORPUS, 60, seed=1)
    errors = [abs(law.predict(run.weights)["s0"] / run.losses["s0"] - 1) for run in new]
    assert law.skill({"s0": 1}).error == pytest.approx(np.mean(errors), rel=0.7)
    assert rank_scores(law, new) > 0.97


@pytest.mark.parametrize(("shape", "method"), [("exponential", "linear"), ("repeats", "process")])
def test_cross_validation_finds_the_method_that_suits(shape, method):
    weights = fit_mixture_law(only("s0", runs_of(corpus_of(shape), 40))).methods["s0"]
    assert max(weights, key=weights.get) == method


def test_the_objective_and_the_pull_move_the_proposal(law):
    assert law.propose(CORPUS.limits, {"s1": 1}).weights["s1"] > 0.8
    free, pulled, held = (law.propose(CORPUS.limits, pull=pull) for pull in (0, 0.1, 1000))
    assert free.weights["s3"] < pulled.weights["s3"] < held.weights["s3"]
    assert held.weights == pytest.approx(held.given, abs=1e-3)


def test_floors_caps_and_epochs_hold(law):
    limits = replace(
        CORPUS.limits,
        floors={"s3": 0.1},
        caps={"s0": 0.05},
        source_tokens={"s1": 1e6},
        target_tokens=3e7,
        max_epochs={"s1": 4},
    )
    weights = law.propose(limits).weights
    assert weights == pytest.approx({"s0": 0.05, "s1": 4 / 30, "s2": 0.85 - 4 / 30, "s3": 0.1}, abs=2e-6)
    assert weights["s1"] <= 4e6 / 3e7


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"floors": {"a": 0.7, "b": 0.5}}, "floors, which add up to 120%: 'a' 70%, 'b' 50%"),
        ({"caps": {"a": 0.2, "b": 0.3}}, "caps, which add up to only 50%: 'a' 20%, 'b' 30%"),
        ({"floors": {"a": 0.5}, "caps": {"a": 0.4}}, "floor of 'a', 50%, is above its cap of 40%"),
        (
            {"caps": {"a": 0.5}, "source_tokens": {"b": 1e6}, "target_tokens": 1e8, "max_epochs": {"b": 4}},
            r"'b' 4% \(4 epochs of 1.00M tokens, in a run of 100M\)",
        ),
        ({"max_epochs": {"b": 4}}, "epochs of 'b' needs its tokens"),
        ({"caps": {"a": 40}}, "share from 0 to 1"),
        ({"caps": {"c": 0.4}}, "no source 'c'"),
    ],
)
def test_limits_that_no_mixture_meets_name_the_sources(limits, message):
    with pytest.raises(ScalingError, match=message):
        MixtureLimits({"a": 1, "b": 1}, **limits)


def test_neither_the_order_of_runs_nor_the_unit_of_weights_matters():
    runs = only("s0", RUNS)
    percent = [replace(run, weights={s: 100 * w for s, w in run.weights.items() if w}) for run in reversed(runs)]
    even = dict.fromkeys(CORPUS.names, 1)
    assert fit_mixture_law(percent).predict(even) == pytest.approx(fit_mixture_law(runs).predict(even), rel=1e-6)


def test_weights_in_whole_percent_with_zeros():
    exact = [dict(zip(CORPUS.names, row, strict=True)) for row in np.random.default_rng(0).dirichlet([0.4] * 4, 30)]
    runs = [replace(corpus_of().run(w), weights={s: round(100 * share) for s, share in w.items()}) for w in exact]
    assert sum(0 in run.weights.values() for run in runs) > 8
    assert rank_scores(fit_mixture_law(only("s1", runs)), runs_of(corpus_of(), 40)) > 0.97


@pytest.mark.parametrize("sizes", [(1e6, 1e6, 1e7, 1e8), np.geomspace(1e6, 1e8, 24)])
def test_runs_of_several_sizes_speak_of_the_largest(sizes):
    def factor(params):
        return 0.5 + (params / 1e6) ** -0.3

    runs = [
        MixtureRun(run.weights, {"s0": run.losses["s0"] * factor(params)}, params, 20 * params)
        for run, params in zip(runs_of(corpus_of(), 24), np.resize(sizes, 24), strict=True)
    ]
    law, even = fit_mixture_law(runs), dict.fromkeys(CORPUS.names, 1)
    assert law.predict(even)["s0"] == pytest.approx(CORPUS.losses(even)[0] * factor(1e8), rel=0.02)
    assert law.predict(even, params=1e6)["s0"] == pytest.approx(CORPUS.losses(even)[0] * factor(1e6), rel=0.02)
    assert law.skill().rank_correlation > 0.9


def test_diverged_runs_are_left_out_and_said():
    runs = only("s0", RUNS)
    spoilt = [*runs, MixtureRun({"s0": 1}, {"s0": math.nan}), MixtureRun({"s1": 1, "s0": 1}, {"s0": 11.0})]
    proposal = fit_mixture_law(spoilt).propose()
    assert proposal.weights == fit_mixture_law(runs).propose().weights
    assert "1 of the runs have no loss" in proposal.warnings[0]
    assert "up to 11" in proposal.warnings[1]


def test_few_runs_are_distrusted_and_fewer_refused():
    assert "5 mixtures are too few to trust" in fit_mixture_law(only("s0", RUNS[:5])).propose().warnings[0]
    with pytest.raises(ScalingError, match="too few: 's0' is known for 2 mixtures"):
        fit_mixture_law(RUNS[:2] * 4)


def test_noise_earns_no_trust_even_where_each_mixture_is_listed_twice():
    rng = np.random.default_rng(0)
    proposal = fit_mixture_law([replace(run, losses={"x": rng.normal(3, 0.03)}) for run in RUNS] * 2).propose()
    assert proposal.skill.rank_correlation < 0.5
    assert proposal.gain_low < 0
    assert any("too few or too noisy" in warning for warning in proposal.warnings)


def test_equal_losses_keep_the_given_mixture():
    proposal = fit_mixture_law([replace(run, losses={"x": 3.0}) for run in RUNS[:8]]).propose(CORPUS.limits)
    assert proposal.weights == pytest.approx(proposal.given, abs=2e-6)
    assert proposal.skill.rank_correlation is None


def test_a_proposal_stays_near_the_shares_that_were_run():
    narrow = replace(CORPUS.limits, caps={"s0": 0.03})
    runs = [corpus_of().run(weights) for weights in design_mixtures(narrow, 12)]
    proposal = fit_mixture_law([replace(r, weights=r.weights | {"unused": 0}) for r in only("s0", runs)]).propose()
    assert (proposal.weights["s0"], proposal.weights["unused"]) == (pytest.approx(0.11, abs=1e-3), 0)
    assert "No run varies the share of 'unused'" in " ".join(proposal.warnings)
    assert "share of 's0', 11.05%, lies outside" in " ".join(proposal.warnings)


@st.composite
def limits(draw):
    share = st.sampled_from([0, 0.001, 0.1, 0.25, 1 / 3, 0.5, 1])
    given = draw(st.dictionaries(st.sampled_from("abcdef"), share, min_size=1))
    floors, caps = (draw(st.dictionaries(st.sampled_from(sorted(given)), share, max_size=2)) for _ in range(2))
    try:
        return MixtureLimits(given, floors, caps)
    except ScalingError:
        assume(False)


@given(limits(), st.integers(0, 2**40))
def test_a_design_meets_the_limits_and_only_grows_with_its_count(limits, seed):
    design = design_mixtures(limits, 6, seed=seed)
    assert design[:3] == design_mixtures(replace(limits, given=dict(reversed(limits.given.items()))), 3, seed=seed)
    assert len({tuple(mixture.values()) for mixture in design}) == len(design) > 0
    for mixture in design:
        assert sum(mixture.values()) == pytest.approx(1, abs=1e-12)
        assert all(limits.floors.get(name, 0) <= share <= limits.caps.get(name, 1) for name, share in mixture.items())


def test_a_design_is_the_same_on_every_machine():
    assert design_mixtures(MixtureLimits({"a": 3, "b": 1}), 3) == [
        {"a": 0.75, "b": 0.25},
        {"a": 0.305968, "b": 0.694032},
        {"a": 0.944436, "b": 0.055564},
    ]


def test_limits_that_leave_one_mixture_leave_no_next():
    limits = MixtureLimits({"a": 1, "b": 1}, caps={"a": 0.3, "b": 0.7})
    (weights,) = design_mixtures(limits, 5)
    assert next_mixtures([MixtureRun(weights, {"loss": 3.0})], limits, 4) == []


def test_a_round_is_of_new_mixtures_better_than_the_designs():
    chosen = next_mixtures(RUNS[:10], CORPUS.limits, 4)
    assert len({tuple(weights.values()) for weights in [*chosen, *(run.weights for run in RUNS[:10])]}) == 14
    assert min(map(CORPUS.gain, chosen)) > np.median([CORPUS.gain(run.weights) for run in RUNS[:10]])


@pytest.mark.full
@pytest.mark.parametrize("shape", SHAPES)
def test_a_search_drops_the_junk_and_finds_most_of_the_gain(shape):
    corpus = corpus_of(shape, seed=5)
    proposal = search(corpus)
    assert proposal.weights["s3"] < 0.05
    assert corpus.gain(proposal.weights) > 0.85 * corpus.best_gain()
