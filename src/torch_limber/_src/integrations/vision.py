"""torchvision's own operators. They exist only once its extension has been loaded, and are given their rules then."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..device import autocast
from ..operators.counting import size_of
from ..record.dispatch import Kernel, decomposes
from ..record.recorder import apply
from ..torch_internals.patching import when_imported
from ..xla.rules import deformable, regions, suppression


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    positions, count = apply(suppression.survivors, boxes, scores, threshold)
    return apply(suppression.leading, positions, size_of(count, boxes.shape[0], "nms"))


def _points(aligned: bool) -> regions.Reading:
    return "aligned points" if aligned else "points"


def roi_align(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool) -> Tensor:
    return apply(regions.region_means, x, boxes, scale, (rows, columns), _points(aligned), ratio)


def roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, *rest: int) -> Tensor:
    *sizes, ratio, aligned = rest
    reading = _points(bool(aligned))
    return apply(regions.region_means_backward, grad, boxes, scale, sizes, (rows, columns), reading, ratio)


def roi_pool(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return apply(regions.region_maxima, x, boxes, scale, (rows, columns))


def roi_pool_backward(
    grad: Tensor, boxes: Tensor, places: Tensor, scale: float, rows: int, columns: int, *sizes: int
) -> Tensor:
    return apply(regions.region_maxima_backward, grad, boxes, places, sizes, (rows, columns))


def _with_channels(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Adds the channel that each element was read from. That follows from its position, so no gradient looks."""
    _, channels, rows, columns = pooled.shape
    numbers = torch.arange(channels * rows * columns, dtype=torch.int32, device=pooled.device)
    return pooled, pooled.new_empty(pooled.shape, dtype=torch.int32).copy_(numbers.view(channels, rows, columns))


def ps_roi_align(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, ratio: int) -> tuple[Tensor, Tensor]:
    options = (rows, columns), "aligned points", ratio, rows * columns
    return _with_channels(apply(regions.region_means, x, boxes, scale, *options, is_nan_if_empty=True))


def ps_roi_align_backward(
    grad: Tensor, boxes: Tensor, channels: Tensor, scale: float, rows: int, columns: int, ratio: int, *sizes: int
) -> Tensor:
    options = (rows, columns), "aligned points", ratio, rows * columns
    return apply(regions.region_means_backward, grad, boxes, scale, sizes, *options)


def ps_roi_pool(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return _with_channels(apply(regions.region_means, x, boxes, scale, (rows, columns), "pixels", 0, rows * columns))


def ps_roi_pool_backward(
    grad: Tensor, boxes: Tensor, channels: Tensor, scale: float, rows: int, columns: int, *sizes: int
) -> Tensor:
    return apply(regions.region_means_backward, grad, boxes, scale, sizes, (rows, columns), "pixels", 0, rows * columns)


def _deformation(mask: Tensor, options: Sequence[int]) -> tuple[Tensor | None, list[Sequence[int]], Sequence[int]]:
    """The options come in pairs: the stride, the padding, the dilation and the groups. The last is for the mask."""
    *steps, groups = (options[i : i + 2] for i in range(0, 8, 2))
    return mask if options[8] else None, steps, groups


def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int) -> Tensor:
    result = apply(deformable.deformed, x, weight, offset, *_deformation(mask, options))
    return result + bias.view(1, weight.shape[0], 1, 1)


def deform_conv2d_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int
) -> tuple[Tensor, ...]:
    *others, of_mask = apply(deformable.deformed_backward, grad, x, weight, offset, *_deformation(mask, options))
    return *others, torch.zeros_like(mask) if of_mask is None else of_mask, grad.sum((0, 2, 3))


_GRADIENTS: dict[Kernel, Kernel | None] = {
    nms: None,
    roi_align: roi_align_backward,
    roi_pool: roi_pool_backward,
    ps_roi_align: ps_roi_align_backward,
    ps_roi_pool: ps_roi_pool_backward,
    deform_conv2d: deform_conv2d_backward,
}


def _serve() -> None:
    library = torch.ops.torchvision
    for forward, backward in _GRADIENTS.items():
        name = forward.__name__
        if hasattr(library, name):  # with an extension that failed to load, torchvision has its own message
            decomposes(op := getattr(library, name).default)(forward)
            autocast.in_float32_and_back(op)
            if backward:
                decomposes(getattr(library, f"_{name}_backward").default)(backward)


def register() -> None:
    when_imported("torchvision.extension", _serve)
