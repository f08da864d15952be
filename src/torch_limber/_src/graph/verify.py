"""Checks that a tape is a well-formed graph. The tests run it on every cut."""

from collections.abc import Iterator

from .fragment import Argument, Spec, Structure
from .tape import SLOT_BITS, Tape


class MalformedGraph(AssertionError):
    """A fault in limber, never in the user's program."""


def operands(argument: Argument) -> Iterator[Argument]:
    if argument.kind == "operand":
        yield argument
    elif argument.kind == "many":
        for item in argument.value:
            yield from operands(item)


def verify(tape: Tape) -> None:
    leaves = list(tape.leaves)
    for position, call in enumerate(tape.calls):
        structure = call.fragment.pattern.structure

        def expect(condition: bool, fault: str, operator: str = call.fragment.label, at: int = position) -> None:
            if not condition:
                raise MalformedGraph(f"call {at} ({operator}): {fault}")

        expect(len(call.edges) == len(structure.inputs), "the number of inputs is not the pattern's")
        expect(len(call.late) == len(structure.late), "the number of scalars is not the pattern's")
        for edge, spec in zip(call.edges, structure.inputs):
            expect(edge >> SLOT_BITS < position, "an input comes from a later call")
            value = leaves[~edge] if edge < 0 else tape.calls[edge >> SLOT_BITS].outputs[edge % (1 << SLOT_BITS)]
            expect((value.form.dtype, value.form.ndim) == (spec.dtype, len(spec.sizes)), f"{value.form} is no {spec}")
            expect(edge >= 0 or (value.data is not None and not value.form.symbolic), "a leaf has no data")
        specs, faults = _places(structure)
        expect(not faults, "; ".join(faults))
        for place, value in zip(structure.outputs, call.outputs, strict=True):
            form = value.form
            expect((form.dtype, form.ndim) == (specs[place].dtype, len(specs[place].sizes)), f"{form} is misdeclared")
            expect(form.is_dense and form.layout.offset == 0, f"{form.layout} is no layout for a storage")


def _places(structure: Structure) -> tuple[list[Spec], list[str]]:
    specs, faults = list(structure.inputs), []
    for node in structure.nodes:
        for operand in (operand for _, argument in node.arguments for operand in operands(argument)):
            if operand.value >= len(specs):
                faults.append(f"{node.rule} uses a value before it is made")
            elif sum(size != 1 for size in operand.detail) != sum(size != 1 for size in specs[operand.value].sizes):
                faults.append(f"{node.rule} gives an operand other axes than it has")
        specs += node.results
    return specs, faults
