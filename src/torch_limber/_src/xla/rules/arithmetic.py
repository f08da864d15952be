"""Elementwise arithmetic, comparison and logic."""

import math

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from .. import installed
from ..checks import ensure
from ..dtypes import cast, highest, is_complex, is_inexact, lowest
from ..padded import Extent
from ..pointwise import binary, broadcast_sizes, pointwise, quotient, rounded, square_root
from ..rule import Array, Scalar, aten, is_among, rule


def scaled(x: Array, factor: Scalar) -> Array:
    return x if is_among(factor, 1) else x * cast(factor, x.dtype)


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


def _floored(a: Array, b: Array) -> Array:
    if not is_inexact(a.dtype):
        return a // b
    rest, plain = jnp.fmod(a, b), quotient(a, b)
    whole = jnp.round(quotient(a - rest, b)) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return jnp.where(b == 0, plain, jnp.where(whole == 0, jnp.copysign(0, plain), whole))


@pointwise(aten.div)
def div(a: Array, b: Array, rounding_mode: str | None = None, *, out: Extent) -> Array:
    if rounding_mode is None:
        return quotient(a, b)
    _nonzero_divisor(b, out)
    if rounding_mode == "floor":
        return _floored(a, b)
    if not is_inexact(a.dtype):
        return lax.div(*jnp.broadcast_arrays(a, b))
    return jnp.trunc(rounded(quotient(a, b), out.dtype) if b.size > 1 else quotient(a, b))


@pointwise(aten.floor_divide)
def floor_divide(a: Array, b: Array, *, out: Extent) -> Array:
    _nonzero_divisor(b, out)
    return _floored(a, b)


@pointwise(aten.remainder, widen=False)
def remainder(a: Array, b: Array, *, out: Extent) -> Array:
    _nonzero_divisor(b, out)
    return jnp.remainder(a, b)


@pointwise(aten.fmod, widen=False)
def fmod(a: Array, b: Array, *, out: Extent) -> Array:
    _nonzero_divisor(b, out)
    return jnp.fmod(a, b)


def _integer_power(base: Array, exponent: Array) -> Array:
    """By squaring, so that it wraps as the CPU's does. `jnp.power` looks at only six bits of the exponent."""

    def square(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, factor, bits = state
        return jnp.where(bits & 1, result * factor, result), factor * factor, bits >> 1

    base, exponent = jnp.broadcast_arrays(base, exponent)
    start = jnp.ones_like(base), base, jnp.where(exponent < 0, exponent & 1, exponent)
    result = lax.while_loop(lambda state: jnp.any(state[2] != 0), square, start)[0]
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, result)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype == bool:
        return base | ~exponent
    return jnp.power(base, exponent) if is_inexact(base.dtype) else _integer_power(base, exponent)


@pointwise(aten.pow.Tensor_Scalar)
def power(x: Array, exponent: Scalar) -> Array:
    if is_among(exponent, -2, -1, 0, 1, 2, 3) and x.dtype != bool:
        return lax.integer_pow(x, int(exponent))
    if is_among(exponent, 0.5, -0.5):
        return square_root(x) if exponent > 0 else lax.rsqrt(x)
    general = _power(x, cast(exponent, x.dtype))
    if isinstance(exponent, int | float | complex) or not jnp.issubdtype(x.dtype, jnp.floating):
        return general
    # An exponent that changes may come to a half, and the root of -inf or of -0.0 is not their power.
    return jnp.where(exponent == 0.5, square_root(x), jnp.where(exponent == -0.5, lax.rsqrt(x), general))


@pointwise(aten.addcmul)
def addcmul(x: Array, a: Array, b: Array, value: Scalar) -> Array:
    return x + scaled(a, value) * b


@pointwise(aten.addcdiv)
def addcdiv(x: Array, a: Array, b: Array, value: Scalar) -> Array:
    return x + scaled(a, value) / b


@pointwise(aten.lerp)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    near_start = abs(weight) < 0.5
    return jnp.where(near_start, start, end) + jnp.where(near_start, weight, weight - 1) * (end - start)


