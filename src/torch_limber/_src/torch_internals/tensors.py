"""Making wrapper tensors, and changing them in place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._foreach_utils
import torch.utils._pytree
from torch.optim.optimizer import _foreach_supported_types

make_wrapper = torch.Tensor._make_wrapper_subclass
share_storage = torch._functionalize_unsafe_set  # type: ignore[attr-defined]
get_data = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction
without_subclass_function = torch._C.DisableTorchFunctionSubclass
inference_mode = torch._C._InferenceMode
tree_map = torch.utils._pytree.tree_map
tree_leaves = torch.utils._pytree.tree_leaves


def set_signs(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def swap_impl(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchanges what two Python objects stand for. `a` keeps its hooks."""
    hooks = {name: getattr(a, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    torch._C._swap_tensor_impl(a, b)
    for name, registered in hooks.items():
        if registered is not None:
            setattr(a, name, registered)


def prefer_foreach(classes: Sequence[type]) -> None:
    """Lets optimizers and gradient clipping take their `foreach` path for these classes."""
    _foreach_supported_types.extend(classes)  # type: ignore[arg-type]
    torch.utils._foreach_utils._foreach_supported_types.extend(classes)  # type: ignore[arg-type]


def extend_parameter_data(applies: Callable[[Any, Any], bool], assign: Callable[[Any, Any], None]) -> None:
    """Lets `parameter.data = tensor` do more than PyTorch allows, where `applies` says so."""

    def setter(old: torch.Tensor, new: torch.Tensor) -> None:
        (assign if applies(old, new) else set_data)(old, new)

    torch.nn.Parameter.data = property(get_data, setter)  # type: ignore[assignment]
