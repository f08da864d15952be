"""Finds the handler for an operator, the first time that it is called."""

from typing import Any

import torch

from ..record.dispatch import DECOMPOSITIONS, HANDLERS, Args, Handler, Kernel, Kwargs
from ..record.recorder import Recorder
from ..record.sizes_as_ints import with_plain_sizes
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Op
from ..xla import BINDINGS
from . import deterministic, lists, writes
from .copying import with_options
from .cpu_forms import like_the_cpu
from .fallback import on_cpu


def resolve(op: Op) -> Handler:
    if op in HANDLERS:
        return HANDLERS[op]
    rest = deterministic.with_refusal(op, _without_our_decomposition(op))
    handler = _first(DECOMPOSITIONS[op], rest) if op in DECOMPOSITIONS else rest
    has_options = any(p.name == "device" and p.is_keyword for p in operators.parameters(op))
    is_made_of_parts = operators.implicit_kernel(op) or "sparse" in operators.base_name(op)
    return with_options(op, handler) if has_options and not is_made_of_parts else handler


def is_supported(op: Op) -> bool:
    """Whether a functional operator has some way to stay on the device."""
    return op in HANDLERS or op in DECOMPOSITIONS or op in BINDINGS or bool(_pytorch_kernels(op))


def _without_our_decomposition(op: Op) -> Handler:
    if op in BINDINGS:
        return Recorder(op, *BINDINGS[op])
    if handler := lists.handler(op):
        return handler
    functional = writes.functional_form(op)
    if functional is not None and is_supported(functional) and not _does_the_work(op, functional):
        if functional in BINDINGS and functional not in DECOMPOSITIONS and writes.is_in_place(op):
            return Recorder(functional, *BINDINGS[functional], in_place=op)
        return writes.through_functional(op, functional)
    handler = on_cpu(op)
    for kernel in reversed(_pytorch_kernels(op)):
        is_python = kernel is operators.decomposition(op)
        handler = _unless_circular(with_plain_sizes(like_the_cpu(op, kernel) if is_python else kernel), handler)
    return handler


def _does_the_work(op: Op, functional: Op) -> bool:
    """Whether PyTorch has a kernel for this writing form, which the functional form would only call in turn."""
    if operators.implicit_kernel(op):
        return True
    has_other_way = any(functional in table for table in (HANDLERS, DECOMPOSITIONS, BINDINGS))
    if has_other_way or operators.decomposition(functional) or torch.Tag.generated in op.tags:
        return False
    return operators.explicit_kernel(op) is not None


def _pytorch_kernels(op: Op) -> list[Kernel]:
    if implicit := operators.implicit_kernel(op):
        return [implicit]
    return [kernel for kernel in (operators.decomposition(op), operators.explicit_kernel(op)) if kernel]


def _first(function: Kernel, otherwise: Handler) -> Handler:
    def handler(args: Args, kwargs: Kwargs) -> Any:
        with tensors.without_torch_function():
            result = function(*args, **kwargs)
        return otherwise(args, kwargs) if result is NotImplemented else result

    return handler


def _unless_circular(function: Kernel, otherwise: Handler) -> Handler:
    """PyTorch writes some operators in terms of each other. A call that comes round again takes the next way out."""
    decomposed, depth = _first(function, otherwise), 0

    def handler(args: Args, kwargs: Kwargs) -> Any:
        nonlocal depth
        if depth > 1:  # once is allowed, for a kernel that normalises its arguments and calls itself
            return otherwise(args, kwargs)
        depth += 1
        try:
            return decomposed(args, kwargs)
        finally:
            depth -= 1

    return handler
