"""Fourier transforms. Padding would change every frequency, so the transformed axes are exact."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from ...graph import Form
from ...layout.shapes import Shape
from ...sizes import Size, require
from ..rule import Array, Length, aten, rule

_transform = functools.partial(rule, exact=lambda dim: {"x": dim}, weight=8)


def _check_dims(x: Form, dim: Sequence[int]) -> None:
    require(all(0 <= axis < x.ndim for axis in dim), f"dimensions {dim} are out of range for {x}", IndexError)


def _with_last(x: Form, dim: Sequence[int], size: Size) -> Shape:
    return tuple(size if axis == dim[-1] else old for axis, old in enumerate(x.sizes))


def _transformed(x: Array, axes: Sequence[int], forward: bool) -> Array:
    """Without normalisation. XLA takes three axes at a time."""
    for first in range(0, len(axes), 3):
        some = axes[first : first + 3]
        x = jnp.fft.fftn(x, axes=some) if forward else jnp.fft.ifftn(x, axes=some, norm="forward")
    return x


def _normalised(x: Array, signal: Array, dim: Sequence[int], normalization: int) -> Array:
    """0 leaves the result as it is, 1 divides by the root of the signal's length, and 2 by the length."""
    return x / math.prod(signal.shape[axis] for axis in dim) ** (normalization / 2) if normalization else x


@_transform(aten._fft_c2c.default, check=_check_dims, sizes=lambda x: x.sizes)
def complex_to_complex(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    return _normalised(_transformed(x, dim, forward), x, dim, normalization)


def _spectrum_sizes(x: Form, dim: Sequence[int], onesided: bool) -> Shape:
    return _with_last(x, dim, x.sizes[dim[-1]] // 2 + 1) if onesided else x.sizes


@_transform(aten._fft_r2c.default, check=_check_dims, sizes=_spectrum_sizes)
def real_to_complex(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    last = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dim[-1])
    return _normalised(_transformed(last, dim[:-1], True), x, dim, normalization)


def _check_spectrum(x: Form, dim: Sequence[int], last_dim_size: Size) -> None:
    _check_dims(x, dim)
    require(x.sizes[dim[-1]] > last_dim_size // 2, f"{x} has too few frequencies for {last_dim_size} points")


@_transform(
    aten._fft_c2r.default,
    check=_check_spectrum,
    sizes=lambda x, dim, last_dim_size: _with_last(x, dim, last_dim_size),
    constants=lambda last_dim_size: {"points": int(last_dim_size)},
)
def complex_to_real(x: Array, dim: Sequence[int], normalization: int, last_dim_size: Length, points: int) -> Array:
    signal = jnp.fft.irfft(_transformed(x, dim[:-1], False), points, dim[-1], norm="forward")
    return _normalised(signal, signal, dim, normalization)
