"""The floats of 8 bits, which XLA is given only to store and to widen.

It rounds to them otherwise than the CPU does. And it moves them by way of float16, which changes some.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.typing import DTypeLike

from ..graph.form import FLOAT8
from ..torch_internals import operators
from . import installed

_DIGITS, _BIAS, _SIGN = 23, 127, 0x80
_TORCH_DTYPE = {jnp.dtype(str(dtype).removeprefix("torch.")): dtype for dtype in FLOAT8}


def is_float8(dtype: DTypeLike | None) -> bool:
    return dtype in _TORCH_DTYPE


def moved(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls a function that only moves the elements of arrays of one dtype, so that it keeps every bit."""
    if not is_float8(arrays[0].dtype):
        return function(*arrays)
    return function(*[x.view(np.uint8) for x in arrays]).view(arrays[0].dtype)


@functools.cache
def _code(number: float, dtype: np.dtype) -> int:
    """The CPU's byte for a number. What an overflow gives depends on the dtype, and on the release of PyTorch."""
    convert = lambda: torch.tensor(number, device="cpu").to(_TORCH_DTYPE[dtype]).view(torch.uint8).item()  # noqa: E731
    return operators.call_on_cpu(convert, (), {})


def narrowed(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds a float32 to the nearest, and a tie to the even one."""
    info, bits = jnp.finfo(dtype), x.view(np.int32)
    size, dropped = bits & 0x7FFFFFFF, _DIGITS - info.nmant
    half = 1 << (dropped - 1)
    if not info.nmant:  # a bare exponent, of which the least stands for 2 ** -127
        is_least = size < half + half // 2 if installed.BARE_EXPONENTS_ARE_NEAREST else size == half
        code = jnp.where(is_least, 0, (jnp.minimum(size, 0xFF << _DIGITS) + half) >> _DIGITS)
        return code.astype(np.uint8).view(dtype)
    normal = ((size + (half - 1) + ((size >> dropped) & 1)) >> dropped) - ((_BIAS - 1 + info.minexp) << info.nmant)
    steps = lax.round(abs(x) * (1 / float(info.smallest_subnormal)), lax.RoundingMethod.TO_NEAREST_EVEN)
    code = jnp.where(abs(x) < float(info.smallest_normal), steps.astype(np.int32), normal)
    code = jnp.where(code > _code(float(info.max), dtype), _code(np.inf, dtype), code)
    code = jnp.where(x != x, _code(np.nan, dtype), code)
    is_negative = (bits < 0) & ((code != 0) | (_code(-0.0, dtype) == _SIGN))
    return jnp.where(is_negative, code | _SIGN, code).astype(np.uint8).view(dtype)
