"""The dtypes that CUDA accepts and the CPU does not. Libraries take any device but the CPU for CUDA.

This is imported after the decompositions, and goes ahead of them.
"""

from collections.abc import Collection
from typing import Any

import torch

from ..graph.form import FLOAT8
from ..record.dispatch import ahead_of, call
from ..replay.calls import composite
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Op, Packet

aten = torch.ops.aten
Tensor = torch.Tensor
_HALVES = (torch.float16, torch.bfloat16)


def _converted(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tensors.tree_map(lambda x: x.to(new) if isinstance(x, Tensor) and x.dtype == old else x, tree)


def _in_float32(op: Op, narrow: Collection[torch.dtype] = _HALVES) -> None:
    @ahead_of(op)
    def widened(*args: Any, **kwargs: Any) -> Any:
        dtypes = {x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()}
        if len(dtypes) != 1 or (dtype := dtypes.pop()) not in narrow:
            return NotImplemented
        return _converted(call(op, *_converted(args, dtype, torch.float32), **kwargs), torch.float32, dtype)


_WITHOUT_HALVES_ON_THE_CPU: list[Op | Packet] = [
    *(aten.avg_pool3d, aten.avg_pool3d_backward, aten.round.decimals, aten.polygamma, aten.trace),
    *(aten._upsample_bilinear2d_aa, aten._upsample_bilinear2d_aa_backward),
    *(aten._upsample_bicubic2d_aa, aten._upsample_bicubic2d_aa_backward),
    *(aten.multi_margin_loss, aten.multi_margin_loss_backward),
    *(aten.multilabel_margin_loss_forward, aten.multilabel_margin_loss_backward),
]
for _ops in _WITHOUT_HALVES_ON_THE_CPU:
    for _op in operators.functional_overloads(_ops):
        _in_float32(_op)
for _op in (aten.scatter.src, aten.scatter.value, aten.gather.default):
    _in_float32(_op, FLOAT8)


@ahead_of(aten.abs.default)
def _abs_of_booleans(x: Tensor) -> Tensor:
    return x.clone() if x.dtype == torch.bool else NotImplemented


@ahead_of(aten.trace.default)
def _trace_of_booleans(x: Tensor) -> Tensor:
    return x.long().trace() if x.dtype == torch.bool else NotImplemented


@ahead_of(aten.nansum.default)
def _complex_nansum(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, **dtype: torch.dtype) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, **dtype) if x.is_complex() else NotImplemented


def _fourier(op: Op) -> None:
    @composite(op)
    def transform(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """CUDA answers in complex32, which XLA does not have. It has no such dtype for bfloat16, and widens that."""
        if x.dtype not in _HALVES:
            return NotImplemented
        result = op(x.float(), *args, **kwargs)
        return result.half() if x.dtype == torch.float16 and not result.is_complex() else result


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _axes in ("", "2", "n"):
        _fourier(getattr(aten, f"fft_{_kind}{_axes}").default)
_fourier(aten.stft.center)
