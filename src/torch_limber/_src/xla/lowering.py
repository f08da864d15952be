"""Turns a graph and a plan into a JAX function: it gives every axis its capacity, and calls the rules."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import debug, interrupts, tuning
from ..graph import Failure, underflow
from ..graph.node import EMPTY, Argument, Computed, Constant, Formula, Node, Operand, Spec, Term, Variable
from ..graph.slots import slot_at
from ..sizes import reals
from ..torch_internals.settings import FULL
from . import backend, checks, float8, fusion, gradual, guards
from .dtypes import JAX_DTYPE, cast, is_inexact, weakly_typed
from .padded import Coordinates, Extent, Hint, Padded, refit
from .plan import Plan
from .rule import RULES, Kind, Result, Results, Rule, is_built_in

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "nonnegative": lambda a: jnp.where(a >= 0, 1, 0),
    "zero": lambda a: jnp.where(a == 0, 1, 0),
}


class Held(NamedTuple):
    array: jax.Array
    terms: tuple[Term, ...]
    hint: Hint = None
    #: Of the chain that leads up to it: see `fusion`.
    weight: int = 0

    def ended(self, is_shared: bool) -> Held:
        if not fusion.must_end(self.weight, is_shared and backend.target().copies_shared_chains):
            return self
        return self._replace(array=lax.optimization_barrier(self.array), weight=0)


class Lowering:
    """The program takes the int arguments, the float arguments and the leaves, and returns the outputs and a status.

    The status holds the first check that failed, or -1, and then each count.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.grouping, self.graph = plan, plan.grouping, plan.grouping.graph
        self.checks: list[Failure] = []
        self._positions = range(len(self.graph.patterns))
        leaves: dict[int, jax.ShapeDtypeStruct] = {}
        for position in self._positions:
            for edge, spec in zip(self.graph.edges[position], self.graph.patterns[position].inputs):
                if edge < 0 and ~edge not in leaves:
                    leaves[~edge] = plan.allocated(spec, position)
        #: The leaves that the program takes, in order, and the arrays that it expects for them.
        self.leaves = leaves
        may_fail = plan.capacities.symbols or any(pattern.may_fail for pattern in set(self.graph.patterns))
        least = tuning.LEAST_DONATION if may_fail or len(plan.replacements) < tuning.MANY_DONATIONS else 1
        self.donations = {
            leaf: slot
            for leaf, slot in plan.replacements.items()
            if leaf in leaves and leaves[leaf] == plan.output(slot)
            if leaves[leaf].size * leaves[leaf].dtype.itemsize >= least
        }

    def lower(self, platform: str | None = None, has_barriers_apart: bool = False) -> jax.stages.Lowered:
        """For the device, or for a `platform` that need not be there."""
        count = len(self.grouping.leaders)
        numbers = [jax.ShapeDtypeStruct((count,), dtype) for dtype in self.grouping.dtypes]
        donated = [len(numbers) + i for i, leaf in enumerate(self.leaves) if leaf in self.donations]

        def program(*arguments: jax.Array) -> list[jax.Array]:
            return self._trace(arguments[: len(numbers)], arguments[len(numbers) :])

        rules = {node.rule for pattern in set(self.graph.patterns) for node in pattern.nodes}
        function = backend.target().rewritten(program, rules) if all(map(is_built_in, rules)) else program
        function = guards.guarded(function, backend.target().guards)
        function = guards.guarded(function, guards.barriers.APART) if has_barriers_apart else function
        with jax.default_matmul_precision(FULL):
            traced = jax.jit(function, donate_argnums=donated, keep_unused=True).trace(*numbers, *self.leaves.values())
            return traced.lower(lowering_platforms=(platform,) if platform else None)

    def _trace(self, numbers: Sequence[jax.Array], leaves: Sequence[jax.Array]) -> list[jax.Array]:
        self._numbers = dict(zip(self.grouping.dtypes, numbers))
        self._values: dict[Term, Any] = {}
        self._sizes: dict[Term, Any] = {}
        self._counts: list[jax.Array] = []
        self._passed: list[jax.Array] = []
        values: dict[int, Any] = {~leaf: array for leaf, array in zip(self.leaves, leaves)}
        shared = fusion.shared_slots(self.graph, self.plan.outputs)
        for position in self._positions:
            pattern = self.graph.patterns[position]
            try:
                inputs = zip(self.graph.edges[position], pattern.inputs)
                held = [self._input(values[edge], spec, position) for edge, spec in inputs]
                with jax.named_scope(self._name(position)):
                    for node in pattern.nodes:
                        held += self._node(node, held, position)
            except interrupts.unless_signalled(Exception) as error:
                raise Failure(position, RuntimeError, f"limber could not compile this call: {error!r}") from error
            for slot, place in enumerate(pattern.places, slot_at(position)):
                values[slot] = self._handed_on(slot, held[place], slot in shared)
        arrays = {slot: values[slot].array for slot in self.plan.outputs}
        if self.plan.outer:
            arrays = {slot: refit(array, self.plan.output(slot).shape) for slot, array in arrays.items()}
        failed: Any = -1
        for number, holds in reversed(list(enumerate(self._passed))):
            failed = jnp.where(holds, failed, number)
        if self._passed or self._counts:  # a run that is thrown away must hand back the buffers that it was given
            fits = (count <= room for count, room in zip(self._counts, self.plan.capacities.symbols))
            ok = functools.reduce(operator.and_, fits, failed < 0)
            for leaf, slot in self.donations.items():
                arrays[slot] = float8.moved(lambda new, old: jnp.where(ok, new, old), arrays[slot], values[~leaf])
        results = [arrays[slot] for slot in self.plan.outputs]
        if self.plan.has_status(self.checks):
            results.append(jnp.stack([cast(number, np.int64) for number in (failed, *self._counts)]))
        return results

    def _name(self, position: int) -> str:
        """As in "LlamaMLP.forward/aten.silu.default". A piece serves many lines, and so has its rule's name alone."""
        if not self.graph.sources:
            return next((node.rule for node in reversed(self.graph.patterns[position].nodes)), "copy")
        label, (code, _) = self.graph.sources[position]
        return f"{code.co_qualname}/{label}"

    def _handed_on(self, slot: int, held: Held, is_shared: bool) -> Held:
        """A call's output, as later calls get it."""
        return held.ended(is_shared)

    def _node(self, node: Node, held: list[Held], position: int) -> list[Held]:
        rule = RULES[node.rule]
        arguments = {name: self._argument(a, rule.kinds.get(name), held, position) for name, a in node.arguments}
        keeps_denormals = arguments.pop(underflow.MARK, False) and is_built_in(node.rule)
        if node.rule == "count":
            count, term = cast(arguments["x"], np.int64), Variable("symbol", len(self._counts))
            self._counts.append(count)
            self._values[term] = weakly_typed(jnp.clip(count, 0, self.plan.capacities.of(term)))
            return []
        outs = [self._extent(spec, position) for spec in node.results]
        arguments.update({name: outs if name == "outs" else outs[0] for name in rule.wants})
        with checks.collecting() as found, jax.default_matmul_precision(arguments.pop("precision", FULL)):
            dtypes = [held[x.place].array.dtype for x in node.operands] + [out.dtype for out in outs]
            has_float8 = any(map(float8.is_float8, dtypes)) and is_built_in(node.rule) and node.rule != "bitcast"
            if has_float8:
                results = _without_float8(rule, arguments, dtypes)
            else:
                results = _with_denormals(rule, arguments, outs) if keeps_denormals else rule.lower(**arguments)
        for check in found:
            self._passed.append(check.holds)
            self.checks.append(Failure(position, check.kind, check.message))
        made = []
        weight = fusion.chain_weight(node, (held[place].weight for place in {x.place for x in node.operands}))
        for result, out, spec in zip(_listed(results), outs, node.results, strict=True):
            array, hint = (result.array, result.hint) if isinstance(result, Padded) else (result, None)
            made.append(self._hold(_fitted(array, out), spec, position, hint)._replace(weight=weight))
        return made

    def _argument(self, argument: Argument, kind: Kind | None, held: list[Held], position: int) -> Any:
        if isinstance(argument, Computed):
            return self._value(self.grouping.resolve(argument.term, position))
        if isinstance(argument, Constant):
            return argument.value
        if not isinstance(argument, Operand):
            return tuple(self._argument(item, kind, held, position) for item in argument)
        array, had, hint, _ = held[argument.place]
        terms = [self.grouping.resolve(size, position) for size in argument.sizes]
        if [term == 1 for term in terms] != [term == 1 for term in had]:
            lengths = iter([length for length, term in zip(array.shape, had) if term != 1])
            array = array.reshape([1 if term == 1 else next(lengths) for term in terms])
        array = refit(array, [self.plan.capacities.of(term) for term in terms])
        if kind is not Kind.PADDED:
            return array
        is_same = tuple(terms) == had or (
            isinstance(hint, Coordinates) and hint.axis is None and _squeezed(terms) == _squeezed(had)
        )
        return Padded(array, [self._size(term) for term in terms], hint if is_same else None)

    def _extent(self, spec: Spec, position: int) -> Extent:
        terms = [self.grouping.resolve(size, position) for size in spec.sizes]
        return Extent(JAX_DTYPE[spec.dtype], tuple(map(self._size, terms)), tuple(map(self.plan.capacities.of, terms)))

    def _hold(self, array: jax.Array, spec: Spec, position: int, hint: Hint = None) -> Held:
        if debug.mode == "poison":
            array = self._extent(spec, position).where_real(array, _poison(array.dtype))
        return Held(array, tuple(self.grouping.resolve(size, position) for size in spec.sizes), hint)

    def _input(self, source: Held | jax.Array, spec: Spec, position: int) -> Held:
        """A call may know a value by other sizes than its maker did, if a check has since made them equal."""
        if isinstance(source, Held):
            if source.terms == tuple(self.grouping.resolve(size, position) for size in spec.sizes):
                return source
            return self._input(source.array, spec, position)._replace(weight=source.weight)
        capacities = [self.plan.capacities.of(self.grouping.resolve(size, position)) for size in spec.sizes]
        return self._hold(refit(source, capacities), spec, position)

    def _size(self, term: Term) -> Any:
        if isinstance(term, int) or term == EMPTY:
            return 0 if term == EMPTY else term
        if term not in self._sizes:
            size = self._value(term)
            # After an overflow or a failed check a formula can give anything, and the rules must not see that.
            inside = size if isinstance(term, Variable) else jnp.clip(size, 0, self.plan.capacities.of(term))
            self._sizes[term] = weakly_typed(inside)
        return self._sizes[term]

    def _value(self, term: Term) -> Any:
        if not isinstance(term, Variable | Formula):
            return term
        if term not in self._values:
            if isinstance(term, Variable):
                value = self._numbers[np.float64 if self.grouping.is_float[term.place] else np.int64][term.place]
            elif term.is_real:
                value = reals.OPERATIONS[term.op](*(cast(self._value(arg), np.float64) for arg in term.args))
            else:
                value = _OPERATIONS[term.op](*map(self._value, term.args))
            self._values[term] = weakly_typed(value)
        return self._values[term]


