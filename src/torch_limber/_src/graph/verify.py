"""Checks that a tape is a well-formed graph. The tests run it on every cut."""

import functools

from .pattern import Pattern
from .tape import Tape
from .trace import SLOT_BITS, Trace


class MalformedGraph(AssertionError):
    """A fault in limber, never in the user's program."""


def verify(tape: Tape) -> None:
    leaves = list(tape.leaves)
    for position, call in enumerate(tape.calls):
        pattern = call.fragment.pattern

        def expect(condition: bool, fault: str, operator: str = call.fragment.label, at: int = position) -> None:
            if not condition:
                raise MalformedGraph(f"call {at} ({operator}): {fault}")

        expect(len(call.late) == len(pattern.late), "the number of scalars is not the pattern's")
        expect(len(call.fragment.numbers) == 8 * len(pattern.numbers), "the number of numbers is not the pattern's")
        expect(all(edge >> SLOT_BITS < position for edge in call.edges), "an input comes from a later call")
        values = [leaves[~e] if e < 0 else tape.calls[e >> SLOT_BITS].outputs[e % (1 << SLOT_BITS)] for e in call.edges]
        for edge, value in zip(call.edges, values):
            expect(edge >= 0 or (value.data is not None and not value.form.symbolic), "a leaf has no data")
        for form in (value.form for value in call.outputs):
            expect(form.is_dense and form.layout.offset == 0, f"{form.layout} is no layout for a storage")
        if isinstance(pattern, Trace):
            inputs = [(values[~e], s) for c in pattern.calls for e, s in zip(c.edges, c.pattern.inputs) if e < 0]
            results = [pattern.calls[s >> SLOT_BITS].pattern.results[s % (1 << SLOT_BITS)] for s in pattern.outputs]
        else:
            expect(len(values) == len(pattern.inputs), "the number of inputs is not the pattern's")
            expect(not (faults := _faults(pattern)), "; ".join(faults))
            inputs, results = list(zip(values, pattern.inputs)), pattern.results
        for value, spec in (*inputs, *zip(call.outputs, results, strict=True)):
            expect((value.form.dtype, value.form.ndim) == (spec.dtype, len(spec.sizes)), f"{value.form} is no {spec}")


@functools.lru_cache(maxsize=1 << 10)
def _faults(pattern: Pattern) -> list[str]:
    specs, faults = list(pattern.inputs), []
    for node in pattern.nodes:
        for place, sizes in node.operands:
            if place >= len(specs):
                faults.append(f"{node.rule} uses a value before it is made")
            elif sum(size != 1 for size in sizes) != sum(size != 1 for size in specs[place].sizes):
                faults.append(f"{node.rule} gives an operand other axes than it has")
        specs += node.results
    return faults
