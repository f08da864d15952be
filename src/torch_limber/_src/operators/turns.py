"""A loop in which each turn makes a selection and reads something, as one over experts does.

Its reads cut the forward pass into programs that all turns share. The backward pass would be one graph, with a size for
each turn, and a new graph whenever a turn was left out or kept one row. So it is cut between the same turns.
"""

import bisect
import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..graph import Tape
from ..runtime import pending
from ..sites import Site
from ..torch_internals import autograd, engine

_FEWEST_TURNS = 4
_MOST_REMEMBERED = 1 << 14


class _Turn(NamedTuple):
    #: The number of the first node that autograd made after the count.
    start: int
    tape: Tape
    site: Site


class _Turns(threading.local):
    def __init__(self) -> None:
        #: Since the last backward pass, the first count of each tape.
        self.noted: collections.deque[_Turn] = collections.deque(maxlen=_MOST_REMEMBERED)


_turns = _Turns()


def note_count(tape: Tape) -> None:
    if len(tape.origins) == 1 and torch.is_grad_enabled():
        _turns.noted.append(_Turn(autograd.next_number(), tape, tape.origins[0][1]))


def _starts_of_loops(turns: Sequence[_Turn]) -> list[int]:
    times = collections.Counter(turn.site for turn in turns)
    return [turn.start for turn in turns if times[turn.site] >= _FEWEST_TURNS]


def _cut(_gradients: object) -> None:
    work = pending.current()
    work.cut("backward left a turn of a loop", wait=bool(work.tape.origins))


def _cut_between_turns(roots: autograd.Roots) -> None:
    """The engine runs the latest node first, so each cut comes before the last node ahead of a turn."""
    if not _turns.noted:
        return
    turns = [turn for turn in _turns.noted if turn.tape.runner is pending.existing() and not turn.tape.is_open]
    _turns.noted.clear()
    if not _starts_of_loops(turns):
        return
    nodes = autograd.numbered_nodes(roots)
    numbers = sorted(nodes)
    starts = _starts_of_loops([turn for turn in turns if numbers and numbers[0] < turn.start <= numbers[-1]])
    for place in {bisect.bisect_left(numbers, start) for start in starts}:
        nodes[numbers[place - 1]].register_prehook(_cut)


engine.before_backward.append(_cut_between_turns)
