"""One pass over a traced program, which puts each guard's remedy on the values that it picks."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from ... import caches
from . import origins
from .origins import Origin
from .repeats import Atom, without_repeats

#: Gives the same values as it is given, in a way that XLA cannot see through.
Remedy: TypeAlias = Callable[[Array], Array]

#: The calls that XLA inlines, each with the parameter that holds its body.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class Step(NamedTuple):
    """An equation, as a guard sees it."""

    primitive: str
    operands: Sequence[Origin]
    result: Origin

    def others(self, x: Origin) -> list[Origin]:
        """The operands beside `x`, or `x` itself where it is all of them."""
        return [other for other in self.operands if other is not x] or [x]


class Guard(NamedTuple):
    primitives: Sequence[str]
    remedy: Remedy
    #: Picks from the step's operands and its result.
    picks: Callable[[Step], Iterable[Origin]]


def guarded(function: Callable[..., list[Array]], guards: Sequence[Guard]) -> Callable[..., list[Array]]:
    def rewritten(*arguments: Array) -> list[Array]:
        # As one call, the program is not traced a second time when it is evaluated.
        closed, rewriter = jax.make_jaxpr(jax.jit(function))(*arguments), _Rewriter(guards)
        inputs = [Origin(aval, sources=1 << place) for place, aval in enumerate(closed.in_avals)]
        return core.jaxpr_as_fun(rewriter.rewrite(closed, inputs)[0])(*arguments)

    return rewritten


class _Rewriter:
    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = collections.defaultdict(list)
        for guard in guards:
            for primitive in guard.primitives:
                self._guards[primitive].append(guard)

    def rewrite(self, closed: core.ClosedJaxpr, inputs: Sequence[Origin]) -> tuple[core.ClosedJaxpr, list[Origin]]:
        """A body that needs no guard stays the same object, which JAX lowers only once."""
        jaxpr = without_repeats(closed.jaxpr)
        known = dict(zip(jaxpr.invars, inputs))
        known.update(zip(jaxpr.constvars, map(origins.constant, closed.consts)))

        def origin(atom: Atom) -> Origin:
            return origins.constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

        equations: list[core.JaxprEqn] = []
        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, list(map(origin, equation.invars))
            if name in CALLS:
                old = equation.params[CALLS[name]]
                new, results = self.rewrite(old, operands)
                equations.append(
                    equation if new is old else equation.replace(params=equation.params | {CALLS[name]: new})
                )
            else:
                results = [origins.of_result(equation, operands, var.aval) for var in equation.outvars]  # type: ignore[arg-type]
                equations += self._guarded(equation, operands, results) if name in self._guards else [equation]
            known.update(zip(equation.outvars, results))
        is_same = len(equations) == len(closed.eqns) and all(a is b for a, b in zip(equations, closed.eqns))
        rewritten = closed if is_same else core.ClosedJaxpr(jaxpr.replace(eqns=equations), closed.consts)
        return rewritten, list(map(origin, jaxpr.outvars))

    def _guarded(self, equation: core.JaxprEqn, operands: list[Origin], results: list[Origin]) -> list[core.JaxprEqn]:
        step = Step(equation.primitive.name, operands, results[0])
        picked = [(guard.remedy, x) for guard in self._guards[step.primitive] for x in guard.picks(step)]
        if not picked:
            return [equation]

        def remedies(x: Origin) -> Iterable[Remedy]:
            return dict.fromkeys(remedy for remedy, other in picked if other is x)

        before: list[core.JaxprEqn] = []
        after: list[core.JaxprEqn] = []
        invars, result = list(equation.invars), equation.outvars[0]
        for place, operand in enumerate(operands):
            for remedy in remedies(operand):
                before.append(_applied(remedy, invars[place], core.Var(invars[place].aval)))
                invars[place] = before[-1].outvars[0]
        for remedy in remedies(step.result):
            unguarded = core.Var(result.aval)
            after.insert(0, _applied(remedy, unguarded, result))
            result = unguarded
        return [*before, equation.replace(invars=invars, outvars=[result, *equation.outvars[1:]]), *after]


def _applied(remedy: Remedy, operand: Atom, result: core.Var) -> core.JaxprEqn:
    return _traced(remedy, operand.aval).replace(invars=[operand], outvars=[result])


@caches.lru()
def _traced(remedy: Remedy, aval: ShapedArray) -> core.JaxprEqn:
    """A remedy as one equation with one operand."""
    first, *others = jax.make_jaxpr(remedy)(aval).eqns
    return jax.make_jaxpr(jax.jit(remedy))(aval).eqns[0] if others or len(first.invars) > 1 else first
