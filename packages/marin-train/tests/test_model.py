from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from marin_train import Llama3Scaling, ModelConfig, Rope, TrainError, init_model
from marin_train._kernels.references import reference_rotate
from plain_decoder import assert_close, frequency, plain_logits, quick_jit, random_model
from toy_data import MODEL, CountingRows


def test_logits_are_those_of_the_plain_decoder():
    model, (tokens, _, segments) = random_model(MODEL), CountingRows().rows(0, 3)
    assert_close(model(tokens, segments), quick_jit(plain_logits)(model, tokens, segments), 1e-5)


def test_logits_depend_only_on_earlier_tokens_of_the_same_document():
    model, tokens, segments = random_model(MODEL), CountingRows().rows(0, 3).tokens, np.tile(np.arange(16) // 8, (3, 1))
    changed = tokens.copy()
    changed[:, 3] = (tokens[:, 3] + 1) % MODEL.vocab_size
    differs = np.asarray(model(changed, segments)) != np.asarray(model(tokens, segments))
    assert np.flatnonzero(differs.any(axis=(0, 2))).tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("tokens", [[[0, 37]], [[-1, 0]], [0, 1], [[0.0, 1.0]], [[]]])
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(TrainError, match="Token"):
        init_model(MODEL)(tokens)


@pytest.mark.parametrize("rope", [Rope(), Rope(10_000.0, None), Rope(scaling=Llama3Scaling(32, 2, 8, 1024))])
def test_rope_frequencies(rope):
    np.testing.assert_allclose(rope.frequencies(128), [frequency(rope, plane, 128) for plane in range(64)], rtol=1e-6)


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_rope_tells_position_4095_from_its_neighbours(as_array):
    positions = np.array([[4093, 4094, 4095]])
    x = np.tile(np.float32([1, 0]), (1, 3, 1, 1))  # The first plane turns one radian for each position.
    turned = jax.jit(reference_rotate)(x, *Rope().rotation(as_array(positions), 2))
    np.testing.assert_allclose(np.asarray(turned)[0, :, 0].T, [np.cos(positions[0]), np.sin(positions[0])], atol=1e-5)


def test_counts_follow_delphi():
    d, layers, heads, vocab, seq = 2560, 26, 20, 128_256, 4096
    config = ModelConfig(vocab, d, layers, heads, head_dim=128, mlp_dim=4 * d)
    assert config.parameter_count == 3_383_110_656
    assert config.flops_per_token(seq) == 3 * (layers * (32 * d**2 + 4 * seq * d + 3 * seq * heads) + 2 * d * vocab)


@pytest.mark.parametrize("config", [MODEL, replace(MODEL, qk_norm=False, tie_embeddings=True)])
def test_the_parameter_count_is_the_size_of_the_weights(config):
    assert sum(leaf.size for leaf in jax.tree.leaves(init_model(config))) == config.parameter_count


def test_initial_weights_are_a_truncated_normal_scaled_by_the_fan_in():
    config = ModelConfig(1000, hidden_dim=64, num_layers=2, num_heads=2, head_dim=64, mlp_dim=256)
    model = jax.tree.map(np.asarray, init_model(config))
    layers = model.layers
    scales = [(model.embedding, 64), (model.head, 8), (layers.gate, 8), (layers.down, 16), (layers.output, 128**0.5)]
    for weight, divisor in scales:
        assert (weight * divisor).std() == pytest.approx(0.9866, rel=0.02)
        assert 2.9 < np.abs(weight * divisor).max() <= 3
    assert (layers.query_norm == 1).all()
    others = layers.gate[1], layers.up[0], np.asarray(init_model(config, seed=1).layers.gate)[0]
    assert all(abs(np.corrcoef(layers.gate[0].ravel(), other.ravel())[0, 1]) < 0.04 for other in others)


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_kv_heads", 3), ("head_dim", 5), ("num_layers", 0), ("hidden_dim", 16.0), ("norm_eps", float("nan"))],
)
def test_a_bad_shape_is_refused_by_name(name, value):
    with pytest.raises(TrainError, match=name):
        replace(MODEL, **{name: value})
