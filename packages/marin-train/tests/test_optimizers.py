from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_train import AdamH, AdamW, Cosine, TrainError, WarmupStableDecay
from marin_train._optim.optimizers import AdamState, adamh, adamw
from plain_decoder import assert_close, quick_jit, random_model
from toy_data import MODEL

# Stacked norm weights have a matrix's rank, and so has the embedding.
MATRICES = {"query", "key", "value", "output", "gate", "up", "down", "head"}
settings = st.fixed_dictionaries(
    {
        "learning_rate": st.floats(0.01, 0.5),
        "beta1": st.sampled_from([0.0, 0.9]),
        "beta2": st.sampled_from([0.9, 0.99]),
        "epsilon": st.sampled_from([1e-8, 1e-2]),
        "max_grad_norm": st.sampled_from([0.1, 30.0, np.inf]),
    }
)


def by_name(model):
    return {path[-1].name: np.asarray(leaf, np.float64) for path, leaf in jax.tree.leaves_with_path(model)}


def stepper(rule):
    @quick_jit
    def step(numbers, model, state, grads):
        updates, state = rule(**numbers).update(grads, state, model)
        return optax.apply_updates(model, updates), state

    def run(numbers, model, gradients):
        zeros = jax.tree.map(np.zeros_like, model)
        state = AdamState(np.int32(0), zeros, zeros)
        for grads in gradients:
            model, state = step(numbers, model, state, grads)
        return by_name(model)

    return run


run_adamh, run_adamw = stepper(adamh), stepper(adamw)


def gradients_from(seed):
    rng, model = np.random.default_rng(seed), random_model(MODEL)
    return [jax.tree.map(lambda x, s=s: s * rng.standard_normal(x.shape, np.float32), model) for s in (1, 0.1, 3)]


def directions(gradients, groups, beta1, beta2, epsilon, max_grad_norm, **_):
    """Adam's direction at each step, with each group of names clipped by its own norm."""
    mean, square = {}, {}
    for count, grads in enumerate(map(by_name, gradients), 1):
        for group in groups:
            clip = min(1, max_grad_norm / np.sqrt(sum((grads[name] ** 2).sum() for name in group)))
            for name in group:
                mean[name] = beta1 * mean.get(name, 0) + (1 - beta1) * clip * grads[name]
                square[name] = beta2 * square.get(name, 0) + (1 - beta2) * (clip * grads[name]) ** 2
        yield {n: mean[n] / (1 - beta1**count) / (np.sqrt(square[n] / (1 - beta2**count)) + epsilon) for n in grads}


def norms(x):
    return np.linalg.norm(x, axis=(-2, -1), keepdims=True)


@given(settings, st.integers(0, 2**32))
def test_adamh_follows_its_definition_and_keeps_each_layers_norm(numbers, seed):
    model, gradients = random_model(MODEL), gradients_from(seed)
    model.layers.gate[0] *= 5
    start, expected = by_name(model), by_name(model)
    for step in directions(gradients, [MATRICES, start.keys() - MATRICES], **numbers):
        for name, u in step.items():
            if name in MATRICES:
                moved = expected[name] - numbers["learning_rate"] * u * norms(start[name]) / norms(u)
                expected[name] = moved * norms(start[name]) / norms(moved)
            else:
                expected[name] -= 0.02 * u
    result = run_adamh(numbers | {"adam_lr": 0.02}, model, gradients)
    assert_close(result, expected, 1e-5)
    assert_close([norms(result[name]) for name in MATRICES], [norms(start[name]) for name in MATRICES], 1e-6)


@given(settings, st.integers(0, 2**32))
def test_adamw_follows_its_definition_and_decays_only_matrices(numbers, seed):
    model, gradients = random_model(MODEL), gradients_from(seed)
    expected = by_name(model)
    for step in directions(gradients, [expected.keys()], **numbers):
        for name, u in step.items():
            expected[name] -= numbers["learning_rate"] * (u + 0.3 * expected[name] * (name in MATRICES))
    assert_close(run_adamw(numbers | {"weight_decay": 0.3}, model, gradients), expected, 1e-5)


@given(settings)
def test_adamh_leaves_the_weights_alone_when_there_is_no_gradient(numbers):
    model = random_model(MODEL)
    model.layers.down[1] = 0
    result = run_adamh(numbers | {"adam_lr": 0.02}, model, [jax.tree.map(np.zeros_like, model)])
    assert_close(result, by_name(model), 1e-6)


def test_delphis_schedule():
    expected = [0.5] + [1] * 16 + [0.75, 0.5, 0.25]
    np.testing.assert_allclose(WarmupStableDecay()(np.arange(20), 20), expected)


def test_the_cosine_schedule():
    expected = [0.5, 1, 1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5]
    np.testing.assert_allclose(Cosine(warmup=1 / 3, floor=0.2)(np.arange(6), 6), expected)


@given(st.integers(1, 500), st.floats(0, 0.5), st.floats(0, 0.5), st.floats(0, 1))
def test_a_schedule_rises_then_falls_and_wastes_no_step(steps, warmup, decay, floor):
    for schedule in (WarmupStableDecay(warmup, decay, floor), Cosine(warmup, floor)):
        shares = schedule(np.arange(steps), steps)
        assert 0 < shares.min() <= shares.max() <= 1 + 1e-12
        assert (np.diff(shares[: shares.argmax() + 1]) >= -1e-12).all()
        assert (np.diff(shares[shares.argmax() :]) <= 1e-12).all()


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        (AdamH(0.1, 0.1), "adam_lr", -1),
        (AdamH(0.1, 0.1), "beta2", 1),
        (AdamH(0.1, 0.1), "schedule", "cosine"),
        (AdamW(0.1), "learning_rate", "1e-3"),
        (AdamW(0.1), "max_grad_norm", 0),
        (WarmupStableDecay(), "warmup", 0.9),
        (Cosine(), "warmup", 100),
    ],
)
def test_a_bad_setting_is_refused_by_name(config, name, value):
    with pytest.raises(TrainError, match=name):
        replace(config, **{name: value})
