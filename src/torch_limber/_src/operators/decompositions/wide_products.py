"""Products whose result may be wider than their factors."""

from typing import Any

import torch

from ...record.dispatch import decomposes
from ...torch_internals.operators import Packet
from ...torch_internals.symbolic import check

aten = torch.ops.aten
Tensor = torch.Tensor
_HALVES = (torch.float16, torch.bfloat16)


def _with_out_dtype(op: Packet) -> None:
    @decomposes(op.dtype)
    def product(*args: Any, **scales: float) -> Tensor:
        *terms, a, b, dtype = args
        check(a.dtype == b.dtype, RuntimeError, f"the factors differ in their dtype: {a.dtype} and {b.dtype}")
        is_allowed = dtype == a.dtype or (dtype == torch.float32 and a.dtype in _HALVES)
        check(is_allowed, RuntimeError, "out_dtype must be that of the inputs, or float32 for 16-bit inputs")
        return op.default(*[x.to(dtype) for x in (*terms, a, b)], **scales)


for _product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
    _with_out_dtype(_product)


@decomposes(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """A product of float8 matrices, with a scale for each, or for each row of the one and column of the other."""
    check(a.dim() == b.dim() == 2, RuntimeError, "mat1 and mat2 must be matrices")
    are_float8 = all(x.is_floating_point() and x.itemsize == 1 for x in (a, b))
    check(are_float8, RuntimeError, f"Expected float8 matrices, but got {a.dtype} and {b.dtype}")
    for scale, along in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))):
        if scale.dtype != torch.float32 or not (scale.shape == along or scale.numel() == 1):
            raise NotImplementedError("_scaled_mm takes float32 scales: one, or one for each row and each column")
    result = a.float() @ b.float() * (scale_a.reshape(-1, 1) * scale_b.reshape(1, -1))
    result, dtype = result if bias is None else result + bias.reshape(-1), out_dtype or a.dtype
    return (result if scale_result is None or dtype.itemsize > 1 else result / scale_result).to(dtype)
