"""The `pointwise` decorator: broadcasting, type promotion and the result's layout, for every elementwise rule."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from ..graph import Form
from ..layout.shapes import Shape, broadcast
from ..sizes import Expr, Real
from .dtypes import JAX_DTYPE, cast, widened
from .padded import Extent
from .rule import Kind, Rule, kinds_of, name_for, register


def broadcast_sizes(**arguments: Any) -> Shape:
    return broadcast(*(x.sizes for x in arguments.values() if isinstance(x, Form)))


def _stand_in(x: Any) -> Any:
    if isinstance(x, Form):
        return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="cpu")
    return 1 if isinstance(x, Expr) else 1.0 if isinstance(x, Real) else x


def pointwise(
    *ops: Any, masks: Collection[str] = (), unused: Collection[str] = (), **hooks: Any
) -> Callable[[Callable[..., Any]], Rule]:
    """Like `rule`, for a function of elements.

    Each `Array` or unannotated parameter arrives as an array of the dtype that PyTorch computes in, whether the caller
    gave a tensor or a number; those named in `masks` arrive as booleans.
    """

    def decorate(function: Callable[..., Any]) -> Rule:
        kinds = kinds_of(function, default=Kind.ARRAY)
        promoted = [name for name, kind in kinds.items() if kind is Kind.ARRAY and name not in masks]
        wants_out = "out" in inspect.signature(function).parameters

        def constants(results: list[Form], **arguments: Any) -> dict[str, Any]:
            dtype, operands = (
                results[0].dtype,
                [arguments[name] for name in promoted if arguments.get(name) is not None],
            )
            complex_inputs = any(isinstance(x, Form) and x.dtype.is_complex for x in operands)
            if operands and (dtype == torch.bool or (complex_inputs and not dtype.is_complex)):
                return {"common": torch.result_type(_stand_in(operands[0]), _stand_in(operands[-1])), "widen": False}
            return {"common": dtype, "widen": True}

        def lower(*, common: torch.dtype, widen: bool, out: Extent, **arguments: Any) -> Any:
            dtype = widened(JAX_DTYPE[common]) if widen else JAX_DTYPE[common]
            for name in (*promoted, *masks):
                if arguments.get(name) is not None:
                    arguments[name] = cast(arguments[name], bool if name in masks else dtype)
            return function(**arguments, **({"out": out} if wants_out else {}))

        options = {"sizes": broadcast_sizes, "constants": constants, "sample": 1} | hooks
        return register(Rule(name_for(function, ops), lower, kinds, **options), function, ops, unused)

    return decorate
