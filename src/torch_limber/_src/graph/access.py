"""Reading a view out of its storage's value, and writing one back. Nodes hold these steps, and never a stride."""

from collections.abc import Sequence

import torch

from ..layout.layout import extent, is_empty
from ..layout.shapes import regrouping
from ..sizes import Size, either, equal, exact_quotient, maximum, product, require
from .form import Form, dense_form, form_of
from .fragment import Builder, Number, Ref
from .paths import Window, memory_order, windows


def read(builder: Builder, value: Ref, base: Form, view: Form, may_move: bool = False) -> Ref:
    """The elements of `view`, from a storage that holds `value` laid out as `base`.

    A view that `may_move` has one key wherever it starts. Any other that starts at 0 needs no node.
    """
    if view is base:
        return value
    if is_empty(view.layout):
        return full(builder, view.dtype, view.sizes)
    check_inside(base, view)
    value, base = reinterpreted(builder, value, base, view.dtype)
    if view.layout != base.layout:
        path = windows(base.layout, view.layout)
        value = _in_memory_order(builder, value, base)
        if path is None:
            flat = reshape(builder, value, [base.numel])
            value = builder.node("gather_strided", view.dtype, view.sizes, x=flat, **_addressing(view))
        else:
            value = _through(builder, value, path, view, may_move)
    return _signed(builder, value, view)


def write(builder: Builder, value: Ref | None, base: Form, view: Form, new: Ref) -> tuple[Ref, Form]:
    """The storage's value and base form once `view` holds `new`. A view that `covers` it needs no old value."""
    new = _signed(builder, new, view)
    if covers(base, view):
        return new, view.base
    assert value is not None
    if is_empty(view.layout):
        return value, base
    check_inside(base, view)
    if view.dtype == torch.bool and base.dtype != torch.bool:  # bytes that are not written must keep all their bits
        new, view = convert(builder, new, torch.uint8), form_of(torch.uint8, view.layout)
    value, base = reinterpreted(builder, value, base, view.dtype)
    ordered = _in_memory_order(builder, value, base)
    path = windows(base.layout, view.layout)
    if path is None:
        flat = reshape(builder, ordered, [base.numel])
        updated = builder.node("scatter_strided", base.dtype, flat.sizes, x=flat, new=new, **_addressing(view))
    else:
        grid = reshape(builder, ordered, [window.length for window in path])
        new = _into(builder, new, path, view)
        spans = _spans(path, [True] * len(path))  # one key, whether or not a window happens to fill its axis
        updated = builder.node("update_window", base.dtype, grid.sizes, x=grid, new=new, **spans)
    order = memory_order(base.layout)
    restored = _permute(builder, reshape(builder, updated, ordered.sizes), _ranks(sorted(order), order))
    return restored.sized(base.sizes), base


def covers(base: Form, view: Form) -> bool:
    return view is base or (view.nbytes == base.nbytes and view.layout.offset == 0 and view.is_dense)


def require_inside(base: Form, view: Form) -> None:
    fits = either(extent(view.layout) * view.dtype.itemsize <= base.nbytes, equal(view.numel, 0))
    require(fits, f"{view.layout} of {view.dtype} is out of bounds for storage of size {base.nbytes}")


def check_inside(base: Form, view: Form) -> None:
    """A view is made inside its storage, but the storage may have been shrunk since."""
    if not (view is base or base.symbolic or view.symbolic) and extent(view.layout) * view.dtype.itemsize > base.nbytes:
        require_inside(base, view)


def resized(builder: Builder, value: Ref, base: Form, numel: Size) -> tuple[Ref, Form]:
    """The same storage with `numel` elements. Those that it gains are zero."""
    flat = reshape(builder, _in_memory_order(builder, value, base), [base.numel])
    return builder.node("extend", base.dtype, [numel], x=flat), dense_form(base.dtype, [numel])


def full(builder: Builder, dtype: torch.dtype, sizes: Sequence[Size]) -> Ref:
    return builder.node("full", dtype, sizes, value=0)


def convert(builder: Builder, x: Ref, dtype: torch.dtype) -> Ref:
    return x if x.dtype == dtype else builder.node("convert", dtype, x.sizes, x=x)


def broadcast(builder: Builder, x: Ref, sizes: Sequence[Size]) -> Ref:
    x = x.sized((1,) * (len(sizes) - len(x.sizes)) + x.sizes)
    return x if x.sizes == tuple(sizes) else builder.node("broadcast", x.dtype, sizes, x=x)


