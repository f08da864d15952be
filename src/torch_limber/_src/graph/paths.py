"""Turns a view's strides into structural steps over its storage's value."""

from __future__ import annotations

from typing import NamedTuple

from .. import caches
from ..layout import Layout
from ..layout.layout import innermost_first
from ..sizes import Size, divide, exact_quotient, product, provably


class Window(NamedTuple):
    """Evenly spaced elements of one axis, which make up zero or more dimensions of the view."""

    length: Size
    start: Size
    step: Size
    size: Size
    dims: tuple[int, ...]


class _Dim(NamedTuple):
    dim: int
    size: Size
    stride: Size


def memory_order(base: Layout) -> list[int]:
    """The axes of a storage's value from slow to fast, without those of size 1."""
    return [axis for axis in reversed(innermost_first(base)) if base.sizes[axis] != 1]


def box_around(base: Layout, view: Layout) -> list[range]:
    """For each axis of a storage's value, the positions that a view may touch. Both are static, and neither empty."""
    box, carry = [range(1)] * len(base.sizes), 0
    for axis in reversed(memory_order(base)):
        length, unit = int(base.sizes[axis]), int(base.strides[axis])
        first = int(view.offset) // unit % length
        reach = sum((int(size) - 1) * (int(stride) // unit % length) for size, stride in zip(view.sizes, view.strides))
        carry, last = divmod(first + reach + carry, length)
        box[axis] = range(length) if carry else range(first, last + 1)
    return box


@caches.lru()
def windows(base: Layout, view: Layout) -> tuple[Window, ...] | None:
    """Reshape the storage, in memory order, to the windows' lengths and take each window: that is the view.

    None if the view has no such structure, as when its elements overlap. The view must not be empty.
    """
    lengths = [base.sizes[axis] for axis in memory_order(base)] or [1]
    dims = [_Dim(dim, view.sizes[dim], view.strides[dim]) for dim in memory_order(view) if view.strides[dim] != 0]
    while True:
        found = _on_axes(lengths, dims, view.offset)
        if not isinstance(found, int):
            return found
        if len(lengths) == 1:
            return None
        axis = max(found, 1)  # the view runs across the end of this axis, so join it to the slower one
        lengths[axis - 1 : axis + 1] = [lengths[axis - 1] * lengths[axis]]


def _on_axes(lengths: list[Size], dims: list[_Dim], offset: Size) -> tuple[Window, ...] | int:
    """The windows for a storage with these axes, or else the axis that the view does not fit."""
    found: list[Window] = []
    for axis, length in enumerate(lengths):
        stride = product(lengths[axis + 1 :])
        start, offset = _digits(offset, stride)
        steps = [exact_quotient(dim.stride, stride) for dim in dims]
        own = [dim._replace(stride=step) for dim, step in zip(dims, steps) if step is not None]
        dims = [dim for dim, step in zip(dims, steps) if step is None]
        carved = _carve(length, start, own) if axis == 0 or _fits(length, start, own) else None
        if carved is None:
            return axis
        found += carved
    return tuple(found)


def _digits(offset: Size, stride: Size) -> tuple[Size, Size]:
    quotient, remainder = divide(offset, stride)
    return (quotient - 1, remainder + stride) if provably(remainder < 0) else (quotient, remainder)


def _fits(length: Size, start: Size, dims: list[_Dim]) -> bool:
    last = start + sum((dim.size - 1) * dim.stride for dim in dims)
    # An axis has a first and a last element, or else the view has none.
    return (start == length - 1 or provably(start >= 0)) and (last == 0 or provably(last < length))


def _carve(length: Size, start: Size, dims: list[_Dim]) -> list[Window] | None:
    """Splits an axis wherever the dimensions in it leave a gap."""
    gap = next((i for i in range(1, len(dims)) if dims[i - 1].stride != dims[i].size * dims[i].stride), len(dims))
    outer, inner = dims[:gap], dims[gap:]
    step = outer[-1].stride if outer else 1
    window = Window(length, start, step, product(dim.size for dim in outer), tuple(dim.dim for dim in outer))
    if not inner:
        return [window]
    rows, (row, column) = exact_quotient(length, step), _digits(start, step)
    rest = _carve(step, column, inner) if rows is not None and _fits(step, column, inner) else None
    return None if rest is None or rows is None else [window._replace(length=rows, start=row, step=1), *rest]
