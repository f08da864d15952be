"""What differs on a GPU and on a TPU."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from .attention_kernels import Cudnn, Mosaic
from .dtypes import cast
from .guards import rounded
from .plan import Plan
from .target import AttentionKernel, Options, Target, dot

#: A scatter then takes thirty times as long.
_REPRODUCIBLE: Options = {
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,
}
#: XLA may write a smaller product as a loop of its own, which would round each term.
_LEAST_FOR_CUBLAS = 64


class Gpu(Target):
    has_races, has_cheap_loops = True, False

    def compile_options(self, plan: Plan | None = None) -> Options:
        """Tuning Triton's kernels takes seconds for each product, and gains a tenth on cuBLAS at best."""
        options = super().compile_options() | {"xla_gpu_enable_triton_gemm": False}
        return options | _REPRODUCIBLE if torch.are_deterministic_algorithms_enabled() else options

    def correctly_rounded(self, function: Callable[..., Array], *operands: Array) -> Array:
        return by_way_of_float64(function, *operands)

    def times_weight(self, x: Array, weight: Array, axis: int, is_final: bool = False) -> Array:
        return _by_cublas(x, weight, 1, axis, is_final)

    def outer_sums(self, a: Array, b: Array, is_final: bool = False) -> Array:
        return _by_cublas(a, b, 0, 0, is_final)


class Cuda(Gpu):
    """From Ampere on, as cuDNN's attention needs."""

    def attention_kernel(self, dtype: np.dtype, width: int, has_mask: bool) -> AttentionKernel | None:
        return Cudnn() if dtype.name in ("bfloat16", "float16") and width % 8 == 0 and width <= 128 else None


class Tpu(Target):
    def attention_kernel(self, dtype: np.dtype, width: int, has_mask: bool) -> AttentionKernel | None:
        return Mosaic() if dtype.name == "bfloat16" and width in (64, 128, 256) and not has_mask else None


def by_way_of_float64(function: Callable[..., Array], *operands: Array) -> Array:
    """XLA asks a GPU for float32 quotients and roots that may be two bits off, so that `x / x` need not be 1.

    A second rounding from float64 does no harm to these functions. LLVM knows that too, and must not see the widening.
    """
    if operands[0].dtype != jnp.float32:
        return function(*operands)
    return cast(function(*(rounded(cast(x, jnp.float64)) for x in operands)), jnp.float32)


def _by_cublas(a: Array, b: Array, axis_a: int, axis_b: int, is_final: bool) -> Array:
    """cuBLAS adds up in float32, and rounds as it writes. The barrier keeps a later sum from going in before that."""
    if not is_final or a.dtype.itemsize != 2 or min(*a.shape, *b.shape) < _LEAST_FOR_CUBLAS:
        return dot(a, b, axis_a, axis_b)
    return lax.optimization_barrier(lax.dot_general(a, b, (([axis_a], [axis_b]), ([], []))))
