"""PyTorch's dtypes and conversions, in JAX's terms."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ..graph.form import DTYPES, FLOAT8
from . import float8

JAX_DTYPE: dict[torch.dtype, np.dtype] = {dtype: jnp.dtype(str(dtype).removeprefix("torch.")) for dtype in DTYPES}
#: The dtypes that PyTorch hands to NumPy only as integers of the same width.
NOT_IN_NUMPY = {torch.bfloat16: torch.int16} | dict.fromkeys(FLOAT8, torch.uint8)


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def widened(dtype: DTypeLike) -> np.dtype:
    """The dtype that arithmetic runs in: float32 for the narrower floats."""
    return np.dtype(np.float32) if is_float(dtype) and np.dtype(dtype).itemsize < 4 else np.dtype(dtype)


def lowest(dtype: DTypeLike) -> float:
    return False if dtype == np.bool_ else -np.inf if is_inexact(dtype) else np.iinfo(dtype).min


def highest(dtype: DTypeLike) -> float:
    return True if dtype == np.bool_ else np.inf if is_inexact(dtype) else np.iinfo(dtype).max


def cast(x: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Converts an array or a number as the CPU does: integers wrap, and a real dtype drops an imaginary part."""
    dtype = np.dtype(dtype)
    if float8.is_float8(dtype) and getattr(x, "dtype", None) != dtype:
        return float8.narrowed(cast(x, jnp.float32), dtype)
    if isinstance(x, int | float | complex):
        x = np.asarray(x)
        with np.errstate(all="ignore"):
            if is_inexact(dtype) and (is_complex(dtype) or x.dtype.kind != "c"):
                return jnp.asarray(x.astype(dtype))
    if dtype == np.bool_ and x.dtype != np.bool_:
        return jnp.not_equal(x, 0)
    if is_complex(x.dtype) and not is_complex(dtype):
        x = x.real
    if is_float(x.dtype) and jnp.issubdtype(dtype, jnp.integer) and np.dtype(dtype).itemsize < 4:
        x = lax.convert_element_type(x, jnp.int32)  # XLA would saturate
    return lax.convert_element_type(x, dtype)


def weakly_typed(scalar: jax.Array | float) -> jax.Array | float:
    """A traced scalar that promotes as a Python number does."""
    if isinstance(scalar, int | float):
        return scalar
    return lax.full_like(0.0 if is_float(scalar.dtype) else 0, scalar)
