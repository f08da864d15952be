"""What `torch.use_deterministic_algorithms(True)` changes: new memory is filled, and a few operators are refused."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_unpool2d, max_unpool3d

from ..record.dispatch import Args, Handler, Kwargs, call
from ..torch_internals import operators
from ..torch_internals.operators import Op

aten = torch.ops.aten


def _put(x: Tensor, index: Tensor, args: Args) -> Tensor:
    return x.put(index, x, *args[3:])


#: For each operator that may write an element twice, a call of it on one element. `args` are the real call's.
_TRIALS: dict[str, Callable[[Tensor, Tensor, Args], Tensor]] = {
    "put": _put,
    "put_": _put,
    "max_unpool2d": lambda x, index, _: max_unpool2d(x[0], index[0], 1),  # type: ignore[arg-type]
    "max_unpool3d": lambda x, index, _: max_unpool3d(x, index, 1),  # type: ignore[arg-type]
}


def with_refusal(op: Op, handler: Handler) -> Handler:
    """Has an operator raise or warn in deterministic mode if the CPU's does. A cached recipe would not ask again."""
    if op.namespace != "aten" or (trial := _TRIALS.get(operators.base_name(op))) is None:
        return handler

    def refusing(args: Args, kwargs: Kwargs) -> Any:
        if torch.are_deterministic_algorithms_enabled():
            x = torch.zeros(1, 1, 1, 1, device="cpu")
            operators.call_on_cpu(trial, (x, x.long(), args), {})
        return handler(args, kwargs)

    return refusing


def fills_memory() -> bool:
    return torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]


def filled(x: Tensor) -> Tensor:
    """Fills a tensor with what marks memory that nobody has written: NaN, or the largest integer."""
    is_inexact = x.dtype.is_floating_point or x.dtype.is_complex
    return call(aten.fill_.Scalar, x, math.nan if is_inexact else x.dtype == torch.bool or torch.iinfo(x.dtype).max)
