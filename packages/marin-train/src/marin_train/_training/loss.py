"""A batch's loss and gradient, summed over microbatches and devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from marin_train._kernels.cpu_decoder import cpu_gradient, cpu_nats
from marin_train._kernels.cross_entropy import cross_entropy
from marin_train._model.batch import Batch, fold_microbatches
from marin_train._model.compute import Compute
from marin_train._model.transformer import Transformer
from marin_train._parallel.sharding import AXES, ROW_AXES, weight_specs
from marin_train._training.plan import Plan

Result = TypeVar("Result")


def loss_and_gradient(model: Transformer, batch: Batch, z_loss: jax.Array, plan: Plan) -> tuple[jax.Array, Transformer]:
    """The weighted mean cross-entropy, and the gradient of that plus the z-loss. Both are 0 if no token has weight."""
    specs = weight_specs(plan.model)

    def on_device(model: Transformer, batch: Batch, z_loss: jax.Array) -> tuple[jax.Array, Transformer]:
        # One division, by the whole batch's weight, however unevenly microbatches and devices share it.
        total = _sum_over(ROW_AXES, jnp.sum(batch.weights), plan)
        batch = batch._replace(weights=batch.weights / jnp.where(total > 0, total, 1))
        grads, loss = _gradient(model, batch, z_loss, plan)
        # Along an axis that splits a weight, its gradient is complete already.
        grads = jax.tree.map(lambda g, spec: _sum_over([a for a in AXES if a not in spec], g, plan), grads, specs)
        return _sum_over(AXES, loss, plan), grads

    whole = PartitionSpec()
    return _per_device(on_device, (specs, PartitionSpec(ROW_AXES), whole), (whole, specs), plan)(model, batch, z_loss)


def summed_loss(model: Transformer, batch: Batch, plan: Plan) -> jax.Array:
    """The weighted sum of the cross-entropies, and the sum of the weights."""

    def on_device(model: Transformer, batch: Batch) -> jax.Array:
        nats = _nats(model, batch, plan)
        return jnp.stack([_sum_over(AXES, nats, plan), _sum_over(ROW_AXES, jnp.sum(batch.weights), plan)])

    specs = (weight_specs(plan.model), PartitionSpec(ROW_AXES))
    return _per_device(on_device, specs, PartitionSpec(), plan)(model, batch)


def _gradient(model: Transformer, batch: Batch, z_loss: jax.Array, plan: Plan) -> tuple[Transformer, jax.Array]:
    if _suits_cpu_decoder(plan.compute):
        return cpu_gradient(model, batch, plan.microbatch_rows, z_loss, plan.compute.dtype)

    def add(total: Any, rows: Batch) -> Any:
        return jax.tree.map(jnp.add, total, jax.grad(_objective, has_aux=True)(model, rows, z_loss, plan.compute))

    return fold_microbatches(add, (jax.tree.map(jnp.zeros_like, model), jnp.zeros(())), batch, plan.microbatch_rows)


def _nats(model: Transformer, batch: Batch, plan: Plan) -> jax.Array:
    if _suits_cpu_decoder(plan.compute):
        return cpu_nats(model, batch, plan.microbatch_rows, plan.compute.dtype)

    def add(total: jax.Array, rows: Batch) -> jax.Array:
        return total + _objective(model, rows, jnp.zeros(()), plan.compute)[1]

    return fold_microbatches(add, jnp.zeros(()), batch, plan.microbatch_rows)


def _suits_cpu_decoder(compute: Compute) -> bool:
    """It takes whole weights, and keeps just the products."""
    return compute == Compute(compute.dtype, "cpu", remat="matmuls")


def _objective(model: Transformer, batch: Batch, z_loss: jax.Array, compute: Compute) -> tuple[jax.Array, jax.Array]:
    hidden = model.hidden_states(batch.tokens, batch.segment_ids, compute)
    labels, weights = (compute.own_positions(x).reshape(-1) for x in (batch.labels, batch.weights))
    head = compute.weight(model.output_head, 1)
    objective, losses = cross_entropy(hidden.reshape(len(labels), -1), head, labels, weights, z_loss, compute.platform)
    return objective, jnp.sum(weights * losses)


def _sum_over(axes: tuple[str, ...] | list[str], x: jax.Array, plan: Plan) -> jax.Array:
    axes = tuple(axis for axis in axes if plan.mesh.shape[axis] > 1)
    return lax.psum(x, axes) if axes else x


def _per_device(function: Callable[..., Result], in_specs: Any, out_specs: Any, plan: Plan) -> Callable[..., Result]:
    if plan.mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=plan.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
