"""Many calls that a tape holds as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..sites import Site
from .pattern import Pattern

#: A value's slot is its call's position, shifted by this, plus its position among that call's outputs.
SLOT_BITS = 16


class TracedCall(NamedTuple):
    pattern: Pattern
    #: For each input its slot within the trace, or the complement of its position among the trace's inputs.
    edges: tuple[int, ...]
    #: For each of the pattern's symbols, its position among those of the fragment that holds the trace.
    symbols: tuple[int, ...]
    label: str
    site: Site


class Trace:
    """A closed list of calls, which takes the place of a pattern in a fragment. It hashes by identity.

    That fragment's numbers are those of the calls one after the other, and so are its late scalars. Each count among
    the calls makes the tape's next symbol, as it would if it stood on the tape itself. Each write to an
    input is an output, and is made on the tape right after the call: a failure in the middle keeps those before it.
    """

    def __init__(self, calls: Sequence[TracedCall], outputs: Sequence[int]) -> None:
        self.calls = calls
        #: The slots of the values that are seen from outside. No two are the same, and none is an input.
        self.outputs = outputs
        self.numbers = "".join([call.pattern.numbers for call in calls])
        self.late = "".join([call.pattern.late for call in calls])

    def __repr__(self) -> str:
        return f"trace of {len(self.calls)} calls"
