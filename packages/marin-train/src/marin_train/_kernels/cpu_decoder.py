"""The whole decoder for a CPU, with its backward pass written out. `Transformer.hidden_states` is its reference.

Activations are [features, tokens]. Every loop then runs along the tokens and fills the CPU's vectors, even at width 8,
and no product of the backward pass needs a transposed copy of an activation. Written out, the backward pass also has
far fewer kernels than automatic differentiation gives, and compiling them is most of what a small run costs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from marin_train._kernels.matmul import product
from marin_train._kernels.xla_attention import Softmax, attention_backward, attention_forward
from marin_train._kernels.xla_cross_entropy import head_gradients, head_losses
from marin_train._model.batch import Batch, fold_microbatches
from marin_train._model.config import ModelConfig
from marin_train._model.transformer import Layer, Transformer, role

_UNROLLED_LAYERS = 4  # Up to here, longer compiling costs less than the copies that a loop over layers makes.


class _Weights(NamedTuple):
    """A model's weights, or their gradients. The layers are a list where they are unrolled, and stacked otherwise."""

    embedding: jax.Array
    layers: Any
    final_norm: jax.Array
    head: jax.Array


def cpu_nats(model: Transformer, batch: Batch, microbatch_rows: int, dtype: str) -> jax.Array:
    """The weighted sum of the cross-entropies."""
    weights = _operands(model, dtype, backward=False)

    def add(nats: jax.Array, rows: Batch) -> jax.Array:
        hidden, _, _ = _Pass(model.config, rows.segment_ids, dtype).forward(weights, rows.tokens)
        return nats + jnp.sum(rows.weights.ravel() * head_losses(hidden, weights.head, rows.labels.ravel(), "cpu")[0])

    return fold_microbatches(add, jnp.zeros(()), batch, microbatch_rows)


def cpu_gradient(
    model: Transformer, batch: Batch, microbatch_rows: int, z_loss: jax.Array, dtype: str
) -> tuple[Transformer, jax.Array]:
    """The gradient of the objective of `reference_cross_entropy`, and what `cpu_nats` gives."""
    # Made once for all the microbatches. XLA does not move such work out of a loop on a CPU.
    forward, backward = (_operands(model, dtype, backward) for backward in (False, True))

    def add(sums: tuple[_Weights, jax.Array], rows: Batch) -> tuple[_Weights, jax.Array]:
        (total, nats), run = sums, _Pass(model.config, rows.segment_ids, dtype)
        hidden, x, saved = run.forward(forward, rows.tokens)
        losses, _, d_hidden, d_head = head_gradients(
            hidden, forward.head, run.turned(backward.head), rows.labels.ravel(), rows.weights.ravel(), z_loss, "cpu"
        )
        d_x, d_final_norm = run.norm_backward(x, model.final_norm, d_hidden)
        d_x, d_layers = _over_layers(run.layer_backward, d_x, backward.layers, saved, reverse=True)
        d_embedding = total.embedding.at[rows.tokens.ravel()].add(d_x.T, mode="promise_in_bounds")
        others = jax.tree.map(jnp.add, (total.layers, total.final_norm, total.head), (d_layers, d_final_norm, d_head))
        return _Weights(d_embedding, *others), nats + jnp.sum(rows.weights.ravel() * losses)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), backward._replace(head=model.output_head))
    grads, nats = fold_microbatches(add, (zeros, jnp.zeros(())), batch, microbatch_rows)
    layers = jax.tree.map(lambda *x: jnp.stack(x), *grads.layers) if isinstance(grads.layers, list) else grads.layers
    embedding, head = (grads.embedding + grads.head, None) if model.head is None else (grads.embedding, grads.head)
    return Transformer(model.config, embedding, layers, grads.final_norm, head), nats


