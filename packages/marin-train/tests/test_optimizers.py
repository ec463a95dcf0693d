import logging
from dataclasses import dataclass, field, make_dataclass, replace

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marin_train import (
    AdamH,
    AdamW,
    Cosine,
    MeshConfig,
    Muon,
    MuonH,
    TrainError,
    WarmupStableDecay,
    check_optimizer,
    check_schedule,
    load_model,
    train,
)
from marin_train._optim.protocol import rule_of, transformation
from marin_train._training.plan import make_plan
from marin_train._training.step import abstract_state
from own_optimizers import InverseSqrt, Lion, RowScaled
from plain_decoder import assert_close, quick_jit, random_model
from toy_data import CONFIG, MODEL, logged, toy_data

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


def stepper(optimizer):
    rule = rule_of(optimizer, MODEL)

    @quick_jit
    def step(numbers, model, state, grads):
        updates, state = transformation(rule, numbers, model).update(grads, state, model)
        return optax.apply_updates(model, updates), state

    def run(numbers, model, gradients):
        like = jax.eval_shape(transformation(rule, numbers, model).init, model)
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
        for grads in gradients:
            model, state = step(numbers, model, state, grads)
        return by_name(model)

    return run


run_adamh, run_adamw, run_muon, run_muonh = map(stepper, (AdamH(0, 0), AdamW(0), Muon(0, 0), MuonH(0, 0)))


def gradients_from(seed):
    rng, model = np.random.default_rng(seed), random_model(MODEL)
    return [jax.tree.map(lambda x, s=s: s * rng.standard_normal(x.shape, np.float32), model) for s in (1, 0.1, 3)]


def directions(gradients, groups, beta1, beta2, epsilon, max_grad_norm, momentum=None, **_):
    """Adam's direction at each step, or with `momentum` Muon's. Each group of names is clipped by its own norm."""
    mean, square, velocity = {}, {}, {}
    for count, grads in enumerate(map(by_name, gradients), 1):
        step = {}
        for group in groups:
            clip = min(1, max_grad_norm / np.sqrt(sum((grads[name] ** 2).sum() for name in group)))
            for name, g in ((name, clip * grads[name]) for name in group):
                mean[name] = beta1 * mean.get(name, 0) + (1 - beta1) * g
                square[name] = beta2 * square.get(name, 0) + (1 - beta2) * g**2
                step[name] = mean[name] / (1 - beta1**count) / (np.sqrt(square[name] / (1 - beta2**count)) + epsilon)
                if momentum is not None and name in MATRICES - {"head"}:
                    velocity[name] = momentum * velocity.get(name, 0) + g
                    step[name] = np.stack([muon_direction(layer) for layer in g + momentum * velocity[name]])
        yield step


