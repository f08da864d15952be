"""The `pointwise` decorator: broadcasting, type promotion and the result's layout, for every elementwise rule."""

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeAlias, Unpack

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ..graph import Form
from ..layout.shapes import Shape, broadcast
from ..sizes import Expr, Real
from ..torch_internals.operators import Op, Packet
from .backend import target
from .dtypes import JAX_DTYPE, cast, is_float
from .padded import Extent
from .rule import Hooks, Kind, Lower, Results, Rule, kinds_of, name_for, register

#: What the hooks are given for a tensor, or for a number in its place.
Promotable: TypeAlias = Form | Expr | Real | complex


def broadcast_sizes(**arguments: Promotable | None) -> Shape:
    return broadcast(*(x.sizes for x in arguments.values() if isinstance(x, Form)))


def broadcast_twice(**arguments: Promotable | None) -> list[Shape]:
    return [broadcast_sizes(**arguments)] * 2


def _stand_in(x: Promotable) -> torch.Tensor | complex:
    if isinstance(x, Form):
        return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="cpu")
    return 1 if isinstance(x, Expr) else 1.0 if isinstance(x, Real) else x


def common_dtype(a: Promotable, b: Promotable) -> torch.dtype:
    """What PyTorch promotes two forms or numbers to."""
    if (dtype := torch.result_type(_stand_in(a), _stand_in(b))) not in JAX_DTYPE:
        # Not a `TypeError`, which `==` would take for False.
        raise NotImplementedError(f"limber does not support {dtype}: convert the tensor to another dtype")
    return dtype


def pointwise(
    *ops: Op | Packet,
    masks: Collection[str] = (),
    unused: Collection[str] = (),
    widen: bool = True,
    **hooks: Unpack[Hooks],
) -> Callable[[Lower], Rule]:
    """Like `rule`, for a function of elements.

    Each `Array` or unannotated parameter arrives as an array of the dtype that PyTorch computes in, whether the caller
    gave a tensor or a number; those named in `masks` arrive as booleans. Without `widen`, 16-bit floats stay so.
    """

    def decorate(function: Lower) -> Rule:
        kinds = kinds_of(function, default=Kind.ARRAY)
        promoted = [name for name, kind in kinds.items() if kind is Kind.ARRAY and name not in masks]
        wants_out = "out" in inspect.signature(function).parameters

        def computed_in(dtype: torch.dtype, arguments: Mapping[str, Promotable]) -> torch.dtype:
            operands = [arguments[name] for name in promoted if arguments.get(name) is not None]
            complex_inputs = any(isinstance(x, Form) and x.dtype.is_complex for x in operands)
            if operands and (dtype == torch.bool or (complex_inputs and not dtype.is_complex)):
                return common_dtype(operands[0], operands[-1])
            return torch.float32 if dtype.is_floating_point and dtype.itemsize < (4 if widen else 2) else dtype

        def with_common(results: list[Form], **arguments: Promotable) -> dict[str, Hashable | Sequence[Hashable]]:
            own = hooks["constants"](**arguments) if "constants" in hooks else {}
            return {"common": computed_in(results[0].dtype, arguments), **own}

        def lower(*, common: torch.dtype, out: Extent, **arguments: ArrayLike) -> Results:
            dtype = JAX_DTYPE[common]
            for name in (*promoted, *masks):
                if arguments.get(name) is not None:
                    arguments[name] = cast(arguments[name], jnp.bool_ if name in masks else dtype)
            return function(**arguments, **({"out": out} if wants_out else {}))

        options: Hooks = {"sizes": broadcast_sizes, "sample": 1, **hooks, "constants": with_common}
        return register(Rule(name_for(function, ops), lower, kinds, **options), function, ops, unused)

    return decorate


def unary(
    functions: Mapping[Op | Packet, Lower], *, masks: Collection[str] = (), widen: bool = True, **hooks: Unpack[Hooks]
) -> None:
    for op, function in functions.items():
        pointwise(op, masks=masks, widen=widen, **hooks)(_of_one(function))


def binary(
    functions: Mapping[Op | Packet, Lower], *, masks: Collection[str] = (), widen: bool = True, **hooks: Unpack[Hooks]
) -> None:
    for op, function in functions.items():
        pointwise(op, masks=masks, widen=widen, **hooks)(_of_two(function))


def _of_one(function: Lower) -> Lower:
    return lambda x: function(x)


def _of_two(function: Lower) -> Lower:
    return lambda a, b: function(a, b)


def quotient(a: jax.Array, b: ArrayLike) -> jax.Array:
    """`a / b`, correctly rounded. XLA would multiply by a broadcast divisor's reciprocal, making 49 / 49 < 1."""
    return target().correctly_rounded(jnp.divide, a, jnp.where(jnp.isnan(a), a, cast(b, a.dtype)))


def square_root(x: jax.Array) -> jax.Array:
    return target().correctly_rounded(jnp.sqrt, x)


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A widened value with only the digits that `dtype` has. XLA may drop a conversion there and back."""
    if not is_float(dtype) or dtype == x.dtype:
        return x
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)
