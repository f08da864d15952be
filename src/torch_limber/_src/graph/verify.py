"""Checks that a tape is a well-formed graph. The tests run it on every cut."""

from .. import caches
from .block import Pattern
from .slots import index_of, position_of
from .tape import Tape


class MalformedGraph(AssertionError):
    """A fault in limber, never in the user's program."""


def verify(tape: Tape) -> None:
    leaves = list(tape.leaves)
    for position, call in enumerate(tape.calls):
        block = call.fragment.block

        def expect(condition: bool, fault: str, operator: str = call.fragment.label, at: int = position) -> None:
            if not condition:
                raise MalformedGraph(f"call {at} ({operator}): {fault}")

        expect(len(call.late) == len(block.late), "the number of scalars is not the block's")
        expect(len(call.fragment.numbers) == 8 * len(block.numbers), "the number of numbers is not the block's")
        expect(all(position_of(edge) < position for edge in call.edges), "an input comes from a later call")
        values = [leaves[~e] if e < 0 else tape.calls[position_of(e)].outputs[index_of(e)] for e in call.edges]
        for edge, value in zip(call.edges, values):
            expect(edge >= 0 or (value.data is not None and not value.form.symbolic), "a leaf has no data")
        for form in (value.form for value in call.outputs):
            expect(form.is_dense and form.layout.offset == 0, f"{form.layout} is no layout for a storage")
        for inner in block.calls:
            expect(len(inner.edges) == len(inner.pattern.inputs), "the number of inputs is not the pattern's")
            expect(not (faults := _faults(inner.pattern)), "; ".join(faults))
        taken = [(~e, spec) for c in block.calls for e, spec in zip(c.edges, c.pattern.inputs) if e < 0]
        expect(all(place < len(values) for place, _ in taken), "the number of inputs is not the block's")
        inputs = [(values[place], spec) for place, spec in taken]
        results = [block.calls[position_of(slot)].pattern.results[index_of(slot)] for slot in block.outputs]
        for value, spec in (*inputs, *zip(call.outputs, results, strict=True)):
            expect((value.form.dtype, value.form.ndim) == (spec.dtype, len(spec.sizes)), f"{value.form} is no {spec}")


@caches.lru()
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
