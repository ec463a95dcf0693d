"""Each kernel that a plan would run, against its plain reference on the same device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from marin_train._kernels.attention import attention, choose_attention
from marin_train._kernels.cross_entropy import choose_cross_entropy, cross_entropy
from marin_train._kernels.experts import experts
from marin_train._kernels.references import reference_attention, reference_cross_entropy, reference_experts
from marin_train._model.config import ModelConfig
from marin_train._model.experts import MoeConfig
from marin_train._model.protocol import width_of
from marin_train._training.plan import Plan

_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}
# The references hold every score and every logit, so these bound their memory and their time.
_MOST_POSITIONS = {"cpu": 1024, "gpu": 4096, "tpu": 4096}
_TOKENS = {"cpu": 64, "gpu": 1024, "tpu": 1024}


class KernelReport(NamedTuple):
    name: str
    kernel: str
    value_error: float
    """The norm of the difference from the reference, over the reference's norm."""
    gradient_error: float
    """The same, for the argument whose gradient is furthest off."""
    tolerance: float
    fallback: str | None
    """Why a slower kernel runs than this kind of device can have, if one does."""

    @property
    def agrees(self) -> bool:
        return self.value_error <= self.tolerance and self.gradient_error <= self.tolerance


class Trial(NamedTuple):
    name: str
    kernel: str
    fast: Callable[..., jax.Array]
    reference: Callable[..., jax.Array]
    arguments: tuple[Any, ...]
    fallback: str | None = None

    def run(self) -> KernelReport:
        ours, expected = (_value_and_gradients(function, self.arguments) for function in (self.fast, self.reference))
        value, *gradients = (np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, expected, strict=True))
        tolerance = _TOLERANCE[self.arguments[0].dtype.name]
        return KernelReport(self.name, self.kernel, float(value), float(np.max(gradients)), tolerance, self.fallback)


def trials(plan: Plan) -> Iterator[Trial]:
    random = np.random.default_rng(0)
    yield _attention(plan, random)
    yield _cross_entropy(plan, random)
    if isinstance(plan.model, MoeConfig):
        yield _experts(plan, plan.model, random)


def _attention(plan: Plan, random: np.random.Generator) -> Trial:
    model, platform = plan.model, plan.compute.platform
    head_dim, group = 64, 1  # Only its code knows the heads of a model that is no ModelConfig.
    if isinstance(model, ModelConfig):
        head_dim, group = model.head_dim, model.num_heads // (model.num_kv_heads or model.num_heads)
    seq = min(plan.seq_len, _MOST_POSITIONS[platform])
    q, k, v = (_normal(random, (2, seq, heads, head_dim), plan) for heads in (2 * group, 2, 2))
    # One row is a single document. The other has many, and ends in padding.
    segments = np.cumsum(random.random((2, seq)) < np.array([[0], [8 / seq]]), axis=1, dtype=np.int32)
    segments[1, seq - seq // 8 :] = -1
    kernel = choose_attention(seq, group, head_dim, plan.compute.dtype, platform)
    fast = partial(attention, segment_ids=segments, platform=platform)
    reference = partial(reference_attention, segment_ids=segments)
    return Trial("attention", kernel.name, fast, reference, (q, k, v), kernel.fallback)


def _cross_entropy(plan: Plan, random: np.random.Generator) -> Trial:
    platform, vocab, width = plan.compute.platform, plan.model.vocab_size, width_of(plan.model)
    tokens = _TOKENS[platform]
    labels, weights = random.integers(vocab, size=tokens, dtype=np.int32), random.random(tokens, np.float32)

    def objective(function: Callable[..., Any], hidden: jax.Array, head: jax.Array) -> Any:
        return function(hidden, head, jnp.asarray(labels), jnp.asarray(weights), jnp.float32(1e-3))[0]

    return Trial(
        "cross-entropy",
        choose_cross_entropy(platform).name,
        partial(objective, partial(cross_entropy, platform=platform)),
        partial(objective, reference_cross_entropy),
        (_normal(random, (tokens, width), plan), _normal(random, (vocab, width), plan, width**-0.5)),
    )


def _experts(plan: Plan, model: MoeConfig, random: np.random.Generator) -> Trial:
    platform, width, inner = plan.compute.platform, model.hidden_dim, model.expert_width
    tokens, count = _TOKENS[platform], min(model.experts, max(8, model.active_experts))
    chosen = np.argsort(random.random((tokens, count)))[:, : model.active_experts].astype(np.int32)
    shares = random.random(chosen.shape, np.float32)

    def routed(function: Callable[..., Any], x: jax.Array, *matrices: jax.Array) -> Any:
        return function(x, jnp.asarray(chosen), jnp.asarray(shares), *matrices)

    shapes = [(count, width, inner)] * 2 + [(count, inner, width)]
    arguments = _normal(random, (tokens, width), plan), *(_normal(random, s, plan, s[1] ** -0.5) for s in shapes)
    fast = partial(routed, partial(experts, platform=platform))
    return Trial("experts", "XLA in tiles", fast, partial(routed, reference_experts), arguments)


def _normal(random: np.random.Generator, shape: tuple[int, ...], plan: Plan, scale: float = 1.0) -> Any:
    return (random.standard_normal(shape, np.float32) * scale).astype(plan.compute.dtype)


def _value_and_gradients(function: Callable[..., jax.Array], arguments: tuple[Any, ...]) -> list[Any]:
    def both(*arguments: jax.Array) -> list[jax.Array]:
        value, pull_back = jax.vjp(function, *arguments)
        direction = jnp.cos(jnp.arange(value.size, dtype=jnp.float32)).reshape(value.shape)
        return [value, *pull_back(direction.astype(value.dtype))]

    return [np.asarray(x, np.float32) for x in jax.jit(both)(*arguments)]
