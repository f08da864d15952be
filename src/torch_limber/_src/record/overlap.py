"""Which writes the CPU refuses."""

import functools

import torch

from ..graph import Form, Tape
from ..layout.shapes import require_same
from ..sizes import Undecided, both, either, equal, require
from ..torch_internals import operators
from ..torch_internals.operators import Op
from .dispatch import Args
from .tensor import LimberTensor, forms

aten = torch.ops.aten

#: These may write to a tensor in which several elements share their memory.
_TOLERANT = {
    *("fill_", "zero_", "index_put_", "_index_put_impl_", "masked_fill_", "index_fill_", "tril_", "triu_"),
    *("threshold_", "conj_physical_", "zeros", "ones", "full"),
}
_SCATTERS = ("index_add", "index_copy", "index_reduce", "scatter", "scatter_add", "scatter_reduce")
#: The arguments that may share no element with the tensor that is written to, by operator.
_APART = {
    **dict.fromkeys(["gather", "kthvalue", "nonzero"], ("self",)),
    **dict.fromkeys(["index", "index_select", "take"], ("self", "index", "indices")),
    **dict.fromkeys(["cat", "stack"], ("tensors",)),
    **dict.fromkeys(["linalg_cross", "masked_select"], ("self", "other", "mask")),
    **dict.fromkeys([*_SCATTERS, "put", "index_fill"], ("index", "source", "src")),
    **dict.fromkeys(["index_put", "_index_put_impl"], ("indices", "values")),
}
#: The arguments that may be the very elements that are written to, but may not overlap them in any other way. For an
#: operator that is not named, these are all its arguments if it is pointwise, and otherwise none.
_ALIGNED = {
    **dict.fromkeys([*_SCATTERS, "addmm", "addbmm", "baddbmm", "bernoulli", "renorm", "softplus"], ("self",)),
    **dict.fromkeys(["aminmax", "cumprod", "cumsum", "logcumsumexp", "ldexp", "mode", "sort", "topk"], ("self",)),
    **dict.fromkeys(["linalg_lu_solve", "linalg_solve_triangular"], ("B",)),
    **dict.fromkeys(["fill", "mvlgamma"], ()),
    "addr": ("self", "vec1", "vec2"),
    "copy": ("src",),
    "floor_divide": ("self", "other"),
    "gather": ("index",),
    "linear": ("bias",),
    "masked_fill": ("mask",),
    "normal": ("mean", "std"),
}
#: These check the argument once it is broadcast to the target's sizes, and one that has grown is not dense.
_BROADCAST_FIRST = {"addmm", "addbmm", "baddbmm", "linear", "linalg_lu_solve", "linalg_solve_triangular"}
_ADVICE = "single memory location. Please clone() the tensor before performing the operation."


def check_device(target: torch.Tensor) -> None:
    if not isinstance(target, LimberTensor):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but the one written to is on {target.device}"
        )


def check_cast(form: Form, result: Form) -> None:
    if not torch.can_cast(result.dtype, form.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {form.dtype}")


def check_target(op: Op, form: Form, result: Form) -> None:
    """Checks that a result can be written where an in-place or `out=` operator is to put it."""
    check_cast(form, result)
    message = f"output with shape {list(form.sizes)} doesn't match the broadcast shape {list(result.sizes)}"
    require_same(form.sizes, result.sizes, message)
    if operators.base_name(op) not in _TOLERANT and not form.is_dense:
        for size, stride in zip(form.sizes, form.layout.strides):
            message = f"unsupported operation: more than one element of the written-to tensor refers to a {_ADVICE}"
            require(stride != 0 or either(size <= 1, equal(form.numel, 0)), message)


@functools.cache
def _checked(op: Op) -> tuple[tuple[int, bool], ...]:
    """The positions of the arguments that the CPU checks, each with whether it may be the very elements written."""
    name, names = operators.base_name(op).removesuffix("_"), operators.argument_names(op)
    overloads = operators.overloads(getattr(aten, name)) if hasattr(aten, name) else []
    is_pointwise = any(torch.Tag.pointwise in overload.tags for overload in (op, *overloads))
    aligned = _ALIGNED.get(name, names if is_pointwise else ())
    return tuple((i, own in aligned) for i, own in enumerate(names) if own in (*aligned, *_APART.get(name, ())))


def _fills_a_mask(op: Op, args: Args) -> bool:
    """Whether this is `x[mask] = value` with one value, which the CPU hands to `masked_fill_`."""
    if "index_put" not in operators.base_name(op) or args[2].numel() != 1 or any(args[3:4]):
        return False
    return [index.dtype for index in args[1] if index is not None] in ([torch.bool], [torch.uint8])


def check_inputs(op: Op, args: Args, target: LimberTensor, tape: Tape) -> None:
    """Refuses a call whose positional arguments overlap `target` in a way that the CPU refuses.

    Any other overlap is harmless here, since all is read before anything is written.
    """
    for position, may_be_same in _checked(op):
        for other in operators.flattened(args[position : position + 1]):
            if isinstance(other, LimberTensor) and other._storage is target._storage:
                if _fills_a_mask(op, args):
                    return check_inputs(aten.masked_fill_.Scalar, args[:2], target, tape)
                if operators.base_name(op) not in _BROADCAST_FIRST or other.numel() == target.numel():
                    _check_pair(target, other, may_be_same, tape)


def _check_pair(target: LimberTensor, other: LimberTensor, may_be_same: bool, tape: Tape) -> None:
    """Like the CPU, this compares two tensors only if both are dense, which makes the answer easy."""
    written, read = forms(target, tape)[0], forms(other, tape)[0]
    if written.numel == 0 or read.numel == 0 or not (other is target or (written.is_dense and read.is_dense)):
        return
    a, b = (form.layout.offset * form.dtype.itemsize for form in (written, read))
    is_same = (a, written.nbytes, written.layout.strides) == (b, read.nbytes, read.layout.strides)
    if not (is_same and may_be_same) and both(a < b + read.nbytes, b < a + written.nbytes):
        if written.symbolic or read.symbolic:
            raise Undecided  # they may yet turn out to be the same elements
        raise RuntimeError(f"unsupported operation: the input and the written-to tensor share a {_ADVICE}")
