"""Finds what an operator does with sparse tensors. The in-place and `out=` forms follow from the functional one."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...record import dispatch
from ...record.dispatch import Function, Kernel
from ...record.naming import NAME
from ...runtime import pending
from ...torch_internals import operators, sparse
from ...torch_internals.operators import Op
from ..writes import functional_form, is_in_place

_KERNELS: dict[Op, Kernel] = {}


def for_sparse(*ops: Op) -> Callable[[Function], Function]:
    """Makes a function what is done for `ops` if an argument is sparse. To return NotImplemented refuses the call."""

    def register(function: Function) -> Function:
        _KERNELS.update(dict.fromkeys(ops, function))
        return function

    return register


def assign(target: Tensor, new: Tensor) -> Tensor:
    """Gives a sparse tensor other entries. A roll-back gives it its own again."""
    if target.layout == sparse.COO:
        old, target.data = target.data, new
        pending.current().on_failure(functools.partial(setattr, target, "data", old))
        return target
    # For a compressed tensor, `.data =` would leave the entries as they are.
    if target.shape != new.shape:
        return NotImplemented
    pairs = list(zip(sparse.members(target), sparse.parts(new)))
    fits = all(int(old.numel()) == int(part.numel()) for old, part in pairs)
    for old, part in pairs:
        if fits:  # a view of its values may be held
            old.copy_(part)
        else:
            old.data = part
    return target


def _write(functional: Op, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    target, result = args[0] if out is None else out, _call(functional, *args, **kwargs)
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if sparse.is_sparse(target) and result.layout == target.layout:
        return assign(target, result.to(target.dtype))
    if sparse.is_sparse(target):
        return NotImplemented
    return (target if out is None else target.resize_(result.shape)).copy_(result.to_dense())


def _each(op: Op, *args: Any, **kwargs: Any) -> Any:
    """A list in which only some tensors are sparse. PyTorch's own kernel takes them in turn."""
    found = kernel(*args, **kwargs) if (kernel := operators.explicit_kernel(op)) else NotImplemented
    if is_in_place(op):
        torch.autograd.graph.increment_version(args[0])
    return found


@functools.cache
def _kernel(op: Op) -> Kernel | None:
    if op in _KERNELS:
        return _KERNELS[op]
    if (functional := functional_form(op)) in _KERNELS:
        return functools.partial(_write, functional)
    if operators.base_name(op).startswith("_foreach_"):
        return functools.partial(_each, op)
    return operators.implicit_kernel(op) or (operators.explicit_kernel(op) if op in _BROKEN_UP else None)


def _call(op: Op, *args: Any, **kwargs: Any) -> Any:
    kernel = _kernel(op)
    if kernel is None or (result := dispatch.lazily(kernel, args, kwargs)) is NotImplemented:
        kinds = ", ".join(
            str(x.layout) for x in operators.flattened([*args, *kwargs.values()]) if isinstance(x, Tensor)
        )
        raise NotImplementedError(f"limber has no {op} for sparse tensors ({kinds}): call to_dense() first")
    return result


aten = torch.ops.aten
#: PyTorch's kernels for these call other operators on the sparse tensor.
_BROKEN_UP = {aten._sparse_addmm.default, aten.is_same_size.default, aten.zeros_like.default}


def install() -> None:
    names = {operators.base_name(op).removesuffix("_") for op in _KERNELS}
    packets = (getattr(aten, name + end) for name in names for end in ("", "_") if hasattr(aten, name + end))
    forms = itertools.chain.from_iterable(map(operators.overloads, packets))
    written = [
        op
        for op in forms
        if functional_form(op) in _KERNELS and (is_in_place(op) or "out" in operators.argument_names(op))
    ]
    ops = [op for op in dict.fromkeys([*_KERNELS, *written]) if not operators.implicit_kernel(op)]
    sparse.serve(NAME, ops, _call)
    dispatch.handlers.sparse = _call
