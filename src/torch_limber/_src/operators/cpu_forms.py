"""Holds PyTorch's decompositions to the CPU's errors, dtypes and strides.

They were written for compilers, which care for none of these. So the CPU's own kernel is asked, in miniature.
"""

import functools
from typing import Any

import torch

from ..graph import Form
from ..layout.layout import innermost_first
from ..record import results
from ..record.dispatch import Args, Kernel, Kwargs
from ..record.recorder import apply
from ..record.scopes import number_in
from ..record.tensor import LimberTensor, forms
from ..record.transfer import form_of_host
from ..runtime import pending
from ..sizes import node_of
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Op
from ..xla import BINDINGS
from ..xla.rule import Kind
from ..xla.rules import creation

#: The int arguments that keep their meaning when the tensors shrink.
_SIZE_FREE = {
    *("dim", "dims", "dim0", "dim1", "dim2", "diagonal", "offset", "reduction"),
    *("dtype", "input_dtype", "layout", "memory_format"),
}


@functools.cache
def _can_shrink(op: Op) -> bool:
    parameters = operators.parameters(op)
    has_sizes = any("int" in p.type.lower() and p.name not in _SIZE_FREE for p in parameters)
    return op.namespace == "aten" and not (has_sizes or op.is_view or operators.is_random(op))


def opinion(op: Op, args: Args, kwargs: Kwargs, functional: Op | None = None) -> results.Forms | None:
    """The forms of the CPU's results in miniature, or None if there is no telling. Raises what the CPU would.

    An `out=` operator can be shrunk in the way that its `functional` form's rule is.
    """
    kinds: dict[str, Kind | None]
    if functional is not None and functional in BINDINGS and BINDINGS[functional][0].sizes:
        rule, names = BINDINGS[functional]
        kinds = dict(zip(operators.argument_names(functional), map(rule.kinds.get, names)))
    elif _can_shrink(op):
        kinds = {p.name: Kind.SCALAR for p in operators.parameters(op) if p.name not in _SIZE_FREE}
    else:
        return None
    tape = pending.current().tape

    def described(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return forms(item, tape)[0] if isinstance(item, LimberTensor) else form_of_host(item)
        if isinstance(item, list | tuple):
            return list(map(described, item))
        return number_in(node, tape) if (node := node_of(item)) else item

    rest = [kwargs.get(p.name, p.default) for p in operators.parameters(op)[len(args) :]]
    arguments = described([*args, *rest])
    return results.from_cpu(op, arguments, list(map(kinds.get, operators.argument_names(op))), samples=[1, 0])


def laid_out(x: torch.Tensor, order: list[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """A dense copy whose dimensions run from fast to slow in `order`."""
    return apply(creation.relaid, x, dtype=dtype or x.dtype, order=order)


def _conformed(result: torch.Tensor, small: Form | None, inputs: list[LimberTensor]) -> torch.Tensor:
    if not isinstance(result, LimberTensor) or small is None or result.dim() != small.ndim:
        return result
    form = forms(result, pending.current().tape)[0]
    wanted = results.enlarged(small, form.sizes)
    strides = zip(form.sizes, form.layout.strides, wanted.layout.strides)
    is_right = form.dtype == wanted.dtype and form.layout.offset == 0 and all(n == 1 or a == b for n, a, b in strides)
    if is_right and not (form.conj or form.neg) and not any(result._storage is other._storage for other in inputs):
        return result
    return laid_out(result, innermost_first(wanted.layout), wanted.dtype)


def like_the_cpu(op: Op, decomposition: Kernel) -> Kernel:
    if operators.is_mutable(op) or not _can_shrink(op):
        return decomposition

    def conforming(*args: Any, **kwargs: Any) -> Any:
        small = opinion(op, args, kwargs)
        found = decomposition(*args, **kwargs)
        inputs = [leaf for leaf in tensors.tree_leaves((args, kwargs)) if isinstance(leaf, LimberTensor)]
        if isinstance(found, tuple) and isinstance(small, tuple):
            return tuple(_conformed(result, form, inputs) for result, form in zip(found, small))
        return _conformed(found, small, inputs) if isinstance(small, Form) else found

    return conforming
