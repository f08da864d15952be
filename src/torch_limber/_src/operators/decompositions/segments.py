"""`segment_reduce` and its gradient, as a scatter and a gather."""

import math

import torch

from ...layout.shapes import wrap_dim
from ...record.dispatch import call, decomposes
from ...torch_internals.symbolic import check

aten = torch.ops.aten
Tensor = torch.Tensor
#: The name that `scatter_reduce` has for each reduction, and its identity.
_REDUCTIONS = {
    **dict.fromkeys(("max", "amax"), ("amax", -math.inf)),
    **dict.fromkeys(("min", "amin"), ("amin", math.inf)),
    **dict.fromkeys(("sum", "mean"), ("sum", 0)),
    "prod": ("prod", 1),
}


def _with_spare_ends(x: Tensor, axis: int, value: float) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - axis) + [1, 1], value)


def _segments(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> tuple[Tensor, Tensor]:
    """Each element's segment, and the segments' lengths. A spare segment at each end takes what lies outside."""
    if offsets is None:
        assert lengths is not None
        offsets = torch.constant_pad_nd(lengths.cumsum(-1), [1, 0])
    check(offsets.dim() == axis + 1, RuntimeError, "segment_reduce(): axis must be the last dimension of the lengths")
    positions = torch.arange(data.shape[axis], device=data.device).expand(data.shape[: axis + 1])
    numbers = torch.searchsorted(offsets.contiguous(), positions.contiguous(), right=True)
    lengths = (offsets.roll(-1, -1) - offsets)[..., :-1] if lengths is None else lengths
    inner = (..., *[None] * (data.dim() - 1 - axis))
    return numbers[inner].expand(data.shape), _with_spare_ends(lengths, axis, 0)[inner]


def _reduced(
    data: Tensor, numbers: Tensor, sizes: Tensor, axis: int, reduce: str, initial: float | None = None
) -> Tensor:
    name, identity = _REDUCTIONS[reduce]
    shape = (*data.shape[:axis], sizes.shape[axis], *data.shape[axis + 1 :])
    return data.new_full(shape, identity if initial is None else initial).scatter_reduce(axis, numbers, data, name)


@decomposes(aten.segment_reduce)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    check(reduce in _REDUCTIONS, RuntimeError, f"reduce argument must be sum, prod, mean, amax or amin, got {reduce}")
    is_given = indices is None and not (lengths is None and offsets is None)
    check(is_given, RuntimeError, "segment_reduce(): either lengths or offsets must be given, and indices must not")
    if not data.is_floating_point():
        raise NotImplementedError(f'"segment_reduce" not implemented for {data.dtype}')
    axis = wrap_dim(axis, data.dim())
    if lengths is not None and offsets is None and not unsafe:
        fits = (lengths >= 0).all() & (lengths.sum(-1) == data.shape[axis]).all()
        call(aten._assert_async.msg, fits, "segment_reduce(): the lengths must add up to the size of the axis")
    numbers, sizes = _segments(data, lengths if offsets is None else None, offsets, axis)
    result = _reduced(data, numbers, sizes, axis, reduce, initial)
    if reduce == "mean":
        result = result / (sizes if initial is None else sizes.clamp(min=1))
    return result.narrow(axis, 1, sizes.shape[axis] - 2).clone(memory_format=torch.contiguous_format)


@decomposes(aten._segment_reduce_backward)
def segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor:
    axis = wrap_dim(axis, data.dim())
    numbers, sizes = _segments(data, lengths if offsets is None else None, offsets, axis)

    def over_segment(x: Tensor, reduce: str, initial: float | None = None) -> Tensor:
        return _reduced(x.to(data.dtype), numbers, sizes, axis, reduce, initial).gather(axis, numbers)

    grad = _with_spare_ends(grad, axis, 0)
    grad = (grad / sizes.clamp(min=1) if reduce == "mean" else grad).gather(axis, numbers)
    if reduce in ("sum", "mean"):
        return grad
    output = _with_spare_ends(output, axis, 0).gather(axis, numbers)
    if reduce == "prod":
        is_zero = data == 0
        others = over_segment(data.masked_fill(is_zero, 1), "prod", initial) * (over_segment(is_zero, "sum") == 1)
        return grad * torch.where(is_zero, others, output / data)
    is_chosen = (data == output) | data.isnan()
    shared = torch.where(grad > 0, grad / over_segment(is_chosen, "sum"), grad)  # the CPU shares only a positive one
    return shared.masked_fill(~is_chosen, 0)
