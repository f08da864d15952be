"""Gradual underflow in software, for the calls that `graph/underflow.py` has marked.

A small number is *lifted* by a power of two, which takes its bits and no arithmetic if it is denormal. The primitive
works on that, and a small result is *lowered* again. Whatever is not small takes the primitive's plain result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from .guards.rewriting import CALLS

Results = TypeVar("Results")
#: A primitive with its parameters.
Plain = Callable[..., Array]

#: The power of two by which each dtype is lifted. It is even, and more than the bits of a mantissa.
_SHIFTS = {np.dtype(np.float32): 32, np.dtype(np.float64): 64}


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def _scale(x: Array) -> float:
    return 2.0 ** _SHIFTS[x.dtype]


def _is_small(x: Array) -> Array:
    """Small numbers are far enough from 1 to be lifted, and the product of two others does not underflow."""
    return abs(x) < 2.0 ** (jnp.finfo(x.dtype).minexp // 2)


def _is_denormal(x: Array) -> Array:
    """Or zero."""
    return abs(x) < jnp.finfo(x.dtype).tiny


def _lifted_step(x: Array) -> float:
    """What the least denormal is lifted to."""
    info = jnp.finfo(x.dtype)
    return 2.0 ** (info.minexp - info.nmant + _SHIFTS[x.dtype])


def _lifted(x: Array) -> Array:
    steps = (_bits(x) & (1 << jnp.finfo(x.dtype).nmant) - 1).astype(x.dtype) * _lifted_step(x)
    return jnp.where(_is_denormal(x), jnp.where(_bits(x) < 0, -steps, steps), x * _scale(x))


def _lowered(x: Array) -> Array:
    bits = _bits(x)
    steps = jnp.round(abs(x) * (1 / _lifted_step(x)))
    denormal = lax.bitcast_convert_type(steps.astype(bits.dtype) | bits & jnp.iinfo(bits.dtype).min, x.dtype)
    return jnp.where(steps < 2.0 ** jnp.finfo(x.dtype).nmant, denormal, x * (1 / _scale(x)))


def _homogeneous(plain: Plain, *operands: Array) -> Array:
    """For a primitive whose result scales with its operands. Beside a large one, a denormal is lost anyway."""
    result = plain(*map(_lifted, operands))
    are_small = functools.reduce(jnp.logical_and, map(_is_small, operands))
    return jnp.where(are_small, result if result.dtype == bool else _lowered(result), plain(*operands))


def _extreme(pick: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """The larger of a denormal and -1 is that denormal, so the operands are selected and not computed with."""
    return lambda _, a, b: jnp.where(_homogeneous(pick, a, b) | (a != a), a, b)


def _clamp(_: Plain, low: Array, x: Array, high: Array) -> Array:
    return _extreme(jnp.less)(_, _extreme(jnp.greater)(_, x, low), high)


def _reduction(plain: Plain, x: Array) -> Array:
    """Lifting a large term may overflow, and the plain result then stands."""
    lifted, result = plain(_lifted(x)), plain(x)
    return jnp.where(_is_small(result) & jnp.isfinite(lifted), _lowered(lifted), result)


def _product(_: Plain, a: Array, b: Array) -> Array:
    is_first = abs(a) < abs(b)
    lesser, greater = jnp.where(is_first, a, b), jnp.where(is_first, b, a)
    return jnp.where(_is_small(lesser), _lowered(_lifted(lesser) * greater), a * b)


def _quotient(_: Plain, a: Array, b: Array) -> Array:
    a, b = jnp.broadcast_arrays(a, b)
    lifts_a, lifts_b = _is_small(a), _is_small(b)
    q = jnp.where(lifts_a, _lifted(a), a) / jnp.where(lifts_b, _lifted(b), b)
    return jnp.where(lifts_a == lifts_b, q, jnp.where(lifts_a, _lowered(q), q * _scale(q)))


def _corrected(correct: Callable[[Array, float], Array]) -> Callable[..., Array]:
    """`correct` gives a function of `x` from that of `x * scale`."""

    def function(plain: Plain, x: Array) -> Array:
        result = plain(jnp.where(_is_denormal(x), _lifted(x), x))
        return jnp.where(_is_denormal(x), correct(result, _scale(x)), result)

    return function


def _power(plain: Plain, x: Array, y: Array) -> Array:
    if y.dtype != x.dtype:
        return plain(x, y)
    result = plain(jnp.where(_is_denormal(x), _lifted(x), x), y)
    is_scaled = _is_denormal(x) & (result != 0) & jnp.isfinite(result)
    return jnp.where(is_scaled, _product(plain, result, jnp.power(1 / _scale(x), y)), result)


def _integer_power(plain: functools.partial[Array], x: Array) -> Array:
    return _quotient(plain, jnp.ones_like(x), x) if plain.keywords["y"] == -1 else plain(x)


def _like_its_operand(plain: Plain, x: Array) -> Array:
    return jnp.where(_is_denormal(x), x, plain(x))


def _converted(plain: functools.partial[Array], x: Array) -> Array:
    dtype = plain.keywords["new_dtype"]
    if dtype == jnp.bool_:
        return _homogeneous(jnp.not_equal, x, jnp.zeros_like(x))
    if (x.dtype, dtype) == (jnp.float32, jnp.float64):
        return jnp.where(_is_denormal(x), plain(_lifted(x)) / _scale(x), plain(x))
    if (x.dtype, dtype) == (jnp.float64, jnp.float32):
        return jnp.where(_is_small(plain(x)), _lowered(plain(x * _scale(plain(x)))), plain(x))
    if dtype == jnp.bfloat16:  # some processors have an instruction for this, which always flushes
        x = _converted(functools.partial(lax.convert_element_type, new_dtype=jnp.float32), x)
        nearest = _bits(x) + 0x7FFF + (_bits(x) >> 16 & 1) >> 16
        return jnp.where(_is_denormal(x), lax.bitcast_convert_type(nearest.astype(jnp.int16), dtype), x.astype(dtype))
    return plain(x)


_KEEPING: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("add", "add_any", "sub", "eq", "ne", "lt", "le", "gt", "ge"), _homogeneous),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "cumsum"), _reduction),
    **dict.fromkeys(("log1p", "expm1", "sin", "tanh"), _like_its_operand),
    "max": _extreme(jnp.greater),
    "min": _extreme(jnp.less),
    "clamp": _clamp,
    "mul": _product,
    "div": _quotient,
    "sign": _corrected(lambda y, scale: y),
    "log": _corrected(lambda y, scale: y - math.log(scale)),
    "sqrt": _corrected(lambda y, scale: y * scale**-0.5),
    "rsqrt": _corrected(lambda y, scale: y * scale**0.5),
    "pow": _power,
    "integer_pow": _integer_power,
    "convert_element_type": _converted,
}


def keeping_denormals(function: Callable[[], Results]) -> Results:
    """What a function returns, with its primitives replaced. Matrix products and loops stay as they are."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(closed, ()))