def _operands(model: Transformer, dtype: str, backward: bool) -> _Weights:
    """The weights for one pass. A matrix that the pass needs transposed must still go through `_Pass.turned`."""

    def operand(matrix: jax.Array, turn: bool) -> jax.Array:
        return matrix.astype(dtype).mT if turn and dtype != "float32" else matrix.astype(dtype)

    def operands(layer: Layer) -> Layer:
        matrices = {name: operand(x, not backward) for name, x in vars(layer).items() if role(name) == "matrix"}
        return Layer(**vars(layer) | matrices)

    count = model.config.num_layers
    layers: Any
    if count <= _UNROLLED_LAYERS:
        layers = [operands(jax.tree.map(itemgetter(index), model.layers)) for index in range(count)]
    else:
        layers = operands(model.layers)
    return _Weights(model.embedding, layers, model.final_norm, operand(model.output_head, backward))


class _Saved(NamedTuple):
    """A layer's products. The backward pass works out the rest again."""

    x: jax.Array
    q: jax.Array
    k: jax.Array
    v: jax.Array
    attended: jax.Array
    softmax: Softmax
    middle: jax.Array
    gate: jax.Array
    up: jax.Array


@dataclass(frozen=True, eq=False)
class _Pass:
    config: ModelConfig
    segment_ids: jax.Array
    dtype: str

    def forward(self, weights: _Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
        x = weights.embedding.at[tokens.ravel()].get(mode="promise_in_bounds").T
        x, saved = _over_layers(self.layer, x, weights.layers)
        return self.norm(x, weights.final_norm).astype(self.dtype), x, saved

    def layer(self, x: jax.Array, layer: Layer) -> tuple[jax.Array, _Saved]:
        normed = self.norm(x, layer.attention_norm)
        q, k, v = (self.project(weight, normed) for weight in (layer.query, layer.key, layer.value))
        attended, softmax = attention_forward(*self.heads(layer, q, k, v), self.segment_ids, "cpu")
        middle = x + self.project(layer.output, self.merge(attended))
        normed = self.norm(middle, layer.mlp_norm)
        gate, up = self.project(layer.gate, normed), self.project(layer.up, normed)
        result = middle + self.project(layer.down, gate * lax.logistic(gate) * up)
        return result, _Saved(x, q, k, v, attended, softmax, middle, gate, up)

    def layer_backward(self, d_result: jax.Array, layer: Layer, saved: _Saved) -> tuple[jax.Array, Layer]:
        x, q, k, v, attended, softmax, middle, gate, up = saved
        sigmoid = lax.logistic(gate)
        d_inner, (d_down,) = self.project_backward(gate * sigmoid * up, (layer.down, d_result))
        d_normed, (d_gate, d_up) = self.project_backward(
            self.norm(middle, layer.mlp_norm),
            (layer.gate, d_inner * up * sigmoid * (1 + gate * (1 - sigmoid))),
            (layer.up, d_inner * gate * sigmoid),
        )
        d_middle, d_mlp_norm = self.norm_backward(middle, layer.mlp_norm, d_normed)
        d_middle += d_result

        d_attended, (d_output,) = self.project_backward(self.merge(attended), (layer.output, d_middle))
        d_q, d_k, d_v = attention_backward(
            *self.heads(layer, q, k, v), self.segment_ids, attended, softmax, self.split(d_attended), "cpu"
        )
        scale = self.config.head_dim**-0.5
        d_q, d_query_norm = self.norm_backward(self.split(q), layer.query_norm, self.rotate(d_q, -1, scale))
        d_k, d_key_norm = self.norm_backward(self.split(k), layer.key_norm, self.rotate(d_k, -1))
        d_normed, (d_query, d_key, d_value) = self.project_backward(
            self.norm(x, layer.attention_norm),
            (layer.query, self.merge(d_q)),
            (layer.key, self.merge(d_k)),
            (layer.value, self.merge(d_v)),
        )
        d_x, d_attention_norm = self.norm_backward(x, layer.attention_norm, d_normed)
        return d_x + d_middle, Layer(
            d_attention_norm,
            d_query,
            d_key,
            d_value,
            d_query_norm,
            d_key_norm,
            d_output,
            d_mlp_norm,
            d_gate,
            d_up,
            d_down,
        )

    def turned(self, operand: jax.Array) -> jax.Array:
        """In float32 a product reads a transposed operand as fast as a copy, so `_operands` made none."""
        return operand.T if self.dtype == "float32" else operand

    def project(self, weight: jax.Array, x: jax.Array) -> jax.Array:
        return product("oi,it->ot", self.turned(weight), x.astype(self.dtype), "cpu")

    def project_backward(self, x: jax.Array, *uses: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        """From each (weight, gradient of its projection of `x`) to the gradients of `x` and of the weights."""
        x, uses = jax.tree.map(lambda array: array.astype(self.dtype), (x, uses))
        first, *others = (product("io,ot->it", weight, grad, "cpu") for weight, grad in uses)
        return sum(others, first), [product("it,ot->io", x, grad, "cpu") for _, grad in uses]

    def norm(self, x: jax.Array, weight: jax.Array | None) -> jax.Array:
        """RMSNorm over the last axis but one. Without a weight there is no norm."""
        return x if weight is None else x * self.inverse_rms(x) * _along_features(weight, x)

    def norm_backward(self, x: jax.Array, weight: jax.Array | None, grad: jax.Array) -> tuple[jax.Array, Any]:
        if weight is None:
            return grad, None
        scale, weight = self.inverse_rms(x), _along_features(weight, x)
        pull = grad * x * scale
        along_x = jnp.sum(pull * weight, axis=-2, keepdims=True) / x.shape[-2]
        return (grad * weight - x * scale * along_x) * scale, pull.sum(axis=(*range(x.ndim - 2), -1))

    def inverse_rms(self, x: jax.Array) -> jax.Array:
        return lax.rsqrt(jnp.sum(x * x, axis=-2, keepdims=True) / x.shape[-2] + self.config.norm_eps)

    def heads(self, layer: Layer, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k = self.norm(self.split(q), layer.query_norm), self.norm(self.split(k), layer.key_norm)
        q, k = self.rotate(q, 1, self.config.head_dim**-0.5), self.rotate(k, 1)
        return q.astype(self.dtype), k.astype(self.dtype), self.split(v).astype(self.dtype)

    def rotate(self, x: jax.Array, direction: int, scale: float = 1.0) -> jax.Array:
        """RoPE, or with a direction of -1 its transpose."""
        heads, batch, head_dim, seq = x.shape
        angles = self.config.rope.frequencies(head_dim)[:, None] * np.arange(seq, dtype=np.float32)
        cos, sin = scale * np.cos(angles), scale * direction * np.sin(angles)
        halves = x.reshape(heads, batch, 2, head_dim // 2, seq)
        turned = halves * np.array([[[cos, cos]]]) + lax.rev(halves, [2]) * np.array([[[-sin, sin]]])
        return turned.reshape(x.shape)

    def split(self, x: jax.Array) -> jax.Array:
        """From [heads * head_dim, tokens] to [heads, batch, head_dim, seq]."""
        return x.reshape(-1, self.config.head_dim, *self.segment_ids.shape).swapaxes(1, 2)

    def merge(self, x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2).reshape(-1, self.segment_ids.size)


def _along_features(weight: jax.Array, x: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(weight, x.shape, [x.ndim - 2])


def _over_layers(body: Callable[..., Any], x: jax.Array, *inputs: Any, reverse: bool = False) -> Any:
    """A scan, or its like over lists. Even a scan of one turn would keep the backward pass from reusing values."""
    if not isinstance(inputs[0], list):
        return lax.scan(lambda x, parts: body(x, *parts), x, inputs, reverse=reverse)
    body, order, outputs = jax.jit(body), -1 if reverse else 1, []
    for parts in list(zip(*inputs, strict=True))[::order]:
        x, output = body(x, *parts)
        outputs.append(output)
    return x, outputs[::order]
