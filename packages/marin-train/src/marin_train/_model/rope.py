"""Rotary position embeddings, plain or with Llama 3's stretching of the long wavelengths."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from marin_train._errors import TrainError, require_counts, require_range

Rotation = tuple[jax.Array, jax.Array]
"""Cosines and sines, each float32 [..., seq, head_dim / 2]."""


@dataclass(frozen=True)
class Llama3Scaling:
    """Wavelengths above `original_length / low_freq_factor` grow by `factor`; those below
    `original_length / high_freq_factor` stay; those between are blended."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192

    def __post_init__(self) -> None:
        require_range(self, "factor", "low_freq_factor", "high_freq_factor")
        require_counts(self, "original_length")
        if self.high_freq_factor <= self.low_freq_factor:
            raise TrainError("Llama3Scaling.high_freq_factor must be above low_freq_factor.")


@dataclass(frozen=True)
class Rope:
    """The defaults are Delphi's. `scaling=None` is plain RoPE."""

    theta: float = 500_000.0
    scaling: Llama3Scaling | None = field(default=Llama3Scaling())

    def __post_init__(self) -> None:
        require_range(self, "theta")

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position, for each of a head's `head_dim / 2` planes."""
        plain = float(self.theta) ** -(np.arange(0, head_dim, 2) / head_dim)
        if (scaling := self.scaling) is None:
            return plain.astype(np.float32)
        turns = scaling.original_length * plain / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
        return np.asarray(plain * (kept + (1 - kept) / scaling.factor), np.float32)

    def rotation(self, positions: jax.Array | NDArray[np.integer], head_dim: int) -> Rotation:
        """Positions given in NumPy yield a constant table, which a compiled loop cannot recompute at each use."""
        xp = np if isinstance(positions, np.ndarray) else jnp
        # In bfloat16, positions above 256 round together.
        angles = positions.astype(np.float32)[..., None] * self.frequencies(head_dim).reshape(
            (1,) * positions.ndim + (-1,)
        )
        return jnp.asarray(xp.cos(angles)), jnp.asarray(xp.sin(angles))
