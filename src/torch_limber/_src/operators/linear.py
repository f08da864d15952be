"""Keeps `linear` whole, forward and backward. Broken up as PyTorch does it, a layer is sixteen operators.

Autograd's node for the whole operator saves the very tensors that it is given, both of them. The CPU saves a view of
the weight, a view or a copy of an input that is no matrix, and each only if the other needs a gradient. That shows in
which later writes are refused, and after `.data =`. So the node is given what the CPU would have saved.
"""

from typing import Any

import torch
from torch import Tensor

from .. import sites
from ..graph import Storage, Value, dense_form
from ..record.dispatch import HANDLERS, NO_KEYWORDS, Args, Kwargs, run
from ..record.recorder import Recorder, primitive
from ..record.tensor import DynamicTensor, LimberTensor
from ..replay.calls import replayed
from ..torch_internals import autograd, operators, registration, tensors
from ..torch_internals.watchers import KERNEL, watcher
from ..xla.rules import products
from .decompositions.products import can_fold
from .shortcut import alias, is_unwatched

_LINEAR = torch.ops.aten.linear.default
_in_parts: Any = operators.implicit_kernel(_LINEAR)
_record = Recorder(None, products.linear, list(products.linear.kinds))
_record_backward = primitive(products.linear_backward)
_NOTHING = dense_form(torch.bool, (0,))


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


def _backward(args: Args, _kwargs: Kwargs) -> tuple[Tensor | None, ...]:
    x, grad, weight, (of_x, of_weight, of_bias) = args
    return _record_backward((grad, weight if of_x else None, x if of_weight else None, of_bias), NO_KEYWORDS)


def _above_autograd(x: LimberTensor, weight: LimberTensor, *bias: Tensor) -> Tensor:
    if not _is_usual(x, weight, *bias):
        return _in_parts(x, weight, *bias)
    if is_unwatched(x, weight, *bias):
        return run(_record, (x, weight, *bias), NO_KEYWORDS)
    if watcher(KERNEL) or autograd.is_saving_watched():
        return _in_parts(x, weight, *bias)
    saves_x, saves_weight, form = weight.requires_grad, x.requires_grad, x._form
    if form.ndim != 2 or not saves_x:
        x = x.contiguous() if saves_x and not (form.is_contiguous or can_fold(x)) else alias(x, saves_x)  # type: ignore[assignment]
    result = _differentiated(x, weight := alias(weight, saves_weight), *bias)
    if not (saves_x and saves_weight):  # the node holds both all the same, so what it need not gives up its elements
        for tensor in [x] * (not saves_x) + [weight] * (not saves_weight):
            tensor._storage = Storage(Value(_NOTHING, sites.here()))
    return result


HANDLERS[_LINEAR], HANDLERS[torch.ops.aten.linear_backward.default] = _below_autograd, _backward
# An operator with a kernel of the device's own gets PyTorch's derivative formula, which calls `linear_backward`.
registration.register_kernel(_LINEAR, "PrivateUse1", _in_parts)
_differentiated = autograd.intercept(_LINEAR, replayed(_above_autograd, is_composite=False))
