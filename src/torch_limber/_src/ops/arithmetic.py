"""Elementwise arithmetic, comparison and logic."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from .checks import ensure
from .dtypes import cast, is_inexact
from .elementwise import pointwise
from .padded import Extent
from .rule import Array, Scalar, aten


def scaled(x: Array, factor: Any) -> Array:
    return x if isinstance(factor, int | float) and factor == 1 else x * cast(factor, x.dtype)


@pointwise(aten.add)
def add(a: Array, b: Array, alpha: Scalar) -> Array:
    return a + scaled(b, alpha)


@pointwise(aten.sub)
def sub(a: Array, b: Array, alpha: Scalar) -> Array:
    return a - scaled(b, alpha)


@pointwise(aten.rsub)
def rsub(a: Array, b: Array, alpha: Scalar) -> Array:
    return b - scaled(a, alpha)


def _nonzero_divisor(b: Array, out: Extent) -> None:
    if not is_inexact(b.dtype):
        ensure(b != 0, RuntimeError, "ZeroDivisionError", over=out)


@pointwise(aten.div)
def div(a: Array, b: Array, rounding_mode: str | None = None, *, out: Extent) -> Array:
    if rounding_mode is None:
        return a / b
    _nonzero_divisor(b, out)
    if not is_inexact(a.dtype):
        return a // b if rounding_mode == "floor" else lax.div(*jnp.broadcast_arrays(a, b))
    return jnp.where(b == 0, a / b, a // b) if rounding_mode == "floor" else jnp.trunc(a / b)


@pointwise(aten.floor_divide)
def floor_divide(a: Array, b: Array, *, out: Extent) -> Array:
    _nonzero_divisor(b, out)
    return jnp.where(b == 0, a / b, a // b) if is_inexact(a.dtype) else a // b


@pointwise(aten.remainder)
def remainder(a: Array, b: Array, *, out: Extent) -> Array:
    _nonzero_divisor(b, out)
    return jnp.remainder(a, b)


@pointwise(aten.fmod)
def fmod(a: Array, b: Array, *, out: Extent) -> Array:
    _nonzero_divisor(b, out)
    return jnp.fmod(a, b)


@pointwise(aten.pow.Tensor_Scalar)
def power(x: Array, exponent: Scalar) -> Array:
    if isinstance(exponent, int | float) and exponent in (-2, -1, 2, 3):
        return lax.integer_pow(x, int(exponent))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    return jnp.power(x, cast(exponent, x.dtype))


@pointwise(aten.addcmul)
def addcmul(x: Array, a: Array, b: Array, value: Scalar) -> Array:
    return x + scaled(a, value) * b


@pointwise(aten.addcdiv)
def addcdiv(x: Array, a: Array, b: Array, value: Scalar) -> Array:
    return x + scaled(a, value) / b


@pointwise(aten.lerp)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    return jnp.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@pointwise(aten.clamp, aten.clamp_min, aten.clamp_max)
def clamp(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    x = x if min is None else jnp.maximum(x, min)
    return x if max is None else jnp.minimum(x, max)


@pointwise(aten.where.self, masks=["condition"])
def where(condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(condition, a, b)


@pointwise(aten.masked_fill, masks=["mask"])
def masked_fill(x: Array, mask: Array, value: Array) -> Array:
    return jnp.where(mask, value, x)


def _unary(op: Any, function: Any) -> None:
    pointwise(op)(lambda x: function(x))


def _binary(op: Any, function: Any, **options: Any) -> None:
    pointwise(op, **options)(lambda a, b: function(a, b))


for _op, _function in {
    aten.abs: jnp.abs,
    aten.neg: jnp.negative,
    aten.reciprocal: jnp.reciprocal,
    aten.sqrt: jnp.sqrt,
    aten.rsqrt: lax.rsqrt,
    aten.exp: jnp.exp,
    aten.log: jnp.log,
    aten.log1p: jnp.log1p,
    aten.sin: jnp.sin,
    aten.cos: jnp.cos,
    aten.tanh: jnp.tanh,
    aten.sigmoid: lax.logistic,
    aten.floor: jnp.floor,
    aten.ceil: jnp.ceil,
    aten.isnan: jnp.isnan,
    aten.bitwise_not: jnp.invert,
}.items():
    _unary(_op, _function)

for _op, _function in {
    aten.mul: jnp.multiply,
    aten.maximum: jnp.maximum,
    aten.minimum: jnp.minimum,
    aten.eq: jnp.equal,
    aten.ne: jnp.not_equal,
    aten.lt: jnp.less,
    aten.le: jnp.less_equal,
    aten.gt: jnp.greater,
    aten.ge: jnp.greater_equal,
    aten.bitwise_and: jnp.bitwise_and,
    aten.bitwise_or: jnp.bitwise_or,
    aten.bitwise_xor: jnp.bitwise_xor,
}.items():
    _binary(_op, _function)

pointwise(aten.logical_not, masks=["x"])(lambda x: ~x)
_binary(aten.logical_and, jnp.logical_and, masks=["a", "b"])
_binary(aten.logical_or, jnp.logical_or, masks=["a", "b"])
_binary(aten.logical_xor, jnp.logical_xor, masks=["a", "b"])
