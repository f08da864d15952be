"""Making wrapper tensors, and changing them in place."""

import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
import torch.utils._pytree

from . import patches, patching
from .hooks import unseen_by_dynamo

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
any_requires_grad = torch._C._any_requires_grad
share_storage = torch._functionalize_unsafe_set
get_data = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_dispatch = torch._C._DisableTorchDispatch
without_torch_function = torch._C.DisableTorchFunction
without_subclass_function = torch._C.DisableTorchFunctionSubclass
inference_mode = torch._C._InferenceMode
TreeSpec: TypeAlias = torch.utils._pytree.TreeSpec
_OfTwo: TypeAlias = Callable[[torch.Tensor, torch.Tensor], None]
_swap_impl = torch._C._swap_tensor_impl
tree_flatten = torch.utils._pytree.tree_flatten
tree_map = torch.utils._pytree.tree_map
tree_leaves = torch.utils._pytree.tree_leaves


def set_signs(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def is_held_by_cpp(tensor: torch.Tensor) -> bool:
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def is_only_in(holder: dict[int, torch.Tensor], key: int) -> bool:
    """Whether nothing else holds one of a dict's tensors. The second reference is the argument's."""
    return sys.getrefcount(holder[key]) == 2 and not is_held_by_cpp(holder[key])


def counts_versions() -> bool:
    """Whether a write counts its tensor's version up. Inside a custom operator it may not."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)


def is_untouched(x: torch.Tensor) -> bool:
    """Whether autograd knows no more of a tensor than of one that has just been made."""
    is_inferring = torch.is_inference_mode_enabled()
    return (
        not x.requires_grad
        and x._base is None
        and x.is_inference() == is_inferring
        and (is_inferring or not x._version)
    )


def swap_impl(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchanges what two Python objects stand for. `a` keeps its hooks."""
    hooks = {name: getattr(a, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    _swap_impl(a, b)
    for name, registered in hooks.items():
        if registered is not None:
            setattr(b, name, None)
            setattr(a, name, registered)


class _Data(property):
    """`Tensor.data`. A `__torch_function__` may ask a property for its name."""

    __name__ = "data"


def on_data_changed(wrapper: type, is_sparse: Callable[[object], bool], assign: _OfTwo, swapped: _OfTwo) -> None:
    """Has `assign(x, y)` do `x.data = y` for a `wrapper` or a sparse `x`, and `swapped` follow `swap_tensors`."""

    @unseen_by_dynamo
    def setter(old: torch.Tensor, new: torch.Tensor) -> None:
        is_ours = wrapper in type(old).__mro__ or wrapper in type(new).__mro__
        (assign if is_ours or is_sparse(old) else set_data)(old, new)

    def swap(a: torch.Tensor, b: torch.Tensor) -> None:
        _swap_impl(a, b)
        swapped(a, b)

    patching.apply(patches.DATA, data=patching.to(_Data(get_data, setter)), _swap_tensor_impl=patching.to(swap))


def prefer_foreach(classes: Sequence[type]) -> None:
    """Lets optimizers and gradient clipping take their `foreach` path for these classes."""
    patching.apply(patches.FOREACH, _foreach_supported_types=lambda types: operator.iadd(types, classes))


def skip_dispatch_rules(classes: Collection[type]) -> None:
    """Before each `__torch_dispatch__`, PyTorch looks in Python for a rule that was registered for the class."""
    patching.apply(
        patches.DISPATCH_RULES,
        find_torch_dispatch_rule=lambda find: lambda op, kind: None if kind in classes else find(op, kind),
    )


def trace_as_plain(classes: Collection[type]) -> None:
    """`make_fx` leaves a call on a subclass to that class, and expects to see the plain tensors inside it."""
    patching.apply(patches.MAKE_FX, HANDLED_TYPES=lambda types: (*types, *classes))


def is_ordinary(tensor: Any) -> bool:
    """Whether something is a tensor whose operators PyTorch's own kernels carry out."""
    return isinstance(tensor, torch.Tensor) and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def wrapped_by(tensor: torch.Tensor) -> list[object]:
    """What a subclass such as `DTensor` keeps its elements in."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []


def is_faked() -> bool:
    """Whether tensors only pretend to be on their device, as they do while Dynamo captures a function."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def extend_subclassing(wrapper: type, make: Callable[..., torch.Tensor]) -> None:
    """Has `make(cls, data, requires_grad)` build subclasses over data of the class `wrapper`, which PyTorch cannot."""

    def subclass(make_subclass: Callable[..., Any], cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        return (make if isinstance(data, wrapper) else make_subclass)(cls, data, *args, **kwargs)

    def parameter(new: Callable[..., Any], cls: type, data: Any = None, requires_grad: bool = True) -> torch.Tensor:
        own = getattr(data, "_host_class", torch.nn.Parameter)  # PyTorch marks a tensor of any other class, which stays
        if isinstance(data, wrapper) and issubclass(own, torch.nn.Parameter):
            return make(cls, data, requires_grad)
        return new(getattr(cls, "_host_class", cls), data, requires_grad)

    patching.apply(patches.SUBCLASSES, _make_subclass=patching.around(subclass), __new__=patching.around(parameter))


def describe(tensor: torch.Tensor, host: torch.Tensor, class_name: str) -> str:
    """The text that PyTorch prints for an accelerator's tensor, given a copy of it on the CPU."""
    prefix = "tensor(" if class_name in ("Tensor", "Parameter") else f"{class_name}("
    suffixes = [f"device='{tensor.device}'"]
    usual = [torch.get_default_dtype()]
    if host.numel():
        usual += [torch.int64, torch.bool, torch.cdouble if usual[0] == torch.double else torch.cfloat]
    elif host.dim() != 1:
        suffixes.append(f"size={tuple(host.shape)}")
    if host.dtype not in usual:
        suffixes.append(f"dtype={host.dtype}")
    if tensor.requires_grad:
        suffixes.append(f"grad_fn=<{type(tensor.grad_fn).__name__}>" if tensor.grad_fn else "requires_grad=True")
    text = prefix + torch._tensor_str._tensor_str(host, len(prefix))
    return torch._tensor_str._add_suffixes(text, suffixes, len(prefix), force_newline=False)
