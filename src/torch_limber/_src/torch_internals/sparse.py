"""PyTorch's own sparse tensors, with this device's dense tensors for their parts.

Most of PyTorch's kernels that make such a tensor, or answer about it, only call other operators. So those of the CPU
serve here too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import patches, patching, registration
from .operators import Kernel, Op

aten = torch.ops.aten
COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_Key: Any = torch._C.DispatchKey
_KEYS = {"SparsePrivateUse1": "SparseCPU", "SparseCsrPrivateUse1": "SparseCsrCPU"}
_LAYOUTS = {COO, CSR, CSC, torch.sparse_bsr, torch.sparse_bsc}
_PLAIN = {Tensor, torch.nn.Parameter}
_FROM_PARTS = aten._sparse_coo_tensor_with_dims_and_tensors.default
#: None of these touches an element.
_GENERIC = (
    *("_indices", "_values", "indices", "values", "crow_indices", "col_indices", "ccol_indices", "row_indices", "_nnz"),
    *("sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced", "_coalesced_", "_sparse_coo_tensor_with_dims"),
    *("empty", "empty_like", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_"),
)
_MAY_HOLD_ONE = {*_PLAIN, list}


def is_sparse(item: object) -> bool:
    return type(item) in _PLAIN and item.layout in _LAYOUTS  # type: ignore[attr-defined]


def is_among(args: Sequence[Any]) -> bool:
    for item in args:
        if (kind := type(item)) in _MAY_HOLD_ONE and (is_among(item) if kind is list else item.layout in _LAYOUTS):
            return True
    return False


def parts(x: Tensor) -> tuple[Tensor, ...]:
    """Its index tensors and then its values, as they are stored."""
    if x.layout == COO:
        return x._indices(), x._values()
    x, is_by_row = x.detach(), x.layout in (CSR, torch.sparse_bsr)
    return *((x.crow_indices(), x.col_indices()) if is_by_row else (x.ccol_indices(), x.row_indices())), x.values()


class _Peeking(TorchDispatchMode):
    def __torch_dispatch__(self, op: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = args[0]
        return op(*args, **kwargs or {})


def members(x: Tensor) -> list[Tensor]:
    """The very tensors that a compressed one holds. PyTorch hands out only aliases, so this watches it make those."""
    found, is_by_row = [], x.layout in (CSR, torch.sparse_bsr)
    for name in (*(("crow_indices", "col_indices") if is_by_row else ("ccol_indices", "row_indices")), "values"):
        with _Peeking() as peeking:
            getattr(aten, name).default._op_dk(_Key.SparseCsrCPU, x)
        found.append(peeking.seen)
    return found


def from_parts(parts: Sequence[Tensor], sizes: Sequence[int], layout: torch.layout, is_coalesced: bool) -> Tensor:
    """Nothing is checked."""
    options = {"dtype": parts[-1].dtype, "layout": layout, "device": parts[-1].device}
    if layout != COO:
        return aten._sparse_compressed_tensor_unsafe(*parts, sizes, **options)
    dims = int(parts[0].shape[0]), parts[1].dim() - 1
    return _FROM_PARTS._op_dk(_Key.SparseCPU, *dims, sizes, *parts, **options, is_coalesced=is_coalesced)


def as_on_the_cpu(op: Op, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_Key.SparseCPU, *args, **kwargs)


def serve(name: str, ops: Sequence[Op], kernel: Kernel) -> None:
    """Has `kernel(op, *args, **kwargs)` called for `ops`, and for any other that PyTorch cannot break up."""
    for key, cpu_key in _KEYS.items():
        for op in ops:
            registration.register_kernel(op, key, functools.partial(kernel, op))
        for packet in (getattr(aten, generic) for generic in _GENERIC):
            op = packet.memory_format if packet is aten.empty else packet.default
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), cpu_key):
                registration.register_kernel(op, key, functools.partial(op._op_dk, getattr(_Key, cpu_key)))
        registration.fall_back(key, kernel)

    def reduce(usual: Callable[..., Any], x: Tensor, protocol: int) -> Any:
        """PyTorch would write the device's name into the file."""
        if not (is_sparse(x) and x.device.type == name):
            return usual(x, protocol)
        fields = *parts(x), x.size(), *([x.is_coalesced()] if x.layout == COO else [])
        return torch._utils._rebuild_sparse_tensor, (x.layout, fields)

    patching.apply(patches.SPARSE_FILES, _reduce_ex_internal=patching.around(reduce))
