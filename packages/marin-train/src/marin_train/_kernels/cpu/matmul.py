"""Products of narrow float32 matrices in C. XLA's routines spend much of such a product on getting ready for it."""

import jax

from marin_train._kernels.cpu.library import fits, kernel
from marin_train._kernels.cpu.processor import cpu_flags

_MOST_TOKENS, _MOST_WEIGHTS = 1024, 128 * 512


def is_narrow(x: jax.Array, weight: jax.Array) -> bool:
    """Whether `c_matmul` takes this product and is the faster. With AVX-512, XLA's vectors are twice as long."""
    small = len(x) <= _MOST_TOKENS and weight.size <= _MOST_WEIGHTS and "avx512f" not in cpu_flags()
    return (
        small and weight.ndim == 2 and x.dtype == weight.dtype == "float32" and all(map(fits, x.shape + weight.shape))
    )


@jax.custom_vjp
def c_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """[tokens, inputs] by [inputs, outputs]. All three sizes are multiples of `LANES`."""
    # This raises for sizes that do not match, which C would not notice.
    shape = jax.eval_shape(jax.lax.dot, x, weight)
    result: jax.Array = kernel("matmul.c", "matmul", shape)(x, weight)[0]
    return result


c_matmul.defvjp(
    lambda x, weight: (c_matmul(x, weight), (x, weight)),
    lambda saved, d_result: tuple(kernel("matmul.c", "matmul_backward", *saved)(*saved, d_result)),
)
