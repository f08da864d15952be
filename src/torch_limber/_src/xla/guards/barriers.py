"""The fault that the barriers themselves bring, where they last until buffers are assigned, as on the CPU.

A barrier's result is its operand's buffer. A kernel may be given both, read one element by element and the other in
any order. XLA looks at only one of the two before it lets the kernel write to that buffer. Fusion and merged
subexpressions decide whether such a kernel arises, so the compiled program is searched for it.
"""

import collections
import math
import re

from jax import Array, lax

from .rewriting import Guard

_ALIAS = re.compile(r"(%\S+) = \S+ (?:opt-barrier|bitcast)\((%[^,)]+)\)")
_BARRIER = re.compile(r"(%\S+) = (\w+\[\S*\])\S* opt-barrier\(")
_KERNEL = re.compile(r"= (\w+\[\S+\])\S* fusion\(([^)]+)\)")
_NAME = re.compile(r"%[^,\s]+")


def may_overwrite_an_operand(hlo: str) -> bool:
    """Whether a kernel is given a buffer twice that could hold its result, and that has been through a barrier."""
    sources = dict(_ALIAS.findall(hlo))

    def buffer(name: str) -> str:
        return buffer(sources[name]) if name in sources else name

    barred = {buffer(name): _room(array) for name, array in _BARRIER.findall(hlo)}
    for result, operands in _KERNEL.findall(hlo):
        uses = collections.Counter(map(buffer, set(_NAME.findall(operands))))
        if any(count > 1 and barred.get(name) == _room(result) for name, count in uses.items()):
            return True
    return False


def _room(array: str) -> tuple[str, int]:
    dtype, _, sizes = array.partition("[")
    return dtype, math.prod(map(int, re.findall(r"\d+", sizes)))


def _copied(x: Array) -> Array:
    return lax.select(lax.optimization_barrier(True), x, lax.full_like(x, 0))


#: Gives each barrier a buffer of its own, at the price of a copy.
APART = (Guard(["optimization_barrier"], _copied, lambda step: step.operands),)
