"""Finds the calls that may meet a denormal number, so that they are lowered to arithmetic that keeps one.

XLA's CPU back end and a TPU take a denormal for zero, which makes NaN of `p * (p + 1e-45).log()`. Arithmetic that does
not (`xla/gradual.py`) is several times the work. So it is for a call that is given a tiny number, and for the few calls
that follow from it, in this cut or a later one. Those get another pattern, and so other programs and pieces.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .. import caches, tuning
from .block import Pattern
from .key import Graph, Key
from .node import Constant
from .slots import position_of
from .tape import Value

#: The argument that a marked node has beside its rule's.
MARK = "keeps_denormals"
#: For how many calls in a row a tiny number is followed. With no end, it would reach all that a model computes.
REACH = 8
#: A tensor from the host is looked at if it has no more elements than this, as an epsilon has.
_MOST_SEARCHED = 32
#: Below these a number is tiny. That includes the least normal numbers, which are epsilons too and are then divided.
_TINY, _TINY_IN_FLOAT64 = 2.0**-120, 2.0**-1016
_LIMITS = {torch.float32: _TINY, torch.bfloat16: _TINY, torch.float64: _TINY_IN_FLOAT64}

#: The values that may hold a tiny number, each with the reach that it has left.
_reaches: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()


class Marked(NamedTuple):
    key: Key
    #: For each call, the reach that its results have left.
    reaches: Sequence[int]

    def hand_on(self, outputs: Mapping[int, Value]) -> None:
        for slot, value in outputs.items():
            if value.form.dtype in _LIMITS and (reach := self.reaches[position_of(slot)]):
                _reaches[value] = reach


def note_upload(value: Value) -> None:
    limit, array = _LIMITS.get(value.form.dtype), value.data
    if limit and array.size <= _MOST_SEARCHED and _has_tiny(array.ravel().tolist(), limit):
        _reaches[value] = REACH


def _has_tiny(numbers: Iterable[float], limit: float) -> bool:
    return any(map(limit.__gt__, map(abs, filter(None, numbers))))


def marked(graph: Graph, numbers: np.ndarray, leaves: Iterable[Value]) -> Marked | None:
    """The graph with a mark on each call that may meet a denormal, unless none may. This runs at every cut."""
    seeds: tuple[int, ...] = ()
    floats = numbers[graph.float_places].view(np.float64).tolist()
    if _has_tiny(set(floats), _TINY):
        found = [(graph.position_of(place), x) for place, x in zip(graph.float_places, floats) if 0 < abs(x) < _TINY]
        seeds = tuple([position for position, x in found if abs(x) < _limit(graph.patterns[position])])
    given = tuple([(~i, _reaches[leaf]) for i, leaf in enumerate(leaves) if leaf in _reaches]) if _reaches else ()
    return _spread(graph, seeds, given) if seeds or given else None


def _limit(pattern: Pattern) -> float:
    specs = *pattern.inputs, *(spec for node in pattern.nodes for spec in node.results)
    return max((_LIMITS.get(spec.dtype, 0) for spec in specs), default=0)


@caches.lru(tuning.FEW_ENTRIES)
def _spread(graph: Graph, seeds: tuple[int, ...], given: tuple[tuple[int, int], ...]) -> Marked:
    patterns, reaches, of_leaves = list(graph.patterns), list[int](), dict(given)
    for position, (pattern, edges) in enumerate(zip(graph.patterns, graph.edges)):
        floats = (edge for edge, spec in zip(edges, pattern.inputs) if spec.dtype in _LIMITS)
        met = (of_leaves.get(edge, 0) if edge < 0 else reaches[position_of(edge)] for edge in floats)
        reach = REACH + 1 if position in seeds else max(met, default=0)
        reaches.append(max(reach - 1, 0))
        if reach:
            mark = MARK, Constant(True, "True")
            nodes = tuple([node._replace(arguments=(*node.arguments, mark)) for node in pattern.nodes])
            patterns[position] = pattern.with_nodes(nodes)
    return Marked(graph.key._replace(blocks=tuple(patterns)), reaches)
