"""Random numbers. Each is a hash of the draw's key and the element's logical index, so no capacity can change it."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.typing import DTypeLike

from ...graph import dense_form
from ..checks import ensure
from ..dtypes import cast, is_complex, widened
from ..padded import Extent, Integer, Padded
from ..pointwise import pointwise
from ..rule import Array, Lengths, Scalar, aten, rule
from .creation import like

#: SplitMix64 (Steele, Lea and Flood, 2014): its increment, and the shift and the factor of each round.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
#: A sampler that accepts every second proposal has then failed once in 2**64 times, or was given NaN.
_MOST_PROPOSALS = 64
#: Counts with a smaller mean are found by inversion, in so many steps.
_SMALL_MEAN, _INVERSION_STEPS = 10, 56


def _mixed(z: Array) -> Array:
    for shift, factor in _ROUNDS:
        z = (z ^ (z >> shift)) * np.uint64(factor)
    return z ^ (z >> 31)


def _hashed(key: Scalar, index: Array, lane: Integer = 0) -> Array:
    start = _mixed(cast(key, np.uint64) + cast(lane, np.uint64) * np.uint64(_INCREMENT))
    return _mixed(start + cast(index, np.uint64) * np.uint64(_INCREMENT))


def _bits(key: Scalar, out: Extent, lane: Integer = 0) -> Array:
    """64 bits for each element. A sampler that needs more takes other lanes."""
    return jnp.broadcast_to(_hashed(key, out.flat_positions(), lane), out.capacities)


def _unit(key: Scalar, out: Extent, dtype: DTypeLike, lane: Integer = 0) -> Array:
    """Uniform on [0, 1), in steps that `dtype` can hold."""
    digits = jnp.finfo(dtype).nmant + 1
    whole = (_bits(key, out, lane) >> (64 - digits)).astype(np.int32 if digits < 32 else np.int64)
    return whole.astype(widened(jnp.finfo(dtype).dtype)) * 2.0**-digits


def _open_unit(key: Scalar, out: Extent, dtype: DTypeLike, lane: Integer = 0) -> Array:
    """Uniform on (0, 1)."""
    return jnp.maximum(_unit(key, out, dtype, lane), jnp.finfo(dtype).epsneg / 2)


def _gaussian(key: Scalar, out: Extent, dtype: DTypeLike, lane: Integer = 0) -> Array:
    centred = 2 * _unit(key, out, dtype, lane) - 1 + jnp.finfo(dtype).epsneg
    return math.sqrt(2) * lax.erf_inv(centred)


def _real(out: Extent) -> np.dtype:
    """The dtype that a result, or each part of a complex one, is computed in."""
    return widened(jnp.finfo(out.dtype).dtype)


#: Makes a primitive whose result is like the tensor that is passed as `self=`.
_sampler = rule(forms=like, weight=8)


@_sampler
def uniform(key: Scalar, low: Scalar, high: Scalar, *, out: Extent) -> Array:
    def part(lane: int) -> Array:
        start, end, dtype = cast(low, _real(out)), cast(high, _real(out)), jnp.finfo(out.dtype).dtype
        drawn = (start + _unit(key, out, dtype, lane) * (end - start)).astype(dtype)
        return jnp.where(drawn >= end.astype(dtype), start.astype(dtype), drawn)  # rounding must not reach `high`

    return lax.complex(part(0), part(1)) if is_complex(out.dtype) else part(0)


@_sampler
def normal(key: Scalar, mean: Array, std: Array, *, out: Extent) -> Array:
    drawn = _gaussian(key, out, _real(out))
    if is_complex(out.dtype):
        drawn = lax.complex(drawn, _gaussian(key, out, _real(out), 1)) * math.sqrt(0.5)
    if not isinstance(std, int | float) and std.ndim:
        ensure(std >= 0, RuntimeError, "normal expects all elements of std >= 0.0", over=out)
    return cast(mean, drawn.dtype) + cast(std, drawn.dtype) * drawn


@_sampler
def log_normal(key: Scalar, mean: Scalar, std: Scalar, *, out: Extent) -> Array:
    return jnp.exp(cast(mean, _real(out)) + cast(std, _real(out)) * _gaussian(key, out, _real(out)))


@_sampler
def exponential(key: Scalar, rate: Scalar, *, out: Extent) -> Array:
    return -jnp.log(_open_unit(key, out, _real(out))) / cast(rate, _real(out))


@_sampler
def cauchy(key: Scalar, median: Scalar, sigma: Scalar, *, out: Extent) -> Array:
    return median + sigma * jnp.tan(math.pi * (_open_unit(key, out, np.float64) - 0.5))


@_sampler
def geometric(key: Scalar, p: Scalar, *, out: Extent) -> Array:
    return jnp.ceil(jnp.log(_open_unit(key, out, np.float64)) / jnp.log1p(-cast(p, np.float64)))


@_sampler
def integers(key: Scalar, first: Scalar, last: Scalar, *, out: Extent) -> Array:
    start, end = (cast(cast(bound, np.int64), np.uint64) for bound in (first, last))
    # Where all 2**64 numbers are wanted the count wraps to 0, and XLA's remainder by 0 is the dividend.
    return (start + lax.rem(_bits(key, out), end - start + np.uint64(1))).astype(np.int64)


def is_kept(key: Scalar, index: Array, p: Scalar) -> Array:
    """For the elements at these logical indices: true with probability `p`, to 53 bits."""
    return (_hashed(key, index) >> 11).astype(np.int64) < (cast(p, np.float64) * 2.0**53).astype(np.int64)


def _below(key: Scalar, out: Extent, p: Scalar) -> Array:
    return jnp.broadcast_to(is_kept(key, out.flat_positions(), p), out.capacities)


@_sampler
def coin(key: Scalar, p: Scalar, *, out: Extent) -> Array:
    return _below(key, out, p)


@_sampler
def bernoulli(key: Scalar, p: Array, *, out: Extent) -> Array:
    ensure((p >= 0) & (p <= 1), RuntimeError, "bernoulli expects all probabilities to be in [0, 1]", over=out)
    return _below(key, out, p)


@rule(forms=lambda x: [like(x), like(x, torch.bool)], weight=4)
def dropout(key: Scalar, x: Padded, keep: Scalar, scale: Scalar) -> tuple[Array, Array]:
    kept, dtype = _below(key, x, keep), widened(x.dtype)
    return x.array.astype(dtype) * jnp.where(kept, cast(scale, dtype), 0), kept


@pointwise(aten.native_dropout_backward, masks=["mask"])
def dropout_backward(grad_output: Array, mask: Array, scale: Scalar) -> Array:
    return grad_output * jnp.where(mask, cast(scale, grad_output.dtype), 0)


@rule(forms=like, weight=64)
def permutation(key: Scalar, *, out: Extent) -> Array:
    return jnp.argsort(out.where_real(_bits(key, out), np.uint64(2**64 - 1)))


@rule(forms=lambda weights, count: dense_form(torch.int64, (*weights.sizes[:-1], *count)), weight=16)
def multinomial(key: Scalar, weights: Padded, count: Lengths, replacement: bool, *, out: Extent) -> Array:
    w = weights.filled(0, -1).astype(np.float64)
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    ensure(jnp.isfinite(w) & (w >= 0), RuntimeError, message, over=weights)
    total = w.sum(-1, keepdims=True)
    ensure(total > 0, RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)", over=weights)
    if replacement:
        ends = jnp.cumsum(w, -1)
        # A parallel sum may rise by a rounding error at a weight of 0, which must still never be chosen.
        ends = lax.cummax(jnp.where(w > 0, ends, 0), w.ndim - 1)
        search = jnp.vectorize(jnp.searchsorted, signature="(n),(m)->(m)")
        return search(ends, _open_unit(key, out, np.float64) * ends[..., -1:])
    # A race: each category's arrival time is exponential, with its weight for a rate.
    speeds = weights.where_real(w / total / -jnp.log(_open_unit(key, weights, np.float64)), -1, -1)
    if out.is_one(-1):
        return jnp.argmax(speeds, -1, keepdims=True)
    return lax.top_k(speeds, min(out.capacities[-1], weights.capacities[-1]))[1]


def _first_accepted(propose: Callable[[Integer], tuple[Array, Array]], needed: Array, out: Extent) -> Array:
    """Rejection sampling. `propose` may use a lane and the next, and gives candidates and whether each is accepted."""

    def again(state: tuple[Integer, Array, Array]) -> tuple[Integer, Array, Array]:
        turn, values, pending = state
        candidates, accepted = propose(2 * turn)
        return turn + 1, jnp.where(pending, candidates, values), pending & ~accepted

    pending = jnp.broadcast_to(out.where_real(needed, False), out.capacities)
    start: tuple[Integer, Array, Array] = 1, jnp.zeros(out.capacities, np.float64), pending
    return lax.while_loop(lambda state: (state[0] <= _MOST_PROPOSALS) & state[2].any(), again, start)[1]


def _log_gamma_variate(key: Scalar, alpha: Array, out: Extent) -> Array:
    """Marsaglia and Tsang (2000). The logarithm keeps the tiny values of a small `alpha` apart."""
    alpha = alpha.astype(np.float64)
    d = jnp.where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def propose(lane: Integer) -> tuple[Array, Array]:
        x = _gaussian(key, out, np.float64, lane)
        v = (1 + x / jnp.sqrt(9 * d)) ** 3
        return d * v, jnp.log(_open_unit(key, out, np.float64, lane + 1)) < x * x / 2 + d * (1 - v + jnp.log(v))

    boost = jnp.where(alpha < 1, jnp.log(_open_unit(key, out, np.float64)) / alpha, 0)
    return jnp.log(_first_accepted(propose, jnp.asarray(True), out)) + boost


@rule(forms=like, weight=128)
def gamma(key: Scalar, alpha: Array, *, out: Extent) -> Array:
    return jnp.maximum(jnp.exp(_log_gamma_variate(key, alpha, out)), float(jnp.finfo(out.dtype).tiny))


@pointwise(aten._standard_gamma_grad, weight=128)
def gamma_gradient(alpha: Array, output: Array, *, out: Extent) -> Array:
    # The series runs until every element has converged, which garbage need never do.
    return lax.random_gamma_grad(*(out.where_real(jnp.broadcast_to(x, out.capacities), 1) for x in (alpha, output)))


@rule(forms=like, weight=128)
def dirichlet(key: Scalar, alpha: Array, *, out: Extent) -> Array:
    logs = out.where_real(_log_gamma_variate(key, alpha, out), -np.inf, -1)
    shares, limits = jnp.exp(logs - logs.max(-1, keepdims=True)), jnp.finfo(out.dtype)
    return jnp.clip(shares / shares.sum(-1, keepdims=True), float(limits.tiny), 1 - float(limits.epsneg))


def _count(
    key: Scalar, out: Extent, mean: Array, log_mass: Callable[[Array], Array], hat: tuple[Array, Array, Array, Array]
) -> Array:
    """Inversion for a small mean, and otherwise Hörmann's transformed rejection (1993), whose constants are `hat`."""
    a, b, centre, log_height = hat

    def propose(lane: Integer) -> tuple[Array, Array]:
        u, v = _open_unit(key, out, np.float64, lane) - 0.5, _open_unit(key, out, np.float64, lane + 1)
        edge = 0.5 - abs(u)
        k = jnp.floor((2 * a / edge + b) * u + centre)
        return k, (k >= 0) & (jnp.log(v / (a / edge**2 + b)) + log_height <= log_mass(k))

    def invert(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, rest, found = state
        rest = rest - jnp.exp(log_mass(k))
        return k + 1, rest, found + (rest > 0)

    is_small = mean < _SMALL_MEAN
    start = jnp.zeros((), np.float64), _unit(key, out, np.float64), jnp.zeros(out.capacities, np.float64)
    searching = out.where_real(is_small, False)
    small = lax.while_loop(lambda s: (s[0] < _INVERSION_STEPS) & (searching & (s[1] > 0)).any(), invert, start)[2]
    return jnp.where(is_small, small, _first_accepted(propose, ~is_small, out))


def _times_log(k: Array, p: Array) -> Array:
    return jnp.where(k == 0, 0, k * jnp.log(p))


@rule(forms=like, weight=128)
def poisson(key: Scalar, rate: Array, *, out: Extent) -> Array:
    ensure(rate >= 0, RuntimeError, "invalid Poisson rate, expected rate to be non-negative", over=out)
    rate = rate.astype(np.float64)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    hat = -0.059 + 0.02483 * b, b, rate + 0.43, jnp.log(1.1239 + 1.1328 / (b - 3.4))
    return _count(key, out, rate, lambda k: _times_log(k, rate) - rate - lax.lgamma(k + 1), hat)


@rule(forms=like, weight=128)
def binomial(key: Scalar, count: Array, prob: Array, *, out: Extent) -> Array:
    n, prob = jnp.maximum(count.astype(np.float64), 0), jnp.clip(prob.astype(np.float64), 0, 1)
    p = jnp.minimum(prob, 1 - prob)

    def log_mass(k: Array) -> Array:
        ways = lax.lgamma(n + 1) - lax.lgamma(k + 1) - lax.lgamma(n - k + 1)
        return jnp.where(k <= n, ways + _times_log(k, p) + (n - k) * jnp.log1p(-p), -np.inf)

    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    log_height = jnp.log((2.83 + 5.1 / b) * spread) + log_mass(jnp.floor((n + 1) * p))
    rarer = _count(key, out, n * p, log_mass, (-0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, log_height))
    return jnp.where(prob > 0.5, n - jnp.minimum(rarer, n), jnp.minimum(rarer, n))
