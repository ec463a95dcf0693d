"""RMSNorm, RoPE and SwiGLU, of float32 arrays. An accelerator's compiler fuses the references as they stand.

C checks no bounds and does not broadcast, so it gets only the shapes that it was written for.
"""

import jax

from marin_train._kernels.cpu.library import fits
from marin_train._kernels.cpu.rows import c_rms_norm, c_rotate, c_swiglu
from marin_train._kernels.references import reference_rms_norm, reference_rotate, reference_swiglu


def rms_norm(x: jax.Array, weight: jax.Array, eps: float, in_c: bool) -> jax.Array:
    fast = in_c and fits(x.shape[-1]) and weight.shape == x.shape[-1:] and isinstance(eps, float)
    return (c_rms_norm if fast else reference_rms_norm)(x, weight, eps)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, in_c: bool) -> jax.Array:
    fast = in_c and fits(x.shape[-1]) and x.ndim == 4 and cos.shape[:2] in (x.shape[:2], (1, x.shape[1]))
    turned: jax.Array = (c_rotate if fast else reference_rotate)(x, cos, sin)
    return turned


def swiglu(gate: jax.Array, up: jax.Array, in_c: bool) -> jax.Array:
    fast = in_c and fits(gate.shape[-1]) and gate.shape == up.shape
    inner: jax.Array = (c_swiglu if fast else reference_swiglu)(gate, up)
    return inner
