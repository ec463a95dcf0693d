"""RMSNorm, RoPE and SwiGLU in C. Each takes and gives float32, and its last axis is a multiple of `LANES`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from marin_train._kernels.cpu.library import kernel

_kernel = partial(kernel, "rows.c")
_TASK_ENTRIES = 1 << 15


def _in_tasks(x: jax.Array) -> jax.Array:
    """[..., width] as [tasks, rows, width]. Threads share the tasks."""
    most = 1 << (x.size // _TASK_ENTRIES).bit_length()
    return x.reshape(math.gcd(x.size // x.shape[-1], most), -1, x.shape[-1])


def c_transpose(matrix: jax.Array) -> jax.Array:
    """Of float32 or bfloat16, and of any shape. It has no gradient."""
    transposed: jax.Array = _kernel("transpose", jax.eval_shape(jnp.transpose, matrix))(_in_tasks(matrix))[0]
    return transposed


def c_rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    normed: jax.Array = _rms_norm(_in_tasks(x), weight, jnp.asarray(eps, jnp.float32))
    return normed.reshape(x.shape)


def _rms_norm_forward(x: jax.Array, weight: jax.Array, eps: jax.Array) -> tuple[jax.Array, Any]:
    normed, scales = _kernel("rms_norm", x, jax.ShapeDtypeStruct(x.shape[:2], x.dtype))(x, weight, eps)
    return normed, (x, weight, scales)


def _rms_norm_backward(saved: Any, d_normed: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    parts = jax.ShapeDtypeStruct((len(d_normed), d_normed.shape[-1]), d_normed.dtype)
    d_x, d_weight = _kernel("rms_norm_backward", d_normed, parts)(*saved, d_normed)
    return d_x, d_weight.sum(axis=0), None


_rms_norm = jax.custom_vjp(lambda *inputs: _rms_norm_forward(*inputs)[0])
_rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)


@jax.custom_vjp
def c_rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    tokens = _in_tasks(x.reshape(*x.shape[:2], -1))
    tables = (table.reshape(-1, table.shape[-1]) for table in (cos, sin))
    turned: jax.Array = _kernel("rotate", tokens)(tokens, *tables)[0]
    return turned.reshape(x.shape)


c_rotate.defvjp(
    lambda x, cos, sin: (c_rotate(x, cos, sin), (cos, -sin)),
    lambda back, d_turned: (c_rotate(d_turned, *back), None, None),
)


@jax.custom_vjp
def c_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    inner: jax.Array = _kernel("swiglu", gate)(_in_tasks(gate), up)[0]
    return inner


c_swiglu.defvjp(
    lambda gate, up: (c_swiglu(gate, up), (gate, up)),
    lambda saved, d_inner: tuple(_kernel("swiglu_backward", *saved)(_in_tasks(saved[0]), saved[1], d_inner)),
)
