"""Keeps the size of XLA's code linear in that of the graph.

XLA fuses a chain of cheap operations into each kernel that reads its result. In a residual network the chain behind a
layer's input runs back to the first layer, so the code grows with the square of the depth. A barrier ends a chain.
"""

import collections
from collections.abc import Iterable

from ..graph.key import Graph
from ..graph.node import Node
from .rule import RULES

#: A rule of this weight is a kernel of its own, and a new chain starts after it.
_UNFUSED = 8
#: A chain of this weight is computed once, and not again by each reader.
_HEAVIEST_COPIED = 4
#: The time to compile one kernel grows faster than its length, so even a chain with one reader ends here.
_HEAVIEST = 96


def shared_slots(graph: Graph, outputs: Iterable[int]) -> set[int]:
    """The values that several kernels read. A rule that is more than elementwise may well be several kernels."""
    readers = collections.Counter(outputs)
    passes = {p: 1 + any(RULES[node.rule].weight > 1 for node in p.nodes) for p in set(graph.patterns)}
    for pattern, edges in zip(graph.patterns, graph.edges):
        readers.update(dict.fromkeys(edges, passes[pattern]))
    return {slot for slot, count in readers.items() if count > 1}


def chain_weight(node: Node, operands: Iterable[int]) -> int:
    """The weight of all that XLA would fuse to compute a node, given the same for its operands."""
    weight = RULES[node.rule].weight
    return 0 if weight >= _UNFUSED else weight + sum(operands)


def must_end(weight: int, is_shared: bool) -> bool:
    return weight >= (_HEAVIEST_COPIED if is_shared else _HEAVIEST)
