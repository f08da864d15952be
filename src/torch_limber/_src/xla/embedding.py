"""Puts a computation that the rules have made inside a JAX program of the user's.

The rules need 64-bit types and settings of their own. JAX's transformations trace each equation again under the user's
settings, which would narrow those types. So the computation is one primitive, whose rules switch the settings back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import checkify
from jax._src.interpreters.batching import AxisData
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir, partial_eval, xla
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike

from .. import caches, tuning
from ..torch_internals.settings import FULL
from . import backend
from .accelerators import by_way_of_float64
from .guards import EVERYWHERE, ON_THE_CPU, Guard, extremes_with_nan, faults
from .guards.rewriting import Remedy
from .target import Target

#: An error's type and its message.
Error = tuple[type[Exception], str]


def _on_the_cpu(remedy: Remedy, elsewhere: Remedy = lambda x: x) -> Remedy:
    return lambda x: lax.platform_dependent(x, cpu=remedy, default=elsewhere)


def _looped(x: Array) -> Array:
    """By default the CPU back end drops barriers before it fuses. It never fuses across a loop, even an idle one."""
    start = lax.optimization_barrier(jnp.zeros((), bool)), x
    return lax.while_loop(lambda state: state[0], lambda state: (~state[0], jnp.zeros_like(x)), start)[1]


def _portable(guard: Guard) -> Guard:
    if guard is faults.writes_that_read_their_buffer:
        return guard._replace(remedy=_on_the_cpu(_looped, guard.remedy))
    return guard._replace(remedy=_on_the_cpu(guard.remedy)) if guard in ON_THE_CPU else guard


class Portable(Target):
    """For a program that may be compiled for any platform, with options that are not ours to choose."""

    guards = tuple(map(_portable, EVERYWHERE + ON_THE_CPU))

    def correctly_rounded(self, function: Callable[..., Array], *operands: Array) -> Array:
        on_a_gpu = functools.partial(by_way_of_float64, function)
        return lax.platform_dependent(*operands, cuda=on_a_gpu, rocm=on_a_gpu, default=function)

    def extremes(self, x: Array, axes: int | Sequence[int] | None, largest: bool) -> Array:
        return _on_the_cpu(lambda found: extremes_with_nan(found, x, axes))(super().extremes(x, axes, largest))


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    no_mesh = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
    with backend.tracing(Portable()), no_mesh, jax.default_matmul_precision(FULL):
        yield


class Body:
    """Its last result is the number of the first of its `errors` that has happened, or -1."""

    def __init__(self, closed: core.ClosedJaxpr, errors: Sequence[Error]) -> None:
        self.closed, self.errors = closed, errors

    def __repr__(self) -> str:
        return f"{len(self.closed.in_avals)} operands"

    @classmethod
    def of(cls, function: Callable[..., list[Array]], operands: Sequence[ShapedArray], errors: Sequence[Error]) -> Body:
        with _settings():
            closed = jax.make_jaxpr(function)(*[ShapedArray(x.shape, x.dtype) for x in operands])
            live, _ = partial_eval.dce_jaxpr(closed.jaxpr, True, instantiate=True)
        return cls(core.ClosedJaxpr(live, closed.consts), errors)

    def __call__(self, *operands: ArrayLike) -> list[Array]:
        """Raises where the values are at hand, as they are outside `jit`."""
        results = _torch_p.bind(*operands, body=self)
        if self.errors and not isinstance(results[-1], jax.core.Tracer) and (failed := int(results[-1])) >= 0:
            kind, message = self.errors[failed]
            raise kind(message)
        return results


def _described(*operands: ShapedArray, body: Body) -> list[ShapedArray]:
    """On a mesh with explicit axes, a result's type says that it is replicated. XLA is left to shard the rest."""
    like = max(operands, key=lambda x: (not x.sharding.mesh.empty, len(x.manual_axis_type.varying)))
    whole = like.sharding.update(spec=PartitionSpec())
    return [like.update(x.shape, x.dtype, False, sharding=whole) for x in body.closed.out_avals]


def _lowered(context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, body: Body) -> Sequence[mlir.ir.Value]:
    """In an export, each function takes the platform's number as a default int. So none is shared with the user's."""
    module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
    wide = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(64))
    numbers = [stablehlo.convert(wide, number) for number in context.dim_var_values]
    with _settings():
        context = context.replace(module_context=module, dim_var_values=numbers, avals_in=body.closed.in_avals)
        return mlir.lower_fun(core.jaxpr_as_fun(body.closed))(context, *operands)


def _batched(
    _: AxisData, operands: Sequence[Array], axes: Sequence[int | None], *, body: Body
) -> tuple[list[Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return _torch_p.bind(*operands, body=body), [None] * len(body.closed.out_avals)
    mapped, found = _mapped(body, tuple([ShapedArray(x.shape, x.dtype) for x in operands]), tuple(axes))
    return _torch_p.bind(*operands, body=mapped), found


@caches.lru(tuning.FEW_ENTRIES)
def _mapped(
    body: Body, operands: tuple[ShapedArray, ...], axes: tuple[int | None, ...]
) -> tuple[Body, list[int | None]]:
    """A result that no batched operand reaches gets no axis, so that a weight is not copied for each example."""
    jaxpr = body.closed.jaxpr
    reached = {var for var, axis in zip(jaxpr.invars, axes) if axis is not None}
    for equation in jaxpr.eqns:
        if any(isinstance(atom, core.Var) and atom in reached for atom in equation.invars):
            reached.update(equation.outvars)
    found = [0 if isinstance(atom, core.Var) and atom in reached else None for atom in jaxpr.outvars]
    return Body.of(jax.vmap(core.jaxpr_as_fun(body.closed), axes, found), operands, body.errors), found


def _pruned(used: list[bool], *others: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    """Without this, `scan` would stack the residuals that no gradient needs."""
    equation = others[-1]  # later releases of JAX first say which operands are live
    if not any(used):
        return [False] * len(equation.invars), None
    body, used = equation.params["body"], [*used[:-1], True]
    with _settings():
        live, _ = partial_eval.dce_jaxpr(body.closed.jaxpr, used, instantiate=True)
    pruned = body if all(used) else Body(core.ClosedJaxpr(live, body.closed.consts), body.errors)
    results = [var for var, is_used in zip(equation.outvars, used) if is_used]
    return [True] * len(equation.invars), equation.replace(outvars=results, params={"body": pruned})


def _checkified(*arguments: Any, body: Body) -> tuple[checkify.Error, list[Array]]:
    """From jax 0.12 on, a context comes ahead of the error."""
    first = 0 if isinstance(arguments[0], checkify.Error) else 1
    context, (error, enabled, *operands) = arguments[:first], arguments[first:]

    def report(failed: Array) -> None:
        for number, (kind, message) in enumerate(body.errors):
            checkify.check(
                (failed != number).all(), f"{kind.__name__}: {message}".replace("{", "{{").replace("}", "}}")
            )

    results = _torch_p.bind(*operands, body=body)
    return checkify.checkify_jaxpr(*context, jax.make_jaxpr(report)(results[-1]), enabled, error, results[-1])[
        0
    ], results


_torch_p = core.Primitive("torch")
_torch_p.multiple_results = True
_torch_p.def_impl(functools.partial(xla.apply_primitive, _torch_p))
_torch_p.def_abstract_eval(_described)
mlir.register_lowering(_torch_p, _lowered)
batching.fancy_primitive_batchers[_torch_p] = _batched
partial_eval.dce_rules[_torch_p] = _pruned
checkify.error_checks[_torch_p] = _checkified
