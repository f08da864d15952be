"""Lets images stay channels-last between convolutions.

Rules work on logical axes, so a convolution transposes on the way in and on the way out. XLA's CPU back end does not
move a transpose past the normalisation, activation or pooling in between, which then stride through memory. This pass
carries each transpose forward through such primitives, until it meets its inverse.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from ..target import Function

ColumnSums = Callable[[jax.Array], jax.Array]

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "convert_element_type"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "sqrt", "rsqrt", "square", "integer_pow"),
}
#: The parameters that have an entry for each axis.
_PER_AXIS = {"pad": ["padding_config"], "slice": ["start_indices", "limit_indices", "strides"]}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Stored(NamedTuple):
    """An array, and for each of its axes the logical axis that it is."""

    array: Any
    order: tuple[int, ...]

    def as_(self, order: Sequence[int]) -> Any:
        return lax.transpose(self.array, [self.order.index(axis) for axis in order]) if self.order else self.array

    @property
    def logical(self) -> Any:
        return self.as_(range(len(self.order)))

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(range(len(self.order)))


def _plain(array: Any) -> _Stored:
    return _Stored(array, tuple(range(getattr(array, "ndim", 0))))


def carried_forward(function: Function, column_sums: ColumnSums) -> Function:
    def rewritten(*arguments: jax.Array) -> list[jax.Array]:
        closed = jax.make_jaxpr(function)(*arguments)
        return [result.logical for result in _evaluate(closed, map(_plain, arguments), column_sums)]

    return rewritten


def _evaluate(closed: core.ClosedJaxpr, arguments: Iterable[_Stored], column_sums: ColumnSums) -> list[_Stored]:
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(_plain, closed.consts), *arguments)))

    def read(atom: Any) -> _Stored:
        return _plain(atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(
            zip(
                equation.outvars,
                _apply(equation.primitive, list(map(read, equation.invars)), equation.params, column_sums),
            )
        )
    return list(map(read, jaxpr.outvars))


def _apply(
    primitive: core.Primitive, operands: list[_Stored], params: dict[str, Any], column_sums: ColumnSums
) -> list[_Stored]:
    name = primitive.name
    if name in _CALLS:
        return _evaluate(params[_CALLS[name]], operands, column_sums)
    if name == "transpose" and len(operands[0].order) >= 4:
        return [operands[0]._replace(order=tuple(map(params["permutation"].index, operands[0].order)))]
    if name == "optimization_barrier":
        return list(map(_Stored, primitive.bind(*(x.array for x in operands)), (x.order for x in operands)))
    lead = max((operand for operand in operands if operand.is_permuted), key=lambda x: x.array.size, default=None)
    if lead is not None and (name in _ELEMENTWISE or name in _PER_AXIS):
        moved = {
            key: params[key] and tuple(params[key][axis] for axis in lead.order) for key in _PER_AXIS.get(name, ())
        }
        return [_Stored(primitive.bind(*(x.as_(lead.order) for x in operands), **params | moved), lead.order)]
    if name == "reduce_sum":
        x = operands[0]
        if len(x.order) >= 4 and sorted(params["axes"]) == sorted(x.order[:-1]) and x.array.dtype == "float32":
            return [_plain(column_sums(x.array.reshape(-1, x.array.shape[-1])))]
    results = primitive.bind(*(operand.logical for operand in operands), **params)
    return list(map(_plain, results if primitive.multiple_results else [results]))
