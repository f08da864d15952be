"""What one entry on a tape computes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..sites import Site
from .node import Node, Spec
from .slots import Edge, Slot, index_of, position_of

#: The rules that check values other than integers. Each adds itself.
CHECKED_RULES: set[str] = set()
_INTEGERS = {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}


class InnerCall(NamedTuple):
    pattern: Pattern
    #: The block's inputs are its leaves.
    edges: tuple[Edge, ...]
    #: For each of the pattern's symbols, its index among the block's.
    symbols: tuple[int, ...]
    #: The operator's name and the user's line, unless they are those of the tape's entry.
    source: tuple[str, Site] | None = None


class Block:
    """A closed list of calls: one operator, a list of them, or a replayed function. It hashes by identity.

    Its numbers are those of its calls one after the other, and so are its late scalars. Each count among the calls
    makes the tape's next symbol. Each write to an input is an output, and is made on the tape right after the block:
    a failure in the middle keeps those before it. A block that is recorded into another is spliced in.
    """

    def __init__(self, calls: Sequence[InnerCall], outputs: Sequence[Slot]) -> None:
        self.calls = calls
        #: The values that are seen from outside. No two are the same, and none is an input.
        self.outputs = outputs
        #: A letter for each number: "s" for a size or a part of one, "q" for another int, "d" for a float.
        self.numbers: str = "".join([call.pattern.numbers for call in calls])
        #: Likewise for the scalars that come with each call.
        self.late: str = "".join([call.pattern.late for call in calls])
        #: Whether the device may have something to check in it, such as an index.
        self.may_fail: bool = any(call.pattern.may_fail for call in calls)

    def __repr__(self) -> str:
        lines = []
        for position, call in enumerate(self.calls):
            lines.append(f"c{position} = call({', '.join(map(_name, call.edges))})")
            lines += [f"    {node}" for node in call.pattern.nodes]
        return "\n".join([*lines, f"return {', '.join(map(_name, self.outputs))}"])


class Pattern(Block):
    """The block of one operator: nodes over some inputs. `of` interns patterns, so that equal calls have equal keys."""

    def __init__(
        self,
        inputs: tuple[Spec, ...],
        nodes: tuple[Node, ...],
        places: tuple[int, ...],
        numbers: str,
        late: str,
        symbols: int,
    ) -> None:
        self.inputs, self.nodes, self.numbers, self.late, self.symbols = inputs, nodes, numbers, late, symbols
        #: Where each output lies among the inputs and the nodes' results.
        self.places = places
        self.outputs = range(len(places))
        #: How much there is to compile, in nodes. A rule with many scalars, as an optimizer's has, counts as several.
        self.bulk = len(nodes) + len(late) // 2
        has_integers = any(spec.dtype in _INTEGERS for spec in inputs)
        self.may_fail = has_integers or not places or any(node.rule in CHECKED_RULES for node in nodes)
        self.calls = (InnerCall(self, tuple([~i for i in range(len(inputs))]), tuple(range(symbols))),)

    @staticmethod
    def of(*fields: Any) -> Pattern:
        return _interned.get(fields) or _interned.setdefault(fields, Pattern(*fields))

    def with_nodes(self, nodes: tuple[Node, ...]) -> Pattern:
        return Pattern.of(self.inputs, nodes, self.places, self.numbers, self.late, self.symbols)

    @functools.cached_property
    def text(self) -> str:
        """All that it computes, in the same words in every process."""
        return repr((self.inputs, self.nodes, self.places, self.numbers, self.late))

    @functools.cached_property
    def results(self) -> list[Spec]:
        """The spec of each output."""
        specs = [*self.inputs, *(spec for node in self.nodes for spec in node.results)]
        return [specs[place] for place in self.places]

    @functools.cached_property
    def is_count(self) -> bool:
        """Whether it gives the graph's next symbol its value."""
        return any(node.rule == "count" for node in self.nodes)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Pattern] = weakref.WeakValueDictionary()


def _name(edge: Edge) -> str:
    return f"in{~edge}" if edge < 0 else f"c{position_of(edge)}" + f".{index_of(edge)}" * bool(index_of(edge))
