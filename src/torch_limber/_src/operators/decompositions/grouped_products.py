"""`grouped_mm`, with which a mixture of experts gives each token to its own expert. Its gradients are two more."""

import torch

from ...record.dispatch import decomposes
from ...record.recorder import apply
from ...sizes import unwrapped
from ...torch_internals.symbolic import check
from ...xla.rules.grouped_products import grouped_outer_sums, grouped_rows

aten = torch.ops.aten
Tensor = torch.Tensor
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: The rows of a result start at multiples of this many bytes.
_ALIGNMENT = 16


def _rows_times(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The weights are read in the order in which they are stored. To transpose them would touch every expert."""
    is_transposed = unwrapped(weights.stride(1)) == 1
    return apply(grouped_rows, x, weights.mT if is_transposed else weights, ends, int(is_transposed))


def _aligned(x: Tensor) -> Tensor:
    width, step = unwrapped(x.size(-1)), _ALIGNMENT // x.element_size()
    if type(width) is not int or width % step == 0:
        return x.contiguous()
    return x.new_empty(*x.shape[:-1], width + -width % step)[..., :width].copy_(x)


@decomposes(aten._grouped_mm.default)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """It takes operands of any strides, where PyTorch's kernels insist on aligned rows."""
    for name, x in (("mat_a", a), ("mat_b", b)):
        check(x.dtype in _DTYPES, RuntimeError, f"Expected {name} to be Float32, BFloat16 or Float16, got {x.dtype}")
        check(x.dim() in (2, 3), RuntimeError, f"{name} has to be 2 or 3d")
    check(a.dtype == b.dtype == (out_dtype or a.dtype), RuntimeError, "a grouped product takes and gives one dtype")
    check(bias is None, RuntimeError, "a grouped product takes no bias")
    has_groups = min(a.dim(), b.dim()) == 2
    check((offs is not None) == has_groups, RuntimeError, "offsets are needed if, and only if, one matrix is 2d")
    if offs is None:
        return _aligned(a.bmm(b))
    check(offs.dim() == 1 and offs.dtype == torch.int32, RuntimeError, "the offsets have to be a vector of int32")
    if a.dim() == b.dim():
        return _aligned(apply(grouped_outer_sums, a.T, b, offs))
    return _aligned(_rows_times(a, b, offs) if a.dim() == 2 else _rows_times(b.T, a.mT, offs).T)