def _evaluate(closed: core.ClosedJaxpr, arguments: Sequence[Array]) -> list[Array]:
    values = dict(zip((*closed.jaxpr.constvars, *closed.jaxpr.invars), (*closed.consts, *arguments)))

    def read(atom: Any) -> Array:
        return values[atom] if isinstance(atom, core.Var) else jnp.asarray(atom.val, atom.aval.dtype)

    for equation in closed.jaxpr.eqns:
        values.update(zip(equation.outvars, _applied(equation, list(map(read, equation.invars)))))
    return list(map(read, closed.jaxpr.outvars))


def _keeping_branch(branch: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jax.make_jaxpr(lambda *operands: _evaluate(branch, operands))(*branch.in_avals)


def _applied(equation: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    primitive = equation.primitive
    if primitive.name in CALLS:
        return _evaluate(equation.params[CALLS[primitive.name]], operands)
    plain = functools.partial(primitive.bind, **equation.params)
    if primitive.name == "cond":  # such as the choice of a platform
        return plain(*operands, branches=tuple(map(_keeping_branch, equation.params["branches"])))
    if primitive.name == "convert_element_type" and operands[0].dtype == jnp.bfloat16:
        operands = [operands[0].astype(jnp.float32)]
    if primitive.name in _KEEPING and operands[0].dtype == jnp.bfloat16:
        [result] = _applied(equation, [x.astype(jnp.float32) for x in operands])
        narrowed = functools.partial(lax.convert_element_type, new_dtype=equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
        return [_converted(narrowed, result) if result.dtype in _SHIFTS else result]
    if primitive.name in _KEEPING and operands[0].dtype in _SHIFTS:
        keeping = functools.partial(_KEEPING[primitive.name], plain)
        if operands[0].dtype == jnp.float64 and primitive.name != "convert_element_type":
            return [lax.platform_dependent(*operands, tpu=plain, default=keeping)]  # its float64 has no bits to take
        return [keeping(*operands)]
    return plain(*operands) if primitive.multiple_results else [plain(*operands)]
