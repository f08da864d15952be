"""Each rule makes its own masks and indices, so up to half of a traced program is repeats.

XLA would merge them, but only after they have been guarded, lowered and checked.
"""

from collections.abc import Hashable
from typing import TypeAlias

import numpy as np
from jax.extend import core

Atom: TypeAlias = core.Var | core.Literal

#: These round nothing, and have one result and plain parameters.
_MERGED = {
    *("iota", "broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", "slice", "concatenate"),
    *("lt", "and", "select_n"),
}


def without_repeats(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """The same object, if it has none."""
    firsts: dict[Hashable, core.Var] = {}
    twins: dict[core.Var, core.Var] = {}

    def renamed(atom: Atom) -> Atom:
        return atom if isinstance(atom, core.Literal) else twins.get(atom, atom)

    equations = []
    for equation in jaxpr.eqns:
        operands = list(map(renamed, equation.invars))
        if equation.primitive.name in _MERGED:
            [result] = equation.outvars
            key = equation.primitive, result.aval, *map(_identity, operands), *equation.params.items()
            if not isinstance(result, core.DropVar) and (first := firsts.setdefault(key, result)) is not result:
                twins[result] = first
                continue
        equations.append(equation if operands == equation.invars else equation.replace(invars=operands))
    return jaxpr.replace(eqns=equations, outvars=list(map(renamed, jaxpr.outvars))) if twins else jaxpr


def _identity(atom: Atom) -> Hashable:
    return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, core.Literal) else atom
