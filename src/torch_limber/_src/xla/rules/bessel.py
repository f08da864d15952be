"""Bessel and Airy functions, from their power series near 0 and from one integral elsewhere."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..pointwise import unary
from ..rule import Array, aten
from .special import in_float64

#: Up to here the series are used. On each side, this many terms or nodes give all the digits of a float64.
_NEAR, _TERMS, _NODES = 3, 20, 32


def _series(coefficients: Sequence[float], x: Array) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients), 0 * x)


def _scaled_k(order: float, z: Array) -> Array:
    """`exp(z) * K(z)`, off the negative axis, by Gauss-Laguerre quadrature of its Laplace integral (DLMF 10.32.8)."""
    power, k = order - 0.5, np.arange(_NODES)
    jacobi = np.diag(2 * k + power + 1) + np.diag(np.sqrt(k[1:] * (k[1:] + power)), -1)
    nodes, vectors = np.linalg.eigh(jacobi)
    return jnp.sqrt(math.pi / (2 * z)) * jnp.sum(vectors[0] ** 2 * (1 + nodes / (2 * z[..., None])) ** power, -1)


def _near_zero(order: int, x: Array, sign: int) -> tuple[Array, Array]:
    """J and `pi / 2 * Y`, or for a positive sign I and `(-1) ** (order + 1) * K` (DLMF 10.8.1 and 10.31.1)."""
    digammas = [sum(1 / j for j in range(1, k + 1)) - np.euler_gamma for k in range(_TERMS + 1)]
    plain = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    weighted = [c * (digammas[k] + digammas[k + order]) / 2 for k, c in enumerate(plain)]
    first, rest = ((x / 2) ** order * _series(terms, sign * x * x / 4) for terms in (plain, weighted))
    second = jnp.log(x / 2) * first - rest
    return first, jnp.where(x == 0, sign * math.inf, sign / x + second) if order else second


def _hankel(order: int, x: Array) -> Array:
    """`J + iY`, far from 0."""
    return 2 / math.pi * 1j ** -(order + 1) * lax.complex(jnp.cos(x), jnp.sin(x)) * _scaled_k(order, -1j * x)


def _j(order: int, x: Array) -> Array:
    return jnp.where(abs(x) < _NEAR, _near_zero(order, x, -1)[0], jnp.sign(x) ** order * _hankel(order, abs(x)).real)


def _y(order: int, x: Array) -> Array:
    return jnp.where(x < _NEAR, 2 / math.pi * _near_zero(order, x, -1)[1], _hankel(order, x).imag)


def _k(order: int, is_scaled: bool, x: Array) -> Array:
    near, far = (-1) ** (order + 1) * _near_zero(order, x, 1)[1], _scaled_k(order, x)
    return jnp.where(x < _NEAR, near * jnp.exp(x) if is_scaled else near, far if is_scaled else far * jnp.exp(-x))


def _airy(x: Array) -> Array:
    even, odd = ([1 / math.prod(3 * j * (3 * j + s) for j in range(1, k + 1)) for k in range(_TERMS)] for s in (-1, 1))
    near = _series(even, x**3) / (3 ** (2 / 3) * math.gamma(2 / 3))
    near -= x * _series(odd, x**3) / (3 ** (1 / 3) * math.gamma(1 / 3))
    z = 2 / 3 * abs(x) ** 1.5 * jnp.where(x > 0, 1, 1j)
    far = jnp.sqrt(abs(x) / 3) / math.pi * jnp.where(x > 0, 1, 2j) * jnp.exp(-z) * _scaled_k(1 / 3, z)
    return jnp.where(abs(x) < _NEAR, near, far.real)


def _i0(x: Array) -> Array:
    return lax.bessel_i0e(x) * jnp.exp(abs(x))


def _i1(x: Array) -> Array:
    return lax.bessel_i1e(x) * jnp.exp(abs(x))


unary(
    {
        aten.i0: _i0,
        aten.special_modified_bessel_i0: _i0,
        aten.special_i1: _i1,
        aten.special_modified_bessel_i1: _i1,
        aten.special_i0e: lax.bessel_i0e,
        aten.special_i1e: lax.bessel_i1e,
        aten.special_spherical_bessel_j0: lambda x: jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, jnp.sin(x) / x)),
        aten.special_bessel_j0: in_float64(functools.partial(_j, 0)),
        aten.special_bessel_j1: in_float64(functools.partial(_j, 1)),
        aten.special_bessel_y0: in_float64(functools.partial(_y, 0)),
        aten.special_bessel_y1: in_float64(functools.partial(_y, 1)),
        aten.special_modified_bessel_k0: in_float64(functools.partial(_k, 0, False)),
        aten.special_modified_bessel_k1: in_float64(functools.partial(_k, 1, False)),
        aten.special_scaled_modified_bessel_k0: in_float64(functools.partial(_k, 0, True)),
        aten.special_scaled_modified_bessel_k1: in_float64(functools.partial(_k, 1, True)),
        aten.special_airy_ai: in_float64(_airy),
    }
)
