"""PyTorch's operators that take functions: `cond`, `while_loop`, `scan`, `map`, flex attention and their kin.

To differentiate one, PyTorch has Dynamo find the tensors that its functions use, and traces them. A lazy device needs
none of that. It runs the operator's plain Python above autograd, which then sees each call inside it, as the tape does.
"""

import os
import sys
import traceback
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule

from . import control_flow, draws, patches, patching, tensors
from .operators import Kernel

_Key: Any = torch._C.DispatchKey
#: Those at which a call may first arrive.
_FIRST_KEYS = (_Key.FuncTorchDynamicLayerFrontMode, _Key.AutogradPrivateUse1, _Key.AutogradCPU, _Key.Python, _Key.CPU)
_FOLDER = os.path.join(os.path.dirname(torch.__file__), "_higher_order_ops", "")


def is_wrapper(code: CodeType) -> bool:
    """Whether this is a function that PyTorch compiles of its own accord, around one such operator."""
    is_pytorchs = code.co_filename.startswith(_FOLDER) or code.co_name.startswith("_flex_attention")
    return is_pytorchs and (code.co_name.endswith("_wrapper") or code.co_name.startswith("run_flattened"))


def is_compiled(function: Kernel) -> bool:
    """Whether the flex attention that was given this function is under the user's `torch.compile`, captured or not."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
    return isinstance(function, GraphModule) or names.count("compile_wrapper") > 1


def _was_left_to_python(leaves: list[object]) -> bool:
    """Whether Dynamo has stepped aside, as it does when only the functions' own tensors are on the device."""
    compiling = getattr(sys.modules.get("torch._higher_order_ops.utils"), "_hop_compile_tls", None)
    functions = [leaf for leaf in leaves if callable(leaf)]
    return getattr(compiling, "in_hop_compile", False) and not any(isinstance(f, GraphModule) for f in functions)


def serve(kind: type[torch.Tensor], kernels: Mapping[str, Kernel], autocast: Mapping[str, Kernel]) -> None:
    """For tensors of one class. `kernels` stand in for PyTorch's, and `autocast` come first. Both go by name."""

    def kernels_for(op: HigherOrderOperator, leaves: list[object]) -> list[Kernel | None]:
        bare = [control_flow.layers(leaf)[-1] for leaf in leaves if isinstance(leaf, torch.Tensor)]
        special = [tensor for tensor in bare if not tensors.is_ordinary(tensor)]
        if torch._C._len_torch_dispatch_stack() or not all(isinstance(tensor, kind) for tensor in special):
            return []
        if op.name() in kernels:
            return [kernels[op.name()]] if special else []
        if not (special or _was_left_to_python(leaves)):
            return []
        return [control_flow.KERNELS.get(op.name()), op.py_kernels.get(_Key.CompositeExplicitAutograd)]

    def dispatch_first(
        dispatch: Kernel, op: HigherOrderOperator, key: torch._C.DispatchKey, /, *args: Any, **kwargs: Any
    ) -> Any:
        if key == _Key.AutocastPrivateUse1 and op.name() in autocast:
            return autocast[op.name()](op, *args, **kwargs)
        if key in (_Key.AutocastPrivateUse1, draws.KEY):
            op.fallthrough(key)
            return op(*args, **kwargs)
        for kernel in kernels_for(op, tensors.tree_leaves((args, kwargs))) if key in _FIRST_KEYS else ():
            if kernel and (result := kernel(*args, **kwargs)) is not NotImplemented:
                return result
        return dispatch(op, key, *args, **kwargs)

    patching.apply(patches.HIGHER_ORDER, dispatch=patching.around(dispatch_first))


def allow_flex_attention(name: str) -> None:
    """Adds a device to the set that is written into its code. Dynamo would not follow a wrapper of ours."""

    def allow(validate: Kernel) -> Kernel:
        constants = [c | {name} if isinstance(c, frozenset) else c for c in validate.__code__.co_consts]
        validate.__code__ = validate.__code__.replace(co_consts=tuple(constants))
        return validate

    patching.apply(patches.FLEX_DEVICES, _validate_device=allow)
