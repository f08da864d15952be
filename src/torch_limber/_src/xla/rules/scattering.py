"""Reading and writing at the positions that an index gives along one dimension."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import torch
from jax.typing import ArrayLike

from ...graph import Form, dense_form
from ...layout.shapes import Shape, broadcast, require_same, wrap_dim
from ...sizes import Size, require, require_equal
from ..checks import ensure, in_range
from ..dtypes import cast, highest, is_inexact, lowest, widened
from ..padded import Extent, Padded, index_dtype, refit, take
from ..pointwise import Promotable
from ..rule import Array, Axis, Hooks, Lengths, Scalar, SizesHook, aten, rule

Selector = tuple[Array | slice, ...]
Span = tuple[int, int]
_OUT_OF_BOUNDS = "index is out of bounds for dimension {}"


def _positions(index: Padded, x: Extent, dim: int, kind: type[Exception], wrap: bool = False) -> Array:
    """A checked index whose padding points past the end of `x`, where a write is dropped."""
    checked = in_range(index, x.sizes[dim], kind, _OUT_OF_BOUNDS.format(dim), wrap)
    return index.where_real(checked.astype(index_dtype(x.capacities[dim])), x.capacities[dim])


def _slices(x: Extent, dim: int, index: Padded, kind: type[Exception] = IndexError, wrap: bool = False) -> Selector:
    """Selects whole slices along `dim`."""
    return (*[slice(None)] * dim, _positions(index, x, dim, kind, wrap).ravel())


def _elements(x: Extent, dim: int, index: Padded, varies: Span) -> Selector:
    """Selects one element for each of `index`. Outside the axes on which it `varies`, whole slices move at once."""
    first, last = varies
    pick = tuple(slice(None) if first <= axis < last else 0 for axis in range(x.ndim))
    leading, *sizes = (index.sizes or (1,))[first:last]
    if last - first < x.ndim:  # an index that is expanded over nothing is never used
        leading = leading * (index.count([a for a in range(x.ndim) if not first <= a < last]) > 0)
    part = Padded(index.array.reshape(index.capacities or (1,))[pick], (leading, *sizes))
    along = _positions(part, x, dim, RuntimeError)
    return (*[slice(None)] * first, *(along if a == dim else part.positions(a - first) for a in range(first, last)))


def _varying_axes(x: Form, dim: int, index: Form) -> dict[str, Span]:
    """An index is often a vector that was expanded over the other dimensions."""
    axes = [wrap_dim(dim, x.ndim)]
    if x.ndim == index.ndim:
        axes += [a for a, size in enumerate(index.sizes) if index.layout.strides[a] != 0 or size != x.sizes[a]]
    return {"varies": (min(axes), max(axes) + 1)}


def _read(x: Array, selector: Selector) -> Array:
    return x.at[selector].get(mode="clip", wrap_negative_indices=False)


def _combined(x: Array, selector: Selector, values: ArrayLike, reduce: str | None) -> Array:
    """`x` with `values` written at the selected places, or folded into them."""
    method = {None: "set", "sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if x.dtype == bool:
        method = {"add": "max", "multiply": "min"}.get(method, method)
    dtype = x.dtype if reduce is None else widened(x.dtype)
    update = getattr(cast(x, dtype).at[selector], method)
    return update(cast(values, dtype), mode="drop", wrap_negative_indices=False)


def _reduced(x: Array, selector: Selector, values: Array, reduce: str | None, include_self: bool) -> Array:
    reduce = {"max": "amax", "min": "amin", "add": "sum", "multiply": "prod"}.get(reduce or "", reduce)
    if not include_self:
        identity = {"prod": 1, "amax": lowest(x.dtype), "amin": highest(x.dtype)}.get(reduce or "", 0)
        x = _combined(x, selector, identity, None)
    total = _combined(x, selector, values, reduce)
    if reduce != "mean":
        return total
    count = cast(jnp.maximum(_combined(jnp.full(x.shape, int(include_self)), selector, 1, "sum"), 1), total.dtype)
    return total / count if is_inexact(total.dtype) else total // count


def _require_within(index: Form, other: Form, apart_from: int | None) -> None:
    message = f"Expected index {list(index.sizes)} to be no larger than {list(other.sizes)}"
    for axis, (size, room) in enumerate(zip(index.sizes or (1,), other.sizes or (1,))):
        if axis != apart_from and index.numel != 0:
            require(size <= room, message + ("" if apart_from is None else f" apart from dimension {axis}"))


def _gathered_sizes(x: Form, dim: int, index: Form) -> Shape:
    _require_within(index, x, wrap_dim(dim, x.ndim))
    return index.sizes


def _scattered_sizes(x: Form, dim: int, index: Form, src: Promotable) -> Shape:
    _require_within(index, x, wrap_dim(dim, x.ndim))
    if isinstance(src, Form):
        _require_within(index, src, None)
    return x.sizes


def _is_empty(index: Extent) -> bool:
    """An index without elements may have any rank."""
    return any(isinstance(size, int) and size == 0 for size in index.sizes)


def _for_index(src: Array, index: Extent) -> Array:
    return refit(src, index.capacities or (1,)) if jnp.ndim(src) else src


@rule(aten.gather.default, sizes=_gathered_sizes, constants=_varying_axes, unused=["sparse_grad"], weight=2)
def gather(x: Padded, dim: Axis, index: Padded, varies: Span) -> ArrayLike:
    return 0 if _is_empty(index) else _read(x.array, _elements(x, dim, index, varies))


_SCATTER: Hooks = {"sizes": _scattered_sizes, "constants": _varying_axes, "weight": 4}


def _scatter(
    x: Padded, dim: int, index: Padded, src: Array, varies: Span, reduce: str | None, include_self: bool = True
) -> Array:
    if _is_empty(index):
        return x.array
    return _reduced(x.array, _elements(x, dim, index, varies), _for_index(src, index), reduce, include_self)


@rule(aten.scatter, **_SCATTER)
def scatter(x: Padded, dim: Axis, index: Padded, src: Array, reduce: str | None, varies: Span) -> Array:
    return _scatter(x, dim, index, src, varies, reduce)


@rule(aten.scatter_add, **_SCATTER)
def scatter_add(x: Padded, dim: Axis, index: Padded, src: Array, varies: Span) -> Array:
    return _scatter(x, dim, index, src, varies, "sum")


@rule(aten.scatter_reduce, **_SCATTER)
def scatter_reduce(
    x: Padded, dim: Axis, index: Padded, src: Array, reduce: str, include_self: bool, varies: Span
) -> Array:
    return _scatter(x, dim, index, src, varies, reduce, include_self)


def _selected_sizes(x: Form, dim: int, index: Form) -> Shape:
    dim = wrap_dim(dim, x.ndim)
    if not x.ndim:
        require_equal(index.numel, 1, f"index_select(): Index to scalar can have only 1 value, got {index.numel}")
    return tuple(index.numel if axis == dim else size for axis, size in enumerate(x.sizes))


@rule(aten.index_select, sizes=_selected_sizes, weight=2)
def index_select(x: Padded, dim: Axis, index: Padded) -> Array:
    return _read(x.array, _slices(x, dim, index, RuntimeError if dim == 1 else IndexError))


def _sizes_with_slices(miscount: type[Exception]) -> SizesHook:
    def sizes(x: Form, dim: int, index: Form, source: Form) -> Shape:
        dim, have, want = wrap_dim(dim, x.ndim), source.sizes or (1,), x.sizes or (1,)
        message = f"Number of indices ({index.numel}) should be equal to source.size(dim): ({have[dim]})"
        require_equal(index.numel, have[dim], message, miscount)
        message = f"source tensor shape {list(have)} must match {list(want)}, excluding dimension {dim}"
        require_same(have[:dim] + have[dim + 1 :], want[:dim] + want[dim + 1 :], message)
        return x.sizes

    return sizes


def _index_add_error(x: Form, dim: int, index: Form, alpha: Promotable) -> dict[str, type[Exception]]:
    """The CPU takes the plainest calls through `scatter_add`, whose error is of another type."""
    is_plain = index.dtype == torch.int64 and type(alpha) is int and alpha == 1
    is_outermost = x.ndim > 1 and wrap_dim(dim, x.ndim) in (0, x.ndim - 1)
    return {"kind": RuntimeError if is_plain and is_outermost else IndexError}


@rule(aten.index_add, sizes=_sizes_with_slices(RuntimeError), constants=_index_add_error, weight=4)
def index_add(x: Padded, dim: Axis, index: Padded, source: Array, alpha: Scalar, kind: type[Exception]) -> Array:
    if not (isinstance(alpha, int) and alpha == 1):
        source = cast(source, widened(x.dtype)) * cast(alpha, widened(x.dtype))
    return _combined(x.array, _slices(x, dim, index, kind), source, "sum")


@rule(aten.index_reduce, sizes=_sizes_with_slices(RuntimeError), weight=4)
def index_reduce(x: Padded, dim: Axis, index: Padded, source: Array, reduce: str, include_self: bool) -> Array:
    return _reduced(x.array, _slices(x, dim, index), source, reduce, include_self)


@rule(aten.index_copy, sizes=_sizes_with_slices(IndexError), weight=4)
def index_copy(x: Padded, dim: Axis, index: Padded, source: Array) -> Array:
    return _combined(x.array, _slices(x, dim, index), source, None)


@rule(aten.index_fill, sizes=lambda x: x.sizes, weight=2)
def index_fill(x: Padded, dim: Axis, index: Padded, value: Array) -> Array:
    return _combined(x.array, _slices(x, dim, index, wrap=True), value, None)


@rule(aten.take, sizes=lambda index: index.sizes, weight=2)
def take_flat(x: Padded, index: Padded) -> Array:
    flat = x.flattened()
    return take(flat.array, _positions(index, flat, 0, IndexError, wrap=True), 0)


def _put_sizes(x: Form, index: Form, source: Form) -> Shape:
    message = f"put_(): Expected source and index to have the same number of elements, got {source} and {index}"
    require_equal(index.numel, source.numel, message, IndexError)
    return x.sizes


@rule(aten.put, sizes=_put_sizes, weight=4)
def put(x: Padded, index: Padded, source: Padded, accumulate: bool) -> Array:
    flat, index = x.flattened(), index.flattened()
    values = refit(source.flattened().array, index.capacities)
    written = _combined(flat.array, _slices(flat, 0, index, wrap=True), values, "sum" if accumulate else None)
    return take(written, x.flat_positions(), 0)


def _ranks(mask: Array, extent: Extent) -> tuple[Array, Array]:
    """The mask over a whole extent, and for each element how many before it are kept."""
    mask = jnp.broadcast_to(extent.where_real(mask, False), extent.capacities)
    return mask, jnp.cumsum(mask.ravel(), dtype=index_dtype(mask.size)).reshape(mask.shape) - 1


@rule(aten.masked_scatter, sizes=lambda x, mask: broadcast(x.sizes, mask.sizes), weight=8)
def masked_scatter(x: Array, mask: Array, source: Padded, *, out: Extent) -> Array:
    mask, ranks = _ranks(mask, out)
    ensure(ranks.ravel()[-1] < source.count(), RuntimeError, "Number of elements of source < number of ones in mask")
    return jnp.where(mask, take(source.flattened().array, ranks, 0), x)


def _source_form(grad_output: Form, mask: Form, sizes: Sequence[Size]) -> Form:
    require_same(broadcast(grad_output.sizes, mask.sizes), grad_output.sizes, "the mask must fit the gradient")
    return dense_form(grad_output.dtype, sizes)


@rule(aten.masked_scatter_backward, forms=_source_form, weight=8)
def masked_scatter_backward(grad_output: Padded, mask: Array, sizes: Lengths, *, out: Extent) -> Array:
    mask, ranks = _ranks(mask, grad_output)
    flat = jnp.zeros(math.prod(out.capacities), out.dtype)
    return take(_combined(flat, (jnp.where(mask, ranks, len(flat)),), grad_output.array, None), out.flat_positions(), 0)
