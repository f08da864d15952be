"""Which writes the CPU refuses."""

import torch

from ..graph import Form, Tape
from ..layout.shapes import require_same
from ..sizes import Undecided, both, either, equal, require
from ..torch_internals import operators
from ..torch_internals.operators import Op
from .dispatch import Args
from .tensor import LimberTensor, forms

#: These may write to a tensor in which several elements share their memory.
_TOLERANT = {"fill_", "zero_", "index_put_", "_index_put_impl_", "masked_fill_", "index_fill_", "tril_", "triu_"}
#: These may not write to the very elements that they read, as an elementwise operator may.
_EXCLUSIVE = {
    *("cat", "gather", "index", "index_select", "linalg_cross", "masked_select", "nonzero", "stack", "take"),
    *("index_add", "index_copy", "index_reduce", "put", "scatter", "scatter_add", "scatter_reduce"),
}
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


def refuse_partial(target: LimberTensor, inputs: Args, tape: Tape, op: Op | None = None) -> None:
    """Like the CPU, this looks only at dense tensors, for which the answer is easy."""
    written = forms(target, tape)[0]
    may_be_same = op is None or operators.base_name(op).removesuffix("_") not in _EXCLUSIVE
    for other in operators.flattened(inputs):
        if isinstance(other, LimberTensor) and other._storage is target._storage:
            read = forms(other, tape)[0]
            if written.is_dense and read.is_dense and written.numel != 0 and read.numel != 0:
                a, b = (form.layout.offset * form.dtype.itemsize for form in (written, read))
                is_same = (a, written.nbytes, written.layout.strides) == (b, read.nbytes, read.layout.strides)
                if not (is_same and may_be_same) and both(a < b + read.nbytes, b < a + written.nbytes):
                    if written.symbolic or read.symbolic:
                        raise Undecided  # they may yet turn out to be the same elements
                    raise RuntimeError(f"unsupported operation: the input and the written-to tensor share a {_ADVICE}")
