"""Initial weights as a pure function of the seed, the weight's name and the position in it.

Each host computes only its own shards, nothing is compiled, and the values are the same on every mesh, platform
and version of JAX.
"""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import NormalDist

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding
from numpy.typing import NDArray

from marin_train._model.check import check_structure
from marin_train._model.protocol import Model
from marin_train._model.transformer import Transformer, build_model, map_weights
from marin_train._model.weights import Weight

_BITS = 16
_PIECE = 1 << 17  # Entries drawn at a time: they stay in cache, and threads share the work.


def init_model(config: Model, seed: int = 0) -> Transformer:
    """Float32 weights from a normal truncated at ±3, times 1/sqrt(fan in), or 1/width for the embedding."""
    check_structure(config)
    device = make_single_device_sharding(jax.local_devices()[0])
    return init_sharded(config, seed, build_model(config, lambda name, shape: device))


def init_sharded(config: Model, seed: int, shardings: Transformer) -> Transformer:
    def draw(name: str, weight: Weight) -> jax.Array:
        sharding: Sharding = getattr(shardings.layers if hasattr(shardings.layers, name) else shardings, name)
        return jax.make_array_from_callback(weight.shape, sharding, lambda at: _shard(seed, name, weight, at or ()))

    return map_weights(config, draw)


def _scale(weight: Weight) -> float:
    if weight.scale is not None:
        return weight.scale
    if not weight.is_drawn:
        return 1.0 if weight.role == "norm" else 0.0
    rows, columns = weight.shape[-2:]
    return float({"embedding": 1 / columns, "head": columns**-0.5, "matrix": rows**-0.5}[weight.role])


def _shard(seed: int, name: str, weight: Weight, index: tuple[slice, ...]) -> NDArray[np.float32]:
    shape = weight.shape
    axes = [np.arange(size)[part] for size, part in zip(shape, index, strict=True)]
    values = np.full([len(axis) for axis in axes], _scale(weight), np.float32)
    if not weight.is_drawn:
        return values
    quantiles = (_quantiles() * _scale(weight)).astype(np.float32)
    key = np.uint64(int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8], "little"))
    row_starts = np.ravel_multi_index(np.ix_(*axes[:-1]), shape[:-1]).reshape(-1, 1) * shape[-1]
    rows, step = values.reshape(len(row_starts), -1), math.ceil(_PIECE / len(axes[-1]))

    def fill(start: int) -> None:
        positions = (row_starts[start : start + step] + axes[-1]).astype(np.uint64)
        rows[start : start + step] = quantiles[_splitmix64(key, positions) >> np.uint64(64 - _BITS)]

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, len(rows), step)))
    return values


@cache
def _quantiles() -> NDArray[np.float64]:
    normal = NormalDist()
    edges = np.linspace(normal.cdf(-3), normal.cdf(3), 2**_BITS + 1)
    return np.array([normal.inv_cdf(middle) for middle in ((edges[:-1] + edges[1:]) / 2).tolist()])


def _splitmix64(key: np.uint64, positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The outputs at `positions` of Steele, Lea and Flood's generator, less a last step that spares the top bits."""
    state = key + positions * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray((state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB), np.uint64)
