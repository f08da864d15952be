"""What XLA may find out about where a value comes from, once it has simplified all that lies in between.

It is safe to say too much: that only costs a guard which was not needed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.typing import ArrayLike

#: These may turn out to give one of their operands, or a part of it.
_SEE_THROUGH = {
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "tile", "copy", "optimization_barrier"),
    *("slice", "dynamic_slice", "gather", "split", "unstack", "concatenate", "stack", "pad"),
    *("dynamic_update_slice", "scatter", "neg", "abs", "max", "min", "clamp"),
    *("convert_element_type", "bitcast_convert_type", "real", "imag", "complex", "conj"),
}
#: The operands after the first of these only say where.
_INDEXED = {"dynamic_slice": [0], "gather": [0], "dynamic_update_slice": [0, 1], "scatter": [0, 2]}
#: These give their operand where the axes that they work along have the size 1.
_ALONG_AXES = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "cumsum", "cumprod", "cummax", "cummin"}
#: These give one operand where the other is this number.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
#: However XLA writes these, their last step is no product of floats.
_NO_PRODUCTS = {
    *("add", "sub", "iota", "floor", "ceil", "round", "sign", "sqrt", "sort", "conv_general_dilated", "fft"),
    *("dot_general", "select_n", "scatter-add", "reduce_sum", "reduce_max", "reduce_min", "reduce_window_sum"),
    *("cumsum", "cummax", "cummin"),
    *_SEE_THROUGH,
}
#: What JAX, or XLA itself, may write these as.
_SPELLED = {
    "logistic": ["div"],
    "exp2": ["exp"],
    "square": ["mul", "square"],
    "integer_pow": ["mul", "square", "div", "pow"],
    "pow": ["mul", "square", "div"],
}


class Origin(NamedTuple):
    aval: ShapedArray
    #: The primitives whose result it may be. Beside their names there are `constant`; `offset` and `scaled`, for a sum
    #: and a product with a constant; `square`; `mask`, for converted booleans; `biased`, for a `dot` plus a term; and
    #: `cropped`, for a negative padding.
    kinds: frozenset[str] = frozenset()
    #: A bit for each input that it depends on.
    sources: int = 0
    #: Whether its last step may be a product of floats, as it is for `exp` or for a division by a constant.
    is_product: bool = False
    #: The constant that fills it, if one is known to, as it was before any conversion.
    number: complex | None = None
    #: Whether it may be a broadcast of something smaller, which XLA moves behind elementwise operations.
    is_broadcast: bool = False

    def may_be(self, *kinds: str) -> bool:
        return not self.kinds.isdisjoint(kinds)

    @property
    def is_inexact(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.inexact)


def constant(value: ArrayLike) -> Origin:
    aval = jax.typeof(value)
    return Origin(aval, frozenset(["constant"]), number=None if aval.shape else np.asarray(value).item())


def of_result(equation: core.JaxprEqn, operands: Sequence[Origin], aval: ShapedArray) -> Origin:
    name, passed = equation.primitive.name, _passed(equation, operands)
    kinds = frozenset(_own_kinds(equation, operands)).union(*(x.kinds for x in passed))
    is_spread = name in ("broadcast_in_dim", "reshape", "convert_element_type")
    sources = _union(x.sources for x in operands)
    is_product = _multiplies(equation, aval) or any(x.is_product for x in (operands if name == "select_n" else passed))
    is_broadcast = bool(operands) and all(_is_broadcast(x, aval, name) for x in operands)
    return Origin(aval, kinds, sources, is_product, operands[0].number if is_spread else None, is_broadcast)


def _multiplies(equation: core.JaxprEqn, result: ShapedArray) -> bool:
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return False
    if equation.primitive.name == "dot_general":  # of one term, it is a plain product
        (axes, _), _ = equation.params["dimension_numbers"]
        return all(equation.invars[0].aval.shape[axis] == 1 for axis in axes)  # type: ignore[attr-defined]
    return equation.primitive.name not in _NO_PRODUCTS


def _is_broadcast(x: Origin, result: ShapedArray, name: str) -> bool:
    """Whether an operand is one already, or becomes one on its way to the result."""
    fits = name == "broadcast_in_dim" or all(n in (1, m) for n, m in zip(x.aval.shape, result.shape))
    return result.size > 1 and (x.is_broadcast or (fits and x.aval.size < result.size))


def _union(bits: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bits, 0)


def _passed(equation: core.JaxprEqn, operands: Sequence[Origin]) -> Sequence[Origin]:
    """The operands that may be all that is left of an equation."""
    name = equation.primitive.name
    if name in _SEE_THROUGH:
        return [operands[i] for i in _INDEXED[name]] if name in _INDEXED else operands
    if name == "select_n":
        which, first, *others = operands
        return operands[1:] if which.may_be("constant") or all(x.kinds == first.kinds for x in others) else ()
    if name in _ALONG_AXES:
        axes = equation.params["axes"] if "axes" in equation.params else [equation.params["axis"]]
        return operands if all(operands[0].aval.shape[axis] == 1 for axis in axes) else ()
    if name in _NEUTRAL:
        pairs = zip(operands, reversed(operands))
        return [x for x, other in pairs if other.may_be("constant") and other.number in (None, _NEUTRAL[name])]
    return operands if name == "integer_pow" and equation.params["y"] == 1 else ()


def _own_kinds(equation: core.JaxprEqn, operands: Sequence[Origin]) -> Iterable[str]:
    name = equation.primitive.name
    yield name
    yield from _SPELLED.get(name, ())
    constants = [x.may_be("constant") for x in operands]
    if all(constants):
        yield "constant"
    if name in ("add", "sub") and any(constants):
        yield "offset"
    if name in ("add", "sub") and any(x.may_be("dot_general") for x in operands):
        yield "biased"
    if name in ("mul", "div") and any(constants):
        yield "scaled"
    if name == "mul" and (operands[0].sources & operands[1].sources or operands[0].sources == operands[1].sources):
        yield "square"
    if name == "convert_element_type" and operands[0].aval.dtype == bool:
        yield "mask"
    if name == "pad" and any(min(edges) < 0 for edges in equation.params["padding_config"]):
        yield "cropped"
