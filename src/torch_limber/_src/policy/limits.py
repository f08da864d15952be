"""When to cut a tape that nobody reads.

The cut has to fall at the same point of each repetition of the user's loop, or every cut would be a new program.
"""

from collections.abc import Hashable, Sequence

from .. import tuning
from ..graph import Tape


def period(tokens: Sequence[Hashable]) -> int | None:
    """The length of the loop body that the sequence ends with, if its last half or more repeats at least twice."""
    backwards = tokens[::-1]
    border, found = [0] * len(backwards), None
    for i in range(1, len(backwards)):
        length = border[i - 1]
        while length and backwards[i] != backwards[length]:
            length = border[length - 1]
        border[i] = length + (backwards[i] == backwards[length])
        if 2 * (i + 1) >= len(backwards) and 2 * border[i] >= i + 1:
            found = i + 1 - border[i]
    return found


class Limit:
    """Cheap to test after each operator: `is_due` need only be asked once a tape passes `calls` or `bytes`."""

    def __init__(self) -> None:
        self.calls, self.bytes = tuning.SOFT_CALLS, tuning.MOST_DEAD_BYTES
        self._is_final = False
        #: How many more calls the tape would have with its traces expanded.
        self._hidden = 0

    def count_trace(self, length: int) -> int:
        """Counts the trace that has just been recorded as the calls that it holds. Gives the new `calls`."""
        self._hidden += length - 1
        if not self._is_final:
            self.calls -= length - 1
        return self.calls

    def is_due(self, tape: Tape) -> bool:
        length = len(tape.calls)
        if self._is_final or length + self._hidden >= tuning.MOST_CALLS:
            return True
        is_heavy = False
        if tape.uploaded >= self.bytes:
            kept = {*tape.leaves, *(old for _, old, _ in tape.writes)}
            dead = sum(value.data.nbytes for value in kept if value.data is not None and not value.is_held)
            is_heavy, self.bytes = 2 * dead >= tuning.MOST_DEAD_BYTES, tape.uploaded + tuning.MOST_DEAD_BYTES // 2
            if not is_heavy and length < self.calls:
                return False
        body = period([(call.fragment.block, call.site) for call in tape.calls])
        if body is None:
            self.calls = min(max(self.calls, 2 * length + self._hidden), tuning.MOST_CALLS - self._hidden)
            return is_heavy and (not length or dead >= 8 * tuning.MOST_DEAD_BYTES)
        repetitions = -(-length // body)
        if is_heavy:  # batches of changing size would otherwise give a different number of repetitions each time
            repetitions = 1 << (repetitions - 1).bit_length()
        self.calls, self.bytes, self._is_final = repetitions * body, 1 << 62, True
        return length >= self.calls
