"""`torch.autocast("limber")`, with the CPU's choice of dtype for each operator."""

from typing import Any

import torch

from ..record.naming import NAME
from ..torch_internals import operators, registration, tensors
from ..torch_internals.operators import Kernel, Op

_KEY = "AutocastPrivateUse1"
_LOWER_PRECISION = {
    *("conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("mm", "bmm", "matmul", "addmm", "addbmm", "baddbmm", "linear", "linalg_vecdot", "prelu"),
    *("_convolution", "_addmm_activation", "mkldnn_rnn_layer"),
    *("scaled_dot_product_attention", "_native_multi_head_attention"),
}
_WIDEST = {"cat", "stack", "index_copy"}
_NARROWER_THAN_DOUBLE = (torch.float16, torch.bfloat16, torch.float32)


def _is_eligible(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dtype in _NARROWER_THAN_DOUBLE and leaf.device.type == NAME


def _cast(argument: Any, dtype: torch.dtype) -> Any:
    if type(argument) in (list, tuple):
        return [_cast(item, dtype) for item in argument]
    return argument.to(dtype) if _is_eligible(argument) else argument


def _kernel(op: Op) -> Kernel:
    name = operators.base_name(op)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(NAME)
        if name in _WIDEST:
            found = {leaf.dtype for leaf in tensors.tree_leaves(args) if _is_eligible(leaf)}
            dtype = dtype if found <= {dtype} else torch.float32
        elif name not in _LOWER_PRECISION:
            dtype = torch.float32
        with registration.without_key(_KEY):
            return op(*_cast(args, dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})

    return kernel


def in_float32_and_back(op: Op) -> None:
    """For a library's operator that computes in float32, and gives results in the dtype of its first argument."""

    def kernel(first: torch.Tensor, *args: Any) -> Any:
        with registration.without_key(_KEY):
            results = op(*_cast((first, *args), torch.float32))
            return tensors.tree_map(lambda result: _cast(result, first.dtype), results)

    registration.register_kernel(op, _KEY, kernel)


def attend(op: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Calls flex attention with its query, key and value in the lower precision. Nothing inside it is cast."""
    with registration.without_key(_KEY):
        return op(*_cast(args[:3], torch.get_autocast_dtype(NAME)), *args[3:], **kwargs)


registration.fall_through(_KEY)
for _op in registration.operators_with_kernel("AutocastCPU"):
    registration.register_kernel(_op, _KEY, _kernel(_op))
