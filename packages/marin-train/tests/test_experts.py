"""The mixture of experts, against one that runs every expert on every token."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from marin_train import MeshConfig, MoeConfig, TrainError
from plain_decoder import assert_close, plain_forward, plain_sums, quick_jit, random_model
from test_gradient import ACCUMULATING, Z_LOSS, gradient, some_rows
from toy_data import MODEL

MOE = MoeConfig(**vars(MODEL), experts=5, balance_weight=0.5)
CONFIG = replace(ACCUMULATING, model=MOE)


@quick_jit
def expected(model, rows):
    def objective(model):
        total, nats, weight = plain_sums(model, rows, Z_LOSS)
        balances, fractions = plain_forward(model, rows.tokens, rows.segment_ids)[1]
        row_shares = (rows.segment_ids != -1).sum(axis=1) / (rows.segment_ids != -1).sum()
        balance, load = (balances @ row_shares).mean(), model.config.experts * row_shares @ fractions
        metrics = {"moe/balance": balance, "moe/load/min": load.min(), "moe/load/max": load.max()}
        return total / weight + model.config.balance_weight * balance, (nats / weight, metrics)

    grads, (loss, metrics) = jax.grad(objective, has_aux=True)(model)
    return grads, loss, metrics


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mesh": MeshConfig(2, 2, 2), "microbatch_size": 1, "remat": "matmuls"},
        {"model": replace(MOE, active_experts=1), "microbatch_size": 12},
    ],
)
@pytest.mark.full
def test_the_gradient_loss_and_load_are_those_of_the_whole_batch(changes):
    config, rows = replace(CONFIG, **changes), some_rows()
    assert_close(gradient(config, rows), expected(random_model(config.model), rows), 5e-5)


def test_padding_counts_for_nothing():
    rows = some_rows()
    rows.segment_ids[:, 20:] = rows.segment_ids[3] = -1
    other_padding = rows._replace(tokens=np.where(rows.segment_ids == -1, 0, rows.tokens))
    assert_close(gradient(CONFIG, other_padding), gradient(CONFIG, rows), 1e-5)


def test_active_counts_exceed_the_dense_models_only_by_the_router():
    routers, mlps = 2 * 16 * 5, 2 * 3 * 16 * 24
    assert MOE.active_parameter_count == MODEL.parameter_count + routers
    assert MOE.flops_per_token(64) == MODEL.flops_per_token(64) + 6 * routers
    assert MOE.parameter_count == MOE.active_parameter_count + mlps * 3 // 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("experts", 0), ("active_experts", 6), ("expert_dim", 2.5), ("balance_weight", -1), ("renormalize", "no")],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(TrainError, match=name):
        replace(MOE, **{name: value})