def reshape(builder: Builder, x: Ref, sizes: Sequence[Size]) -> Ref:
    old, new = _without_ones(x.sizes), _without_ones(sizes)
    if 0 in new:
        return full(builder, x.dtype, sizes)
    if old != new:
        x = builder.node("reshape", x.dtype, new, x=x.sized(old), groups=regrouping(old, new))
    return x.sized(sizes)


def _without_ones(sizes: Sequence[Size]) -> list[Size]:
    return [size for size in sizes if size != 1]


def _ranks(wanted: Sequence[int], present: Sequence[int]) -> list[int]:
    return [present.index(item) for item in wanted]


def _permute(builder: Builder, x: Ref, axes: list[int]) -> Ref:
    """`axes` counts only the axes whose size is not 1."""
    x = x.sized(_without_ones(x.sizes))
    return x if axes == sorted(axes) else builder.node("permute", x.dtype, [x.sizes[a] for a in axes], x=x, axes=axes)


def _in_memory_order(builder: Builder, value: Ref, base: Form) -> Ref:
    order = memory_order(base.layout)
    return _permute(builder, value, _ranks(order, sorted(order)))


def _spans(path: Sequence[Window], partial: Sequence[bool]) -> dict[str, list[Number | None]]:
    moved = [part or window.start != 0 or window.step != 1 for window, part in zip(path, partial)]
    return {
        "starts": [Number(window.start) if move else None for window, move in zip(path, moved)],
        "steps": [Number(window.step) if window.step != 1 else None for window in path],
    }


def _through(builder: Builder, value: Ref, path: Sequence[Window], view: Form, may_move: bool) -> Ref:
    grid = reshape(builder, value, [window.length for window in path])
    sizes = [window.size for window in path]
    spans = _spans(path, [may_move or (window.size == 1) != (window.length == 1) for window in path])
    taken = builder.node("window", grid.dtype, sizes, x=grid, **spans) if any(spans["starts"]) else grid.sized(sizes)
    dims = [dim for window in path for dim in window.dims]
    ordered = _permute(builder, reshape(builder, taken, [view.sizes[d] for d in dims]), _ranks(sorted(dims), dims))
    return broadcast(builder, ordered.sized([n if d in dims else 1 for d, n in enumerate(view.sizes)]), view.sizes)


def _into(builder: Builder, new: Ref, path: Sequence[Window], view: Form) -> Ref:
    """The inverse of the last steps of `_through`. Along a broadcast dimension the last write wins."""
    dims = [dim for window in path for dim in window.dims]
    sizes = [size if dim in dims else 1 for dim, size in enumerate(view.sizes)]
    if tuple(sizes) != view.sizes:
        starts = [None if kept == size else Number(size - 1) for kept, size in zip(sizes, view.sizes)]
        new = builder.node("window", new.dtype, sizes, x=new, starts=starts, steps=[None] * len(sizes))
    return reshape(builder, _permute(builder, new, _ranks(dims, sorted(dims))), [window.size for window in path])


def _addressing(view: Form) -> dict[str, object]:
    return {"steps": [Number(stride) for stride in view.layout.strides], "start": Number(view.layout.offset)}


def _signed(builder: Builder, x: Ref, view: Form) -> Ref:
    """Applies a view's conjugate and negative bits, each of which is its own inverse."""
    return (
        builder.node("flip_signs", x.dtype, x.sizes, x=x, conj=view.conj, neg=view.neg) if view.conj or view.neg else x
    )


def reinterpreted(builder: Builder, value: Ref, base: Form, dtype: torch.dtype) -> tuple[Ref, Form]:
    """The same bytes as elements of `dtype`."""
    old, new = base.dtype.itemsize, dtype.itemsize
    if dtype == base.dtype:
        return value, base
    if old == new:
        return builder.node("bitcast", dtype, value.sizes, x=value), form_of(dtype, base.layout)
    ordered = _in_memory_order(builder, value, base)
    if old > new:
        sizes = (*ordered.sizes, old // new)
        return builder.nodes("bitcast", [(dtype, sizes)], {"x": ordered})[0], dense_form(dtype, sizes)
    ratio = new // old
    if (last := exact_quotient(product(ordered.sizes[-1:]), ratio)) is not None:
        sizes = (*ordered.sizes[:-1], last)
    else:
        sizes = (maximum((base.numel + ratio - 1) // ratio, 0),)
        ordered, _ = resized(builder, value, base, sizes[0] * ratio)
    parts = reshape(builder, ordered, (*sizes, ratio))._replace(exact=[len(sizes)])
    return builder.node("bitcast", dtype, sizes, x=parts), dense_form(dtype, sizes)