def _clamped(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


@pointwise(aten.clamp.Tensor, aten.clamp_min.Tensor, aten.clamp_max.Tensor, widen=False)
def clamp(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    return _clamped(x, min, max)


def _bound(number: Scalar | None, dtype: DTypeLike) -> Array | None:
    if number is None:
        return None
    if installed.BOUNDS_SATURATE and jnp.issubdtype(dtype, jnp.integer):
        low, high = int(lowest(dtype)), min(int(highest(dtype)), int(highest(jnp.int64)))
        is_known = isinstance(number, int | float)
        number = min(max(number, low), high) if is_known else jnp.clip(cast(number, jnp.int64), low, high)
    return cast(number, dtype)


@pointwise(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default, aten.hardtanh, widen=False)
def clamp_to_numbers(x: Array, min: Scalar | None = None, max: Scalar | None = None) -> Array:
    return _clamped(x, _bound(min, x.dtype), _bound(max, x.dtype))


@pointwise(aten.where.self, masks=["condition"], widen=False)
def where(condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(condition, a, b)


@pointwise(aten.masked_fill.Scalar, masks=["mask"], widen=False)
def masked_fill(x: Array, mask: Array, value: Array) -> Array:
    return jnp.where(mask, value, x)


@rule(aten.masked_fill.Tensor, sizes=broadcast_sizes)
def masked_fill_from_tensor(x: Array, mask: Array, value: Array) -> Array:
    converted = cast(value, x.dtype)
    if x.dtype != bool and jnp.promote_types(value.dtype, x.dtype) != x.dtype:
        if is_inexact(x.dtype):
            fits = jnp.isfinite(converted) | ~jnp.isfinite(value)
        else:  # an unsigned dtype takes a negative number too, and wraps it
            limits, real = jnp.iinfo(x.dtype), cast(value, jnp.float64)
            fits = (real >= float(limits.min or -limits.max)) & (real <= float(limits.max))
        fits &= is_complex(x.dtype) or value.imag == 0
        ensure(fits, RuntimeError, f"value cannot be converted to type {x.dtype} without overflow")
    return jnp.where(mask, converted, x)


def log_add_exp(a: Array, b: Array) -> Array:
    if not is_complex(a.dtype):
        return jnp.logaddexp(a, b)
    # The CPU leaves the angle near that of the larger term, and does not bring it back to the principal branch.
    low, high = jnp.where(a.real < b.real, a, b), jnp.where(a.real < b.real, b, a)
    return jnp.where(low.real == -math.inf, high, high + jnp.log1p(jnp.exp(low - high)))


def _gcd(a: Array, b: Array) -> Array:
    def step(pair: tuple[Array, ...]) -> tuple[Array, ...]:
        small, large = pair
        return jnp.where(small == 0, 0, lax.rem(large, small)), jnp.where(small == 0, large, small)

    return lax.while_loop(lambda pair: jnp.any(pair[0] != 0), step, tuple(jnp.broadcast_arrays(abs(a), abs(b))))[1]


def _lcm(a: Array, b: Array) -> Array:
    common = _gcd(a, b)
    return jnp.where(common == 0, 0, abs(a // common * b))


binary(
    {
        aten.mul: jnp.multiply,
        aten.pow.Tensor_Tensor: _power,
        aten.pow.Scalar: _power,
        aten.atan2: jnp.arctan2,
        aten.hypot: jnp.hypot,
        aten.logaddexp: log_add_exp,
        aten.logaddexp2: jnp.logaddexp2,
        aten.complex: lambda real, imag: lax.complex(*jnp.broadcast_arrays(real.real, imag.real)),
        aten.polar: lambda r, angle: lax.complex(r.real * jnp.cos(angle.real), r.real * jnp.sin(angle.real)),
        aten.gcd: _gcd,
        aten.lcm: _lcm,
        aten.eq: jnp.equal,
        aten.ne: jnp.not_equal,
        aten.lt: jnp.less,
        aten.le: jnp.less_equal,
        aten.gt: jnp.greater,
        aten.ge: jnp.greater_equal,
        aten.bitwise_and: jnp.bitwise_and,
        aten.bitwise_or: jnp.bitwise_or,
        aten.bitwise_xor: jnp.bitwise_xor,
        aten.bitwise_left_shift: jnp.left_shift,
        aten.bitwise_right_shift: jnp.right_shift,
        aten.__lshift__: jnp.left_shift,
        aten.__rshift__: jnp.right_shift,
    }
)
binary(
    {
        aten.maximum: jnp.maximum,
        aten.minimum: jnp.minimum,
        aten.fmax: jnp.fmax,
        aten.fmin: jnp.fmin,
        aten.copysign: jnp.copysign,
        aten.nextafter: jnp.nextafter,
        aten.heaviside: lambda x, at_zero: jnp.where(x == 0, at_zero, x > 0),
    },
    widen=False,
)
binary(
    {aten.logical_and: jnp.logical_and, aten.logical_or: jnp.logical_or, aten.logical_xor: jnp.logical_xor},
    masks=["a", "b"],
)
