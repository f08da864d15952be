"""Elementary functions of one argument: signs, rounding, roots, exponentials and trigonometry."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from ...graph import Form, Number
from .. import installed
from ..backend import target
from ..dtypes import cast, is_complex, is_inexact
from ..padded import Extent
from ..pointwise import broadcast_twice, pointwise, quotient, square_root, unary
from ..rule import Array, Scalar, aten


def _sign(x: Array) -> Array:
    if is_complex(x.dtype):
        return jnp.sign(x)
    return cast(x > 0, jnp.int8) - cast(x < 0, jnp.int8)  # 0 for NaN


def _angle(x: Array) -> Array:
    if is_complex(x.dtype):
        return jnp.angle(x)
    # A TPU's float64 has no sign bit to take.
    is_negative = jnp.signbit(cast(x, jnp.float32)) if installed.ANGLE_FOLLOWS_THE_SIGN_BIT else x < 0
    return jnp.where(jnp.isnan(x), x, cast(is_negative, x.dtype) * math.pi)


def _logarithm(base: int) -> Callable[[Array], Array]:
    """Exact at the powers of `base`, since its result is so often rounded up or down."""

    def logarithm(x: Array) -> Array:
        y = jnp.log(x) / math.log(base)
        if is_complex(x.dtype):
            return y
        whole = jnp.round(y)  # a denormal number has too few digits to count as the power that rounds to it
        return jnp.where((jnp.power(float(base), whole) == x) & (abs(y - whole) < 1e-3), whole, y)

    return logarithm


def _log1p(x: Array) -> Array:
    """XLA uses its series too far below 0, where that loses seven of a double's bits."""
    return jnp.where(x < -0.25, jnp.log(1 + x), jnp.log1p(x)) if x.dtype == jnp.float64 else jnp.log1p(x)


def _atanh(x: Array) -> Array:
    return (_log1p(x) - _log1p(-x)) / 2 if x.dtype == jnp.float64 else jnp.arctanh(x)


def _sinc(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.sin(math.pi * x) / (math.pi * x))


def _power_of_ten(decimals: int | None = None, **_: Form) -> dict[str, Number | bool]:
    """The host works it out, since XLA's powers need not be exact."""
    return {"scale": Number(float(f"1e{abs(decimals)}")), "is_coarse": decimals < 0} if decimals else {}


@pointwise(aten.round, unused=["decimals"], constants=_power_of_ten)
def round_(x: Array, scale: Scalar | None = None, is_coarse: bool = False) -> Array:
    if scale is None:
        return jnp.round(x) if is_inexact(x.dtype) else x
    scale = cast(scale, x.dtype)
    return jnp.round(quotient(x, scale)) * scale if is_coarse else quotient(jnp.round(x * scale), scale)


@pointwise(aten.nan_to_num, widen=False)
def nan_to_num(x: Array, nan: Scalar, posinf: Scalar, neginf: Scalar, *, out: Extent) -> Array:
    def finite(part: Array) -> Array:
        largest = float(jnp.finfo(out.dtype).max)
        cases = jnp.isnan(part), part == math.inf, part == -math.inf
        for case, given, default in zip(cases, (nan, posinf, neginf), (0.0, largest, -largest)):
            part = jnp.where(case, cast(default if given is None else given, part.dtype), part)
        return part

    return (
        lax.complex(finite(x.real), finite(x.imag)) if is_complex(x.dtype) else finite(x) if is_inexact(x.dtype) else x
    )


@pointwise(aten.frexp.Tensor, sizes=broadcast_twice)
def frexp(x: Array) -> tuple[Array, Array]:
    """Arithmetic would flush a denormal, which is its own bits as a whole number, times a power of two."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}"))
    units = bits & jnp.iinfo(bits.dtype).max
    is_denormal = (units > 0) & (units >> info.nmant == 0)
    mantissa, exponent = jnp.frexp(jnp.where(is_denormal, cast(jnp.sign(bits) * units, x.dtype), x))
    return mantissa, exponent + jnp.where(is_denormal, info.minexp - info.nmant, 0)


unary(
    {
        aten.reciprocal: lambda x: target().correctly_rounded(jnp.reciprocal, x),
        aten.sqrt: square_root,
        aten.rsqrt: lax.rsqrt,
        aten.exp: jnp.exp,
        aten.exp2: lambda x: jnp.power(2.0, x),  # `jnp.exp2` is not exact at whole numbers
        aten.expm1: jnp.expm1,
        aten.log: jnp.log,
        aten.log2: _logarithm(2),
        aten.log10: _logarithm(10),
        aten.log1p: _log1p,
        aten.sin: jnp.sin,
        aten.cos: jnp.cos,
        aten.tan: jnp.tan,
        aten.sinc: _sinc,
        aten.asin: jnp.arcsin,
        aten.acos: jnp.arccos,
        aten.atan: jnp.arctan,
        aten.sinh: jnp.sinh,
        aten.cosh: jnp.cosh,
        aten.tanh: jnp.tanh,
        aten.asinh: jnp.arcsinh,
        aten.acosh: jnp.arccosh,
        aten.atanh: _atanh,
        aten.sigmoid: lax.logistic,
        aten.deg2rad: jnp.deg2rad,
        aten.rad2deg: jnp.rad2deg,
        aten.angle: _angle,
        aten.floor: jnp.floor,
        aten.ceil: jnp.ceil,
        aten.trunc: jnp.trunc,
        aten.frac: lambda x: x - jnp.trunc(x),
    }
)
unary(
    {
        aten.abs: jnp.abs,
        aten.neg: jnp.negative,
        aten.sign: _sign,
        aten.sgn: _sign,
        aten.signbit: jnp.signbit,
        aten._conj_physical: jnp.conj,
        aten.isnan: jnp.isnan,
        aten.isinf: jnp.isinf,
        aten.isposinf: jnp.isposinf,
        aten.isneginf: jnp.isneginf,
        aten.bitwise_not: jnp.invert,
    },
    widen=False,
)
unary({aten.logical_not: jnp.logical_not}, masks=["x"])
