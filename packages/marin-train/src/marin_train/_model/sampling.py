"""Batched sampling with a key-value cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike, NDArray

from marin_train._errors import TrainError, require_counts, require_range
from marin_train._kernels.attention import attention
from marin_train._kernels.matmul import product
from marin_train._model.compute import Compute
from marin_train._model.transformer import Layer, Transformer, check_tokens, rms_norm

Cache = tuple[jax.Array, jax.Array]
"""Keys and values, each [layers, batch, kv_heads, positions, head_dim]."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    batch_size: int

    def __post_init__(self) -> None:
        require_counts(self, "max_new_tokens", "seed", minimum=0)
        require_counts(self, "batch_size")
        require_range(self, "temperature", interval="[0, inf)")
        require_range(self, "top_p", interval="(0, 1]")

    def choose(self, logits: NDArray[np.float32], random: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        mass = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        order = np.argsort(-mass, kind="stable") if self.top_p < 1 else np.arange(len(mass))
        cumulative = np.cumsum(mass[order])
        nucleus = cumulative[np.searchsorted(cumulative, self.top_p * cumulative[-1])]
        return int(order[np.searchsorted(cumulative, random.random() * nucleus, side="right")])


def generate(
    model: Transformer,
    prompts: Iterable[ArrayLike],
    *,
    max_new_tokens: int = 256,
    stop_ids: Iterable[int] = (),
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
    batch_size: int = 32,
    on_token: Callable[[int, int], object] | None = None,
) -> list[list[int]]:
    """The ids that follow each prompt, up to and including the first of `stop_ids`.

    Args:
        prompts: Sequences of token ids, of any lengths.
        temperature: 0 always takes the likeliest token.
        top_p: Draw only from the likeliest tokens that together have this probability.
        seed: With a prompt's index, it fixes that prompt's random draws, however prompts are batched.
        on_token: Called with the prompt's index and the id, as each token is drawn.
    """
    sampling = Sampling(max_new_tokens, temperature, top_p, seed, batch_size)
    rows = [np.asarray(prompt) for prompt in prompts]
    for index, row in enumerate(rows):
        if row.ndim != 1 or not row.size:
            raise TrainError(f"Prompt {index} must be a sequence of one or more token ids. For one prompt, pass [ids].")
        check_tokens(row[None], model.config.vocab_size)
    stops = set(map(int, stop_ids))
    replies: list[list[int]] = [[] for _ in rows]
    by_length = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    for start in range(0, len(rows) if max_new_tokens else 0, batch_size):
        for index, token in _sample(model, rows, by_length[start : start + batch_size], sampling, stops):
            replies[index].append(token)
            if on_token is not None:
                on_token(index, token)
    return replies


def _sample(
    model: Transformer, rows: Sequence[NDArray[Any]], indices: Sequence[int], sampling: Sampling, stops: set[int]
) -> Iterator[tuple[int, int]]:
    # Sizes are rounded up so that few shapes are compiled. Padding follows a prompt, so the prompt never attends to it.
    batch = min(_power_of_two(len(indices)), sampling.batch_size)
    longest = max(len(rows[index]) for index in indices)
    prompts = np.zeros((batch, _power_of_two(max(longest, 32))), np.int32)
    lengths = np.ones(batch, np.int32)
    for slot, index in enumerate(indices):
        lengths[slot] = len(rows[index])
        prompts[slot, : lengths[slot]] = rows[index]
    logits, cache = _read_prompts(model, prompts, lengths, capacity=prompts.shape[1] + sampling.max_new_tokens)
    running = {slot: np.random.default_rng([sampling.seed, index]) for slot, index in enumerate(indices)}
    for drawn in range(sampling.max_new_tokens):
        scores, tokens = np.asarray(logits), np.zeros(batch, np.int32)
        for slot, random in list(running.items()):
            if not np.isfinite(scores[slot]).all():
                raise TrainError("The model's logits are not finite, so nothing can be sampled from it.")
            tokens[slot] = token = sampling.choose(scores[slot], random)
            yield indices[slot], token
            if token in stops or drawn + 1 == sampling.max_new_tokens:
                del running[slot]
        if not running:
            return
        logits, cache = _read_token(model, cache, tokens, lengths + drawn)


@partial(jax.jit, static_argnames="capacity")
def _read_prompts(model: Transformer, tokens: jax.Array, lengths: jax.Array, capacity: int) -> tuple[jax.Array, Cache]:
    config, compute = model.config, _compute(model)
    batch, seq = tokens.shape
    rotation = config.rope.rotation(np.arange(seq)[None], config.head_dim)

    def block(x: jax.Array, layer: Layer) -> tuple[jax.Array, Cache]:
        q, k, v = layer.before_attention(x, rotation, config, compute)
        attended = attention(q, k, v, jnp.zeros_like(tokens), compute.platform)
        k, v = (jnp.pad(part.swapaxes(1, 2), ((0, 0), (0, 0), (0, capacity - seq), (0, 0))) for part in (k, v))
        return layer.after_attention(x, attended, config, compute), (k, v)

    x, cache = lax.scan(block, model.embedding[tokens].astype(jnp.float32), model.layers)
    return _logits(model, x[np.arange(batch), lengths - 1]), cache


@partial(jax.jit, donate_argnames="cache")
def _read_token(model: Transformer, cache: Cache, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Cache]:
    config, compute = model.config, _compute(model)
    _, batch, kv_heads, capacity, head_dim = cache[0].shape
    rotation = config.rope.rotation(positions[:, None], head_dim)
    visible = (jnp.arange(capacity, dtype=positions.dtype)[None] <= positions[:, None])[:, None, None]

    def block(
        carry: tuple[jax.Array, Cache], numbered: tuple[jax.Array, Layer]
    ) -> tuple[tuple[jax.Array, Cache], None]:
        (x, (keys, values)), (number, layer) = carry, numbered
        q, k, v = layer.before_attention(x, rotation, config, compute)
        keys = keys.at[number, np.arange(batch), :, positions].set(k[:, 0])
        values = values.at[number, np.arange(batch), :, positions].set(v[:, 0])
        grouped = q.reshape(batch, kv_heads, -1, head_dim)
        scores = product("bkgd,bksd->bkgs", grouped, keys[number], compute.platform) * head_dim**-0.5
        shares = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf), axis=-1).astype(compute.dtype)
        attended = product("bkgs,bksd->bkgd", shares, values[number], compute.platform).astype(compute.dtype)
        return (layer.after_attention(x, attended.reshape(q.shape), config, compute), (keys, values)), None

    x = model.embedding[tokens[:, None]].astype(jnp.float32)
    (x, cache), _ = lax.scan(block, (x, cache), (jnp.arange(config.num_layers), model.layers))
    return _logits(model, x[:, 0]), cache


def _logits(model: Transformer, x: jax.Array) -> jax.Array:
    compute = _compute(model)
    hidden = rms_norm(x, model.final_norm, model.config.norm_eps).astype(compute.dtype)
    return product("bd,vd->bv", hidden, model.output_head, compute.platform)


def _compute(model: Transformer) -> Compute:
    return Compute(model.embedding.dtype.name, jax.default_backend())


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
