"""Orthogonal polynomials, whose degree is a tensor too."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from ...torch_internals.operators import Packet
from ..dtypes import cast
from ..padded import Extent
from ..pointwise import pointwise
from ..rule import Array, aten

#: The degree past which the CPU gives up on a Hermite polynomial, by the bytes in an element.
_HERMITE_LIMITS = {4: 128, 8: 512}
#: Above this degree a Chebyshev polynomial is a cosine and a sine, where that is real.
_LOW_DEGREE = 8


def _recurrence(first: Array, step: Callable[..., Array], n: Array, out: Extent) -> Array:
    """The polynomial of degree `n`, given that of degree 1, and a step from those of degrees `k - 1` and `k`."""
    first, n = jnp.broadcast_arrays(first, out.where_real(jnp.trunc(n), 0))

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
        k, _, current = state
        return (k < n) & ~jnp.isnan(current)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, previous, current = state
        following = step(cast(k, first.dtype), previous, current)
        return k + 1, current, jnp.where(is_unfinished(state), following, current)

    start = cast(1, jnp.int64), jnp.ones_like(first), first
    last = lax.while_loop(lambda state: jnp.any(is_unfinished(state)), advance, start)[2]
    return jnp.where(n > 0, last, n == 0)


def _chebyshev(op: Packet, first: Callable[[Array], Array], is_shifted: bool) -> None:
    @pointwise(op)
    def chebyshev(x: Array, n: Array, *, out: Extent) -> Array:
        x, n = 2 * x - 1 if is_shifted else x, jnp.trunc(n)
        is_wave = (abs(x) <= 1) & (n > _LOW_DEGREE)
        angle = jnp.arccos(cast(x, jnp.float64))
        ratio = jnp.where(abs(x) == 1, n * x ** (n - 1), jnp.sin(n * angle) / jnp.sin(angle))
        rest = _recurrence(first(x), lambda _, p, q: 2 * x * q - p, jnp.where(is_wave, 0, n), out)
        return jnp.where(is_wave, jnp.cos(n * angle) + (first(x) - x) * ratio, rest)


_KINDS = {"t": lambda x: x, "u": lambda x: 2 * x, "v": lambda x: 2 * x - 1, "w": lambda x: 2 * x + 1}
for _kind, _first in _KINDS.items():
    _chebyshev(getattr(aten, f"special_chebyshev_polynomial_{_kind}"), _first, is_shifted=False)
    _chebyshev(getattr(aten, f"special_shifted_chebyshev_polynomial_{_kind}"), _first, is_shifted=True)


def _hermite(op: Packet, scale: int) -> None:
    @pointwise(op)
    def hermite(x: Array, n: Array, *, out: Extent) -> Array:
        is_too_high = jnp.trunc(n) > _HERMITE_LIMITS[x.dtype.itemsize]
        value = _recurrence(scale * x, lambda k, p, q: scale * (x * q - k * p), jnp.where(is_too_high, 0, n), out)
        return jnp.where(is_too_high, math.nan, value)


_hermite(aten.special_hermite_polynomial_h, scale=2)
_hermite(aten.special_hermite_polynomial_he, scale=1)


@pointwise(aten.special_laguerre_polynomial_l)
def laguerre(x: Array, n: Array, *, out: Extent) -> Array:
    return _recurrence(1 - x, lambda k, p, q: ((2 * k + (1 - x)) * q - k * p) / (k + 1), n, out)


@pointwise(aten.special_legendre_polynomial_p)
def legendre(x: Array, n: Array, *, out: Extent) -> Array:
    return _recurrence(x, lambda k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1), n, out)
