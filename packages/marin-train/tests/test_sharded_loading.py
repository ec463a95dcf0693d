"""A transformers folder, loaded in parts."""

import math

import jax
import numpy as np
import pytest
from marin_train import ModelConfig, MoeConfig, init_model, load_hf, save_hf

TIED = ModelConfig(50, 16, 2, 4, 4, 32, num_kv_heads=2, tie_embeddings=True)
SPARSE = MoeConfig(50, 16, 2, 4, 4, 32, experts=4, active_experts=2)


@pytest.mark.parametrize("config", [TIED, pytest.param(SPARSE, marks=pytest.mark.full)])
def test_each_device_gets_its_part_of_the_same_weights(config, tmp_path):
    save_hf(init_model(config, 0), tmp_path, max_shard_bytes=4000)
    whole, sharded = load_hf(tmp_path), load_hf(tmp_path, sharded=True)
    jax.tree.map(np.testing.assert_array_equal, sharded, whole)
    for weight in sharded.embedding, sharded.layers.up:
        assert weight.addressable_shards[0].data.size * math.gcd(jax.device_count(), 16) == weight.size
