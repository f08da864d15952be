"""Error, gamma and entropy functions."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jax.typing import DTypeLike

from ..dtypes import cast
from ..pointwise import binary, pointwise, unary
from ..rule import Array, Scalar, aten, is_among, out_of_key

#: Past this `erfc` is about to underflow in float64, and a few terms of the asymptotic series are exact.
_ASYMPTOTIC = 25
#: Past this power, XLA's corrections to the series of `zeta` overflow, and the later terms have vanished.
_FIRST_TERM_ALONE = 1e10


def in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """For formulas that would lose too many digits in float32."""
    return lambda *arrays: function(*(cast(array, jnp.float64) for array in arrays))


def _erfcx(x: Array) -> Array:
    terms = [math.prod(0.5 - j for j in range(1, k + 1)) for k in range(9)]
    series = jnp.polyval(jnp.array(terms[::-1]), 1 / (x * x)) / (x * math.sqrt(math.pi))
    return jnp.where(x > _ASYMPTOTIC, series, jnp.exp(x * x) * lax.erfc(x))


def _log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(_erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


def _digamma(x: Array) -> Array:
    pole = jnp.copysign(math.inf, -cast(x, jnp.float32))  # a TPU's float64 has no sign bit to take
    return jnp.where(x == 0, pole, lax.digamma(x))


def _zeta(x: Array, q: Array) -> Array:
    is_pole = (x == 1) | (~(x < 1) & (q <= 0) & (q == jnp.floor(q)))
    # XLA is right for a positive q alone. The terms with a negative base are a difference of two such sums.
    fraction = q - jnp.floor(q)
    starts = jnp.stack([jnp.where(q < 0, fraction, q), 1 - fraction, 1 + abs(q)], -1)
    power, starts = jnp.broadcast_arrays(x[..., None], starts)
    sums = jnp.where(power > _FIRST_TERM_ALONE, starts**-power, lax.zeta(power, starts))
    negative = jnp.where(q < 0, jnp.power(-1.0, x) * (sums[..., 1] - sums[..., 2]), 0)
    is_undefined = (x < 1) | (q == math.inf)
    return jnp.where(is_pole, math.inf, jnp.where(is_undefined, math.nan, sums[..., 0] + negative))


@pointwise(aten.polygamma, constants=out_of_key("n", 0, 1))
def polygamma(n: float, x: Array) -> Array:
    wide = cast(x, jnp.float64)
    if is_among(n, 0):
        return _digamma(wide)
    if not is_among(n, 1):
        power = cast(n + 1, wide.dtype)
        return jnp.where(power % 2, -1, 1) * jnp.exp(lax.lgamma(power)) * _zeta(power, wide)
    rest = _zeta(cast(2, wide.dtype), jnp.where(x < 0.5, 1 - wide, wide))
    return jnp.where(x < 0.5, (math.pi / jnp.sin(math.pi * x)) ** 2 - rest, jnp.where(x == math.inf, 0, rest))


def _incomplete_gamma(function: Callable[..., Array], complete: int) -> Callable[..., Array]:
    """`complete` is the value for an infinite `x`."""

    def incomplete(a: Array, x: Array) -> Array:
        a, x = jnp.broadcast_arrays(a, x)
        is_full, is_empty = (a == 0) | (x == math.inf), (x == 0) | (a == math.inf)
        is_usual = ~(is_full | is_empty)
        usual = function(jnp.where(is_usual, a, 1), jnp.where(is_usual, x, 1))
        limit = jnp.where(is_full, complete, 1 - complete)
        is_undefined = ~((a >= 0) & (x >= 0)) | (is_full & is_empty)
        return jnp.where(is_undefined, math.nan, jnp.where(is_usual, usual, limit))

    return in_float64(incomplete)


def _times_logarithm(logarithm: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda x, y: jnp.where((x == 0) & ~jnp.isnan(y), 0, x * logarithm(y))


def _ends(eps: Scalar | None, dtype: DTypeLike) -> tuple[Array, Array]:
    """The interval that `logit` clamps to. A negative `eps` stands for none."""
    eps = cast(-1 if eps is None else eps, dtype)
    return jnp.where(eps < 0, -math.inf, eps), jnp.where(eps < 0, math.inf, 1 - eps)


@pointwise(aten.logit)
def logit(x: Array, eps: Scalar) -> Array:
    low, high = _ends(eps, x.dtype)
    x = jnp.where(x < low, low, jnp.where(x > high, high, x))
    return jnp.log(x / (1 - x))


@pointwise(aten.logit_backward)
def logit_backward(grad: Array, x: Array, eps: Scalar) -> Array:
    low, high = _ends(eps, x.dtype)
    return jnp.where((x < low) | (x > high), 0, jnp.where((x < 0) | (x > 1), math.nan, grad / (x * (1 - x))))


unary(
    {
        aten.erf: lax.erf,
        aten.erfc: lax.erfc,
        aten.erfinv: lax.erf_inv,
        aten.special_erfcx: in_float64(_erfcx),
        aten.special_log_ndtr: in_float64(_log_ndtr),
        aten.special_ndtri: special.ndtri,
        aten.special_entr: special.entr,
        aten.lgamma: in_float64(lax.lgamma),
        aten.digamma: in_float64(_digamma),
    }
)
binary(
    {
        aten.special_zeta: in_float64(_zeta),
        aten.igamma: _incomplete_gamma(lax.igamma, complete=1),
        aten.igammac: _incomplete_gamma(lax.igammac, complete=0),
        aten.xlogy: _times_logarithm(jnp.log),
        aten.special_xlog1py: _times_logarithm(jnp.log1p),
    }
)
