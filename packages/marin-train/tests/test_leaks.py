"""A model that can see what it must predict is refused before it trains."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import pytest
from marin_train import ModelConfig, MoeConfig, TrainError, Weight, check_model, train
from own_models import Looped, Shifting, SquaredRelu
from toy_data import CONFIG, MODEL, toy_data

full = pytest.mark.full


@dataclass(frozen=True)
class Mixing(ModelConfig):
    """Adds `mix(x, ops)` to the MLP's result, through a gain that starts at zero."""

    mix: object = None

    def mlp_weights(self):
        return super().mlp_weights() | {"gain": Weight((self.hidden_dim,), "vector")}

    def mlp(self, x, weights, ops):
        return super().mlp(x, weights, ops) + weights.gain * self.mix(x, ops)


def ahead(x, steps=1):
    return jnp.pad(x[:, steps:], ((0, 0), (0, min(steps, x.shape[1])), (0, 0)))


def block_mean(x, ops):
    return jnp.repeat(x.reshape(len(x), -1, 8, x.shape[-1]).mean(axis=2), 8, axis=1)


def document_mean(x, ops, is_causal=False):
    visible = ops.segment_ids[:, :, None] == ops.segment_ids[:, None, :]
    visible &= jnp.tri(x.shape[1], dtype=bool) | (not is_causal)
    return (visible / visible.sum(axis=-1, keepdims=True)) @ x


def mean_so_far_by_differences(x, ops):
    """Sound, though its rounding depends on the documents before."""
    places = jnp.arange(x.shape[1])
    starts = jax.lax.cummax(places * (ops.segment_ids != jnp.roll(ops.segment_ids, 1, 1)), axis=1)[..., None]
    sums = jnp.cumsum(x, axis=1)
    return (sums - jnp.take_along_axis(sums - x, starts, axis=1)) / (places[:, None] - starts + 1)


LEAKS = {
    "roll": (lambda x, ops: jnp.roll(x, -1, 1), "a later token"),
    "shift": (lambda x, ops: ahead(x[:, ::-1])[:, ::-1], "another document"),
    "batch mean": (lambda x, ops: x.mean(axis=0), "another row"),
    "faint row mean": (lambda x, ops: 0.01 * x.mean(axis=1, keepdims=True), "a later token"),
    "document mean": (document_mean, "a later token"),
    "block mean": (block_mean, "a later token"),
    "far ahead": (lambda x, ops: ahead(x, 100), "a later token"),
    "no gradient": (lambda x, ops: ahead(x) > 0, "a later token"),
    "last layer": (lambda x, ops: (ops.layer_number == 1) * ahead(x), "a later token"),
    "next boundary": (lambda x, ops: ahead(ops.segment_ids[..., None]) != ops.segment_ids[..., None], "a later token"),
    "first token": (lambda x, ops: x[:, :1], "another document"),
    "earlier rows": (lambda x, ops: jnp.cumsum(x, axis=0), "another row"),
}


@pytest.mark.parametrize("name", [*list(LEAKS)[:2], *(pytest.param(name, marks=full) for name in list(LEAKS)[2:])])
def test_a_leak_is_named(name):
    mix, message = LEAKS[name]
    with pytest.raises(TrainError, match=f"Mixing: its logits depend on {message}"):
        check_model(Mixing(**vars(MODEL), mix=mix))


@dataclass(frozen=True)
class Experts(MoeConfig):
    pass


SOUND = [
    SquaredRelu(**vars(MODEL)),
    Looped(**vars(MODEL)),
    Shifting(37, 16, 2),
    Mixing(**vars(MODEL), mix=lambda x, ops: document_mean(x, ops, is_causal=True)),
    Mixing(**vars(MODEL), mix=mean_so_far_by_differences),
    Mixing(**vars(MODEL), mix=lambda x, ops: jnp.ones((32, 16))[: x.shape[1]] + x),
]


@pytest.mark.parametrize("model", [Experts(**vars(MODEL)), *(pytest.param(model, marks=full) for model in SOUND)])
def test_a_sound_model_passes(model):
    assert check_model(model) is None


def test_train_refuses_a_leak_before_it_reads_or_writes(tmp_path):
    data = toy_data()
    with pytest.raises(TrainError, match="a later token"):
        train(replace(CONFIG, model=Mixing(**vars(MODEL), mix=block_mean)), data, tmp_path / "run", progress=False)
    assert not data.reads and not (tmp_path / "run").exists()
