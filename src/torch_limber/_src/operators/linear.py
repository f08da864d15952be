"""Keeps `linear` whole, forward and backward. Broken up as PyTorch does it, a layer is sixteen operators."""

from typing import Any

import torch
from torch import Tensor

from ..record.dispatch import HANDLERS, NO_KEYWORDS, Args, Kwargs, run
from ..record.recorder import Recorder
from ..record.tensor import DynamicTensor, LimberTensor
from ..torch_internals import autograd, operators, registration, tensors
from ..xla.rules import products
from .shortcut import is_unwatched

_LINEAR = torch.ops.aten.linear.default
_in_parts: Any = operators.implicit_kernel(_LINEAR)
_record = Recorder(None, products.linear, list(products.linear.kinds))


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Any other call is left to PyTorch, with its errors, its strides and its subclasses."""
    if (type(x) is not LimberTensor and type(x) is not DynamicTensor) or type(weight) is not LimberTensor:
        return False
    given, matrix = x._form, weight._form
    dtype = matrix.dtype
    if not (dtype.is_floating_point and given.dtype == dtype and matrix.ndim == 2 and matrix.is_contiguous):
        return False
    fits = bias is None or (
        type(bias) is LimberTensor and bias._form.dtype == dtype and bias._form.sizes == matrix.sizes[:1]
    )
    # A column-major matrix gets a column-major gradient.
    return fits and given.ndim > 0 and (given.ndim != 2 or given.is_contiguous or given.layout.strides[0] != 1)


def _below_autograd(args: Args, kwargs: Kwargs) -> Tensor:
    if _is_usual(*args):
        return _record(args, kwargs)
    with tensors.without_torch_function():
        return _in_parts(*args, **kwargs)


def _above_autograd(keys: torch.DispatchKeySet, *args: Tensor) -> Tensor:
    if not _is_usual(*args):
        return _in_parts(*args)
    if is_unwatched(*args):
        return run(_record, args, NO_KEYWORDS)
    return _differentiated(keys, *args) if autograd.is_plain() else _in_parts(*args)


HANDLERS[_LINEAR] = _below_autograd
# An operator with a kernel of the device's own gets PyTorch's derivative formula, which calls `linear_backward`.
registration.register_kernel(_LINEAR, "PrivateUse1", _in_parts)
_differentiated = autograd.intercept(_LINEAR, "AutogradPrivateUse1", _above_autograd)
