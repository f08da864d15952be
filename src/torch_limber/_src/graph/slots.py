"""How a graph names its values.

Note [Slots]
A call's *position* is its index on a tape, in a block or in a graph. A *slot* names one of a call's results: it packs
the call's position and the result's index into one int, so slots are ordered as their calls are, and a key hashes
quickly. An *edge* names an input. It is a slot, or for the *leaf* number `i`, which comes from outside, the negative
int `~i`. A tape's positions count a block as one call, and a graph's count each call inside it: `Key.flattened` maps
between them.
"""

from typing import TypeAlias

Position: TypeAlias = int
Slot: TypeAlias = int
Edge: TypeAlias = int

_BITS = 16
#: A call has fewer results than this.
MOST_RESULTS = 1 << _BITS


def slot_at(position: Position, index: int = 0) -> Slot:
    return (position << _BITS) + index


def position_of(slot: Slot) -> Position:
    """Negative for a leaf."""
    return slot >> _BITS


def index_of(slot: Slot) -> int:
    return slot % MOST_RESULTS
