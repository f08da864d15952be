"""Reductions. Each fills the padding of the axes that it reduces with its identity."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ..graph import Form
from ..layout.shapes import Shape, wrap_dims
from .checks import ensure
from .dtypes import highest, lowest, widened
from .padded import Extent, Padded
from .rule import Array, Axes, Axis, aten, rule


def reduced(x: Form, dim: Any = None, keepdim: bool = False) -> Shape:
    axes = wrap_dims(dim, x.ndim)
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.sizes) if keepdim or axis not in axes)


def reduced_twice(x: Form, dim: Any = None, keepdim: bool = False) -> list[Shape]:
    return [reduced(x, dim, keepdim)] * 2


def accumulable(x: Padded, out: Extent) -> Padded:
    return x.astype(out.dtype).astype(widened(out.dtype))


def ensure_elements(x: Padded, dim: Any, name: str) -> None:
    """For a reduction that has no identity. The CPU's exception type depends on whether a dim was given."""
    kind = RuntimeError if dim is None else IndexError
    ensure(x.count(dim) > 0, kind, f"{name}(): Expected reduction dim to have non-zero size.")


@rule(aten.sum, sizes=reduced, unused=["keepdim"])
def sum_(x: Padded, dim: Axes, *, out: Extent) -> Array:
    x = accumulable(x, out)
    return jnp.sum(x.filled(0, along=dim), dim)


@rule(aten.mean, sizes=reduced, unused=["keepdim"])
def mean(x: Padded, dim: Axes, *, out: Extent) -> Array:
    x = accumulable(x, out)
    return jnp.sum(x.filled(0, along=dim), dim) / x.count(dim)


@rule(aten.prod, sizes=reduced, unused=["keepdim"])
def prod(x: Padded, dim: Axes, *, out: Extent) -> Array:
    x = accumulable(x, out)
    return jnp.prod(x.filled(1, along=dim), dim)


@rule(aten.any.default, aten.any.dim, sizes=reduced, unused=["keepdim"])
def any_(x: Padded, dim: Axes) -> Array:
    return jnp.any(x.astype(bool).filled(False, along=dim), dim)


@rule(aten.all.default, aten.all.dim, sizes=reduced, unused=["keepdim"])
def all_(x: Padded, dim: Axes) -> Array:
    return jnp.all(x.astype(bool).filled(True, along=dim), dim)


def _extremes(name: str, extreme: Callable[..., Array], where: Callable[..., Array], identity: Any) -> None:
    """The four operators that find a maximum, or the four that find a minimum."""

    @rule(getattr(aten, name).default, sizes=reduced)
    def overall(x: Padded) -> Array:
        ensure_elements(x, None, name)
        return extreme(x.filled(identity(x.dtype)))

    @rule(getattr(aten, f"a{name}"), sizes=reduced, unused=["keepdim"])
    def values(x: Padded, dim: Axes) -> Array:
        ensure_elements(x, dim, f"a{name}")
        return extreme(x.filled(identity(x.dtype), along=dim), dim)

    @rule(getattr(aten, name).dim, sizes=reduced_twice, unused=["keepdim"], weight=2)
    def with_indices(x: Padded, dim: Axis) -> tuple[Array, Array]:
        ensure_elements(x, dim, name)
        filled = x.filled(identity(x.dtype), along=dim)
        return extreme(filled, dim), where(filled, dim)

    @rule(getattr(aten, f"arg{name}"), sizes=reduced, unused=["keepdim"], weight=2)
    def indices(x: Padded, dim: Axis | None) -> Array:
        x, dim = (x.flattened(), 0) if dim is None else (x, dim)
        ensure_elements(x, dim, f"arg{name}")
        return where(x.filled(identity(x.dtype), along=dim), dim)


_extremes("max", jnp.max, jnp.argmax, lowest)
_extremes("min", jnp.min, jnp.argmin, highest)