def _squeezed(terms: Sequence[Term]) -> list[Term]:
    return [term for term in terms if term != 1]


def _listed(results: Results) -> Sequence[Result]:
    return results if isinstance(results, Sequence) else [] if results is None else [results]


def _with_denormals(rule: Rule, arguments: dict[str, Any], outs: Sequence[Extent]) -> list[jax.Array]:
    found: list[checks.Check] = []

    def lower() -> tuple[list[jax.Array], list[jax.Array]]:
        with checks.collecting() as own:
            results = _listed(rule.lower(**arguments))
        found.extend(own)
        return [_fitted(getattr(x, "array", x), out) for x, out in zip(results, outs)], [check.holds for check in own]

    results, passed = gradual.keeping_denormals(lower)
    for check, holds in zip(found, passed):
        checks.ensure(holds, check.kind, check.message)
    return results


def _without_float8(rule: Rule, arguments: dict[str, Any], dtypes: list[np.dtype]) -> Results:
    """A rule that only moves elements is given bytes for them. Any other works in float32, and is rounded after."""
    as_bytes = rule.only_moves and len(dtypes) > 1 and len(set(dtypes)) == 1

    def stand_in(x: Any) -> Any:
        if not (isinstance(x, Extent | jax.Array) and float8.is_float8(x.dtype)):
            return x
        if isinstance(x, Padded):
            return x.like(stand_in(x.array))
        if isinstance(x, Extent):
            return dataclasses.replace(x, dtype=np.dtype(np.uint8 if as_bytes else np.float32))
        return x.view(np.uint8) if as_bytes else x.astype(np.float32)

    result: Any = rule.lower(**jax.tree.map(stand_in, arguments))
    return getattr(result, "array", result).view(dtypes[0]) if as_bytes else result


def _fitted(result: Any, out: Extent) -> jax.Array:
    """A rule's result with the dtype and the capacities that were planned for it."""
    array = cast(result, out.dtype)
    if array.ndim != out.ndim:
        array = array.reshape(out.capacities) if array.ndim else lax.broadcast(array, out.capacities)
    if array.shape != out.capacities:
        array = jnp.broadcast_to(
            array, [want if have == 1 else have for have, want in zip(array.shape, out.capacities)]
        )
        short = [isinstance(size, int) and have < size for have, size in zip(array.shape, out.sizes)]
        assert not any(short), f"a rule gave the shape {array.shape} for the sizes {out.sizes}"
    return refit(array, out.capacities)


def _poison(dtype: np.dtype) -> Any:
    return np.nan if is_inexact(dtype) else True if dtype == np.bool_ else int(np.iinfo(dtype).max // 3)
