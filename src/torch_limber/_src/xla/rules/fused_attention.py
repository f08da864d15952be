"""Long attention through the target's own kernel, which takes neither a mask nor dropout."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..backend import target
from ..padded import Padded, refit
from ..rule import Array, Scalar
from .scores import scale_for

#: The kernels take whole blocks.
_BLOCK = 128


def _in_blocks(x: Padded) -> Array:
    return refit(x.filled(0, along=2), (*x.capacities[:2], _length(x), x.capacities[3]))


def _length(x: Padded) -> int:
    return math.ceil(x.capacities[2] / _BLOCK) * _BLOCK


def _segments(x: Padded) -> Array:
    """A query sees the keys of its own segment, and the padding is one of its own."""
    return (lax.broadcasted_iota(np.int32, (x.capacities[0], _length(x)), 1) >= x.sizes[2]).astype(np.int32)


def kernel_for(query: Padded, key: Padded, is_causal: bool, scale: Scalar | None) -> Callable[..., Array] | None:
    """A function of the query, the key and the value in whole blocks, if the target has a kernel for them."""
    factor = scale_for(query, scale)
    if query.is_padded(3) or not isinstance(factor, int | float):
        return None
    queries, keys = query.sizes[2], key.sizes[2]
    is_square = queries is keys or (isinstance(queries, int) and isinstance(keys, int) and queries == keys)
    attend = target().fused_attention(query.dtype, is_square, query.capacities[3])
    if attend is None:
        return None
    segments, group = (_segments(query), _segments(key)), query.capacities[1] // key.capacities[1]
    return lambda q, k, v: attend((q, jnp.repeat(k, group, 1), jnp.repeat(v, group, 1)), segments, is_causal, factor)


def result(kernel: Callable[..., Array], *inputs: Padded) -> Array:
    arrays = list(map(_in_blocks, inputs))
    with jax.enable_x64(False):  # the kernels are written for JAX's default types
        return kernel(*arrays)


def gradients(kernel: Callable[..., Array], grad: Padded, *inputs: Padded) -> list[Array]:
    g, *arrays = map(_in_blocks, (grad, *inputs))
    with jax.enable_x64(False):
        return list(jax.vjp(kernel, *arrays)[1](g))
