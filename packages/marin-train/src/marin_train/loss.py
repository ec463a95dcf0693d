"""A batch's loss and gradient, summed over microbatches and devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from marin_train.compute import Compute
from marin_train.data import Batch
from marin_train.kernels.cpu_decoder import cpu_gradient, cpu_losses
from marin_train.kernels.cross_entropy import cross_entropy
from marin_train.model import Transformer
from marin_train.plan import Plan
from marin_train.sharding import AXES, ROW_AXES, weight_specs


def loss_and_gradient(model: Transformer, batch: Batch, z_loss: jax.Array, plan: Plan) -> tuple[jax.Array, Transformer]:
    """The weighted mean cross-entropy, and the gradient of that plus the z-loss. Both are 0 if no token has weight."""
    specs = weight_specs(plan.model)

    def on_device(model: Transformer, batch: Batch, z_loss: jax.Array) -> tuple[jax.Array, Transformer]:
        # One division, by the whole batch's weight, however unevenly microbatches and devices share it.
        total = _sum_over(ROW_AXES, jnp.sum(batch.weights), plan)
        batch = batch._replace(weights=batch.weights / jnp.where(total > 0, total, 1))
        grads, loss = _sum_over_microbatches(lambda rows: _gradient(model, rows, z_loss, plan.compute), batch, plan)
        # Along an axis that splits a weight, its gradient is complete already.
        grads = jax.tree.map(lambda g, spec: _sum_over([a for a in AXES if a not in spec], g, plan), grads, specs)
        return _sum_over(AXES, loss, plan), grads

    whole = PartitionSpec()
    return _per_device(on_device, (specs, PartitionSpec(ROW_AXES), whole), (whole, specs), plan)(model, batch, z_loss)


def summed_loss(model: Transformer, batch: Batch, plan: Plan) -> jax.Array:
    """The weighted sum of the cross-entropies, and the sum of the weights."""

    def on_device(model: Transformer, batch: Batch) -> jax.Array:
        nats = _sum_over_microbatches(lambda rows: _nats(model, rows, plan.compute), batch, plan)
        return jnp.stack([_sum_over(AXES, nats, plan), _sum_over(ROW_AXES, jnp.sum(batch.weights), plan)])

    specs = (weight_specs(plan.model), PartitionSpec(ROW_AXES))
    return _per_device(on_device, specs, PartitionSpec(), plan)(model, batch)


def _gradient(model: Transformer, batch: Batch, z_loss: jax.Array, compute: Compute) -> tuple[Transformer, jax.Array]:
    if not _suits_cpu_decoder(compute):
        grads, nats = jax.grad(_objective, has_aux=True)(model, batch, z_loss, compute)
        return grads, nats
    grads, losses = cpu_gradient(
        model, batch.tokens, batch.segment_ids, batch.labels, batch.weights, z_loss, compute.dtype
    )
    return grads, jnp.sum(batch.weights.ravel() * losses)


def _nats(model: Transformer, batch: Batch, compute: Compute) -> jax.Array:
    if not _suits_cpu_decoder(compute):
        return _objective(model, batch, jnp.zeros(()), compute)[1]
    return jnp.sum(
        batch.weights.ravel() * cpu_losses(model, batch.tokens, batch.segment_ids, batch.labels, compute.dtype)
    )


def _suits_cpu_decoder(compute: Compute) -> bool:
    """It takes whole weights, and keeps just the products."""
    return compute == Compute(compute.dtype, "cpu", remat="matmuls")


def _objective(model: Transformer, batch: Batch, z_loss: jax.Array, compute: Compute) -> tuple[jax.Array, jax.Array]:
    hidden = model.hidden_states(batch.tokens, batch.segment_ids, compute)
    labels, weights = (compute.own_positions(x).reshape(-1) for x in (batch.labels, batch.weights))
    head = compute.weight(model.output_head, 1)
    objective, losses = cross_entropy(hidden.reshape(len(labels), -1), head, labels, weights, z_loss, compute.platform)
    return objective, jnp.sum(weights * losses)


def _sum_over_microbatches(function: Callable[[Batch], Any], batch: Batch, plan: Plan) -> Any:
    if len(batch.tokens) == plan.microbatch_rows:
        return function(batch)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    microbatches = jax.tree.map(lambda x: x.reshape(-1, plan.microbatch_rows, plan.seq_len), batch)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, jax.tree.map(lambda x: x[0], microbatches)))
    return lax.scan(lambda total, rows: (jax.tree.map(jnp.add, total, function(rows)), None), zeros, microbatches)[0]


def _sum_over(axes: tuple[str, ...] | list[str], x: jax.Array, plan: Plan) -> jax.Array:
    axes = tuple(axis for axis in axes if plan.mesh.shape[axis] > 1)
    return lax.psum(x, axes) if axes else x


def _per_device(function: Callable[..., Any], in_specs: Any, out_specs: Any, plan: Plan) -> Callable[..., Any]:
    if plan.mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=plan.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
