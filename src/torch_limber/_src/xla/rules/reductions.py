"""Reductions. Each fills the padding of the axes that it reduces with its identity."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, Unpack

import jax.numpy as jnp
from jax import lax

from ...graph import Form
from ...layout.shapes import Shape, wrap_dims
from ...torch_internals.operators import Op, Packet
from ..backend import target
from ..checks import ensure
from ..dtypes import cast, highest, is_complex, lowest, widened
from ..padded import Extent, Padded
from ..pointwise import quotient
from ..rule import (
    Array,
    Axes,
    Axis,
    Hooks,
    Lower,
    Rule,
    Scalar,
    aten,
    is_among,
    out_of_key,
    rule,
)
from .ordering import extreme_keys, first_positions

Dims: TypeAlias = int | Sequence[int] | None


def reduced(x: Form, dim: Dims = None, keepdim: bool = False) -> Shape:
    axes = wrap_dims(dim, x.ndim)
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.sizes) if keepdim or axis not in axes)


def reduced_twice(x: Form, dim: Dims = None, keepdim: bool = False) -> list[Shape]:
    return [reduced(x, dim, keepdim)] * 2


def reduction(*ops: Op | Packet, **hooks: Unpack[Hooks]) -> Callable[[Lower], Rule]:
    """A rule that may keep the reduced axes or drop them, whatever `keepdim` says."""
    hooks.setdefault("sizes", reduced)
    return rule(*ops, unused=["keepdim"], **hooks)


def accumulable(x: Padded, out: Extent) -> Padded:
    return x.astype(out.dtype).astype(widened(out.dtype))


def total(x: Padded, dim: Sequence[int]) -> Array:
    return jnp.sum(x.filled(0, along=dim), dim, keepdims=True)


def ensure_elements(x: Padded, dim: Dims, name: str, kind: type[Exception] = IndexError) -> None:
    """For a reduction that has no identity."""
    ensure(x.count(dim) > 0, kind, f"{name}(): Expected reduction dim to have non-zero size.")


@reduction(aten.sum)
def sum_(x: Padded, dim: Axes, *, out: Extent) -> Array:
    x, dim = x.reducible(dim)
    return total(accumulable(x, out), dim)


@reduction(aten.nansum)
def nansum(x: Padded, dim: Axes, *, out: Extent) -> Array:
    return total(accumulable(x.like(jnp.where(jnp.isnan(x.array), cast(0, x.dtype), x.array)), out), dim)


@reduction(aten.mean)
def mean(x: Padded, dim: Axes, *, out: Extent) -> Array:
    x, dim = x.reducible(dim)
    return quotient(total(x.astype(widened(out.dtype)), dim), x.count(dim))


@reduction(aten.prod)
def prod(x: Padded, dim: Axes, *, out: Extent) -> Array:
    return jnp.prod(accumulable(x, out).filled(1, along=dim), dim)


@reduction(aten.count_nonzero)
def count_nonzero(x: Padded, dim: Axes) -> Array:
    return total(x.astype(jnp.bool_), dim)


@reduction(aten.hash_tensor.default)
def hash_tensor(x: Padded, dim: Axes, mode: int) -> Array:
    wide = cast(x.array, jnp.float64 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int64)
    ensure_elements(x, dim, "hash_tensor")
    return lax.reduce_xor(x.where_real(lax.bitcast_convert_type(wide, jnp.uint64), 0, along=dim), dim)


def _truths(op: Packet, reduce: Callable[..., Array], identity: bool) -> None:
    """For `any` and `all`, unlike the others, an empty list of dims means none."""

    def sizes(x: Form, dim: Dims = None, keepdim: bool = False) -> Shape:
        return x.sizes if dim == [] else reduced(x, dim, keepdim)

    @reduction(op, sizes=sizes)
    def truth(x: Padded, dim: Dims) -> Array:
        axes = x.axes(dim) if x.ndim else []
        return reduce(x.astype(jnp.bool_).filled(identity, along=axes), axes)


_truths(aten.any, jnp.any, False)
_truths(aten.all, jnp.all, True)


def extreme(x: Padded, dim: Dims, largest: bool) -> Array:
    identity = lowest if largest else highest
    return target().extremes(x.filled(identity(x.dtype), along=dim), dim, largest)


def _extremes(name: str, largest: bool) -> None:
    """The four operators that find a maximum, or the four that find a minimum."""

    @reduction(getattr(aten, name).default)
    def overall(x: Padded) -> Array:
        ensure_elements(x, None, name, RuntimeError)
        return extreme(x, None, largest)

    @reduction(getattr(aten, f"a{name}"), constants=lambda dim: {"kind": IndexError if dim else RuntimeError})
    def values(x: Padded, dim: Axes, kind: type[Exception]) -> Array:
        ensure_elements(x, dim, f"a{name}", kind)
        return extreme(x, dim, largest)

    @reduction(getattr(aten, name).dim, sizes=reduced_twice, weight=2)
    def with_indices(x: Padded, dim: Axis) -> tuple[Array, Array]:
        ensure_elements(x, dim, name)
        return extreme(x, dim, largest), first_positions(extreme_keys(x, dim, largest), dim, 1)

    @reduction(getattr(aten, f"arg{name}"), weight=2)
    def indices(x: Padded, dim: Axis | None) -> Array:
        x, dim = (x.flattened(), 0) if dim is None else (x, dim)
        ensure_elements(x, dim, f"arg{name}")
        return first_positions(extreme_keys(x, dim, largest), dim, 1)


_extremes("max", largest=True)
_extremes("min", largest=False)


@reduction(aten.aminmax, aten._aminmax, sizes=reduced_twice, weight=2)
def aminmax(x: Padded, dim: Axis | None) -> tuple[Array, Array]:
    ensure_elements(x, dim, "aminmax", RuntimeError if dim is None else IndexError)
    return extreme(x, dim, largest=False), extreme(x, dim, largest=True)


@reduction(aten.logsumexp, weight=3)
def logsumexp(x: Padded, dim: Axes, *, out: Extent) -> Array:
    x = accumulable(x, out)
    peak = extreme(x.like(x.array.real), dim, largest=True)
    peak = jnp.where(jnp.isinf(peak), 0, peak)
    return jnp.log(total(x.like(jnp.exp(x.array - peak)), dim)) + peak


def _squared(array: Array) -> Array:
    return array.real**2 + array.imag**2 if is_complex(array.dtype) else array * array


#: The orders of the norms that are not found by powers.
NAMED_ORDERS = (0, 1, 2, math.inf, -math.inf)


def norm(x: Padded, order: Scalar, dim: Sequence[int]) -> Array:
    """An order that varies is none of the named ones."""
    magnitudes = x.like(abs(x.array))
    if is_among(order, 0):
        return total(x.astype(jnp.bool_), dim)
    if is_among(order, math.inf, -math.inf):
        return extreme(magnitudes, dim, largest=is_among(order, math.inf))
    if is_among(order, 1) or all(map(x.is_one, dim)):
        return total(magnitudes, dim)
    if is_among(order, 2):
        return jnp.sqrt(total(x.like(_squared(x.array)), dim))
    return total(x.like(magnitudes.array**order), dim) ** (1 / order)


@reduction(aten.linalg_vector_norm, aten.norm, constants=out_of_key("ord", *NAMED_ORDERS), weight=2)
def vector_norm(x: Padded, ord: float | None, dim: Axes, *, out: Extent) -> Array:
    ord = 2 if ord is None else ord
    if (has_identity := (ord >= 0) & (ord != math.inf)) is not True:
        message = "linalg.vector_norm(): Expected reduction dim to have non-zero size."
        ensure(has_identity | (x.count(dim) > 0), RuntimeError, message)
    return norm(x.astype(jnp.promote_types(x.dtype, widened(out.dtype))), ord, dim)


def _moments(x: Padded, dim: Sequence[int], correction: Scalar | None) -> tuple[Array, Array]:
    """The variance and the mean. They are measured from the first element, so that equal elements give exactly 0."""
    x, count = x.astype(widened(x.dtype)), x.count(dim)
    first = x.array[tuple(slice(1 if axis in dim else None) for axis in range(x.ndim))]
    offsets = x.array - jnp.where(jnp.isfinite(first), first, 0)
    centre = quotient(total(x.like(offsets), dim), count)
    freedom = jnp.maximum(count - (1 if correction is None else correction), 0)
    return quotient(total(x.like(_squared(offsets - centre)), dim), freedom), quotient(total(x, dim), count)


@reduction(aten.var, weight=3)
def var(x: Padded, dim: Axes, correction: Scalar) -> Array:
    return _moments(x, dim, correction)[0]


@reduction(aten.std, weight=3)
def std(x: Padded, dim: Axes, correction: Scalar) -> Array:
    return jnp.sqrt(_moments(x, dim, correction)[0])


@reduction(aten.var_mean, sizes=reduced_twice, weight=3)
def var_mean(x: Padded, dim: Axes, correction: Scalar) -> tuple[Array, Array]:
    return _moments(x, dim, correction)


@reduction(aten.std_mean, sizes=reduced_twice, weight=3)
def std_mean(x: Padded, dim: Axes, correction: Scalar) -> tuple[Array, Array]:
    variance, centre = _moments(x, dim, correction)
    return jnp.sqrt(variance), centre