def muon_direction(matrix):
    """Newton-Schulz keeps the singular vectors, and applies a polynomial to the singular values."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right * max(1, matrix.shape[1] / matrix.shape[0]) ** 0.5


def norms(x):
    return np.linalg.norm(x, axis=(-2, -1), keepdims=True)


@given(settings, st.integers(0, 2**32), st.sampled_from([None, 0.0, 0.95]))
def test_adamh_and_muonh_follow_their_definitions_and_keep_each_layers_norm(numbers, seed, momentum):
    run, numbers = (run_adamh, numbers) if momentum is None else (run_muonh, numbers | {"momentum": momentum})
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
    result = run(numbers | {"adam_lr": 0.02}, model, gradients)
    assert_close(result, expected, 1e-5 if momentum is None else 1e-4)
    assert_close([norms(result[name]) for name in MATRICES], [norms(start[name]) for name in MATRICES], 1e-6)


@given(settings, st.integers(0, 2**32))
def test_adamw_follows_its_definition_and_decays_only_matrices(numbers, seed):
    model, gradients = random_model(MODEL), gradients_from(seed)
    expected = by_name(model)
    for step in directions(gradients, [expected.keys()], **numbers):
        for name, u in step.items():
            expected[name] -= numbers["learning_rate"] * (u + 0.3 * expected[name] * (name in MATRICES))
    assert_close(run_adamw(numbers | {"weight_decay": 0.3}, model, gradients), expected, 1e-5)


@given(settings, st.integers(0, 2**32))
def test_muon_follows_its_definition_on_each_layers_own_matrix(numbers, seed):
    model, gradients, numbers = random_model(MODEL), gradients_from(seed), numbers | {"momentum": 0.9}
    expected = by_name(model)
    for step in directions(gradients, [expected.keys()], **numbers):
        for name, u in step.items():
            rate = numbers["learning_rate"] if name in MATRICES - {"head"} else 0.02
            expected[name] -= rate * (u + 0.3 * expected[name] * (name in MATRICES))
    assert_close(run_muon(numbers | {"weight_decay": 0.3, "adam_lr": 0.02}, model, gradients), expected, 1e-4)


@given(settings)
def test_adamh_leaves_the_weights_alone_when_there_is_no_gradient(numbers):
    model = random_model(MODEL)
    model.layers.down[1] = 0
    numbers, zeros = numbers | {"adam_lr": 0.02}, [jax.tree.map(np.zeros_like, model)]
    assert_close(run_adamh(numbers, model, zeros), by_name(model), 1e-6)
    assert_close(run_muonh(numbers | {"momentum": 0.9}, model, zeros), by_name(model), 1e-6)


@pytest.mark.full
def test_a_users_optimizer_trains_resumes_and_shares_one_compilation(tmp_path, caplog):
    config, data = replace(CONFIG, optimizer=Lion(0.01)), toy_data(validation={})
    whole = train(config, data, tmp_path / "whole", progress=False)
    assert logged(tmp_path / "whole")[-1] < logged(tmp_path / "whole")[0] - 0.5
    assert logged(tmp_path / "whole", "optim/learning_rate") == pytest.approx(0.01 * InverseSqrt()(np.arange(12), 12))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train(config, data, tmp_path / "halves", progress=False, until=5)
        train(config, data, tmp_path / "halves", progress=False)
        train(replace(config, optimizer=Lion(0.02, 0, Cosine()), steps=7), data, tmp_path / "other", progress=False)
    assert "Compiling" not in caplog.text
    assert_close(load_model(tmp_path / "halves"), whole.model, 0)
    for changed, message in [
        (Lion(0.01, weight_decay=0.2), "weight_decay: 0.1 -> 0.2"),
        (Lion(0.01, schedule=InverseSqrt(4)), "warmup: 3 -> 4"),
        (make_dataclass("Tiger", [], bases=(Lion,), frozen=True)(0.01), "'Lion' -> 'Tiger'"),
        (AdamW(0.01), "another optimizer: the state of its Lion does not fit this run's AdamW"),
    ]:
        with pytest.raises(TrainError, match=message):
            train(replace(config, optimizer=changed), data, tmp_path / "halves", progress=False)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_a_users_state_is_split_whatever_its_shape():
    plan = make_plan(replace(CONFIG, mesh=MeshConfig(1, 4, 2)), 16, jax.devices())
    like_a_layer = abstract_state(plan, rule_of(Lion(0.1), MODEL))["optimizer"][0].mu["layers.down.1"]
    assert like_a_layer.sharding.shard_shape((24, 16)) == (12, 4)
    gram = abstract_state(plan, rule_of(RowScaled(0.1), MODEL))["optimizer"]["layers.down.1"]
    assert gram.sharding.shard_shape(gram.shape) == (6, 24)


@pytest.mark.full
@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
@pytest.mark.parametrize("optimizer", [Muon(0.01, 0.001, epsilon=1e-3), RowScaled(0.1)])
def test_sharding_does_not_change_an_optimizer_that_reads_whole_matrices(tmp_path, optimizer):
    config, data = replace(CONFIG, optimizer=optimizer, steps=4), toy_data(validation={})
    alone = train(config, data, tmp_path / "alone", progress=False)
    sharded = replace(config, mesh=MeshConfig(2, 2, 2))
    train(sharded, data, tmp_path / "sharded", progress=False, until=2)
    assert_close(train(sharded, data, tmp_path / "sharded", progress=False).model, alone.model, 1e-4)


@dataclass(frozen=True)
class Branching(Lion):
    def transformation(self, roles):
        return optax.adamw(self.learning_rate) if self.weight_decay > 0 else optax.adam(self.learning_rate)


def with_method(method):
    return make_dataclass("Mine", [], bases=(Lion,), frozen=True, namespace={"transformation": method})(0.1)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (Lion, r"an instance, Lion\(...\)"),
        (make_dataclass("Loose", ["learning_rate"])(0.1), "Loose is not frozen"),
        (make_dataclass("Bare", ["learning_rate"], frozen=True)(0.1), '"schedule" and the method transformation'),
        (Lion(0.1, weight_decay=[1]), "Lion.weight_decay cannot be hashed"),
        (Branching(0.1), "branches on a traced number"),
        (with_method(lambda self: None), "takes 1 positional argument"),
        (with_method(lambda self, roles: None), "must return an optax.GradientTransformation"),
        (with_method(lambda *_: optax.stateless(lambda grads, _: {})), "must have the names"),
    ],
)
def test_what_an_optimizer_lacks_is_named(optimizer, message):
    with pytest.raises(TrainError, match=message):
        check_optimizer(optimizer)


def test_a_static_field_may_be_branched_on():
    static = [("weight_decay", float, field(default=0.1, metadata={"static": True}))]
    optimizer = make_dataclass("Static", static, bases=(Branching,), frozen=True)(0.1)
    check_optimizer(optimizer)
    assert rule_of(optimizer, MODEL) != rule_of(replace(optimizer, weight_decay=0.0), MODEL)


@pytest.mark.parametrize(
    ("namespace", "message"),
    [
        ({}, "lacks the method __call__"),
        ({"__call__": lambda self, step, steps: 1 if step < 5 else 0.5}, "takes a NumPy array of steps"),
        ({"__call__": lambda self, step, steps: 0.5 - step / steps}, "at step 501 of 1000"),
    ],
)
def test_what_a_schedule_lacks_is_named(namespace, message):
    with pytest.raises(TrainError, match=message):
        check_schedule(make_dataclass("Mine", [], frozen=True, namespace=namespace)())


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
        (MuonH(0.1, 0.1), "momentum", 1),
        (AdamW(0.1), "max_grad_norm", 0),
        (WarmupStableDecay(), "warmup", 0.9),
        (Cosine(), "warmup", 100),
    ],
)
def test_a_bad_setting_is_refused_by_name(config, name, value):
    with pytest.raises(TrainError, match=name):
        replace(config, **{name: value})
