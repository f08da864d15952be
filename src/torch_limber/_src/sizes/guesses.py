"""Guesses which of a call's ints vary, and how they follow from each other. Every use of a guess checks it."""

import itertools
import math
from collections.abc import Iterable, Sequence

from .expr import Size, product, substitute, symbol

#: Products are tried of up to three of this many lengths.
_MOST_LENGTHS = 6


class Relations:
    """Formulas that give some ints in each of several samples. An int that has not changed is its own."""

    def __init__(self, samples: Sequence[Sequence[Size]]) -> None:
        self._samples, self._columns = samples, list(zip(*samples))
        self.formulas = list(samples[-1])
        #: For each parameter, which is the symbol `~i`, where its value lies among the ints.
        self.places: list[int] = []
        self.changed = {place for place, column in enumerate(self._columns) if len(set(column)) > 1}
        self._lengths: list[Size] = []
        self._values: dict[Size, tuple[Size, ...]] = {}

    def explain(self, places: Iterable[int], first: Sequence[Size] = ()) -> None:
        """Finds the formulas of those that have changed, from the smallest up.

        Each is a multiple of one of `first` or of a product of lengths; or else it is a length itself: an earlier one
        plus a constant, or a new parameter.
        """
        found: dict[tuple[Size, ...], Size] = {}
        for place in sorted(self.changed.intersection(places), key=lambda place: (self._columns[place], place)):
            column = self._columns[place]
            if column not in found:
                found[column] = self._multiple(column, first) or self._length(column, place)
            self.formulas[place] = found[column]

    def _multiple(self, column: tuple[Size, ...], first: Sequence[Size]) -> Size | None:
        factors = (itertools.combinations_with_replacement(self._lengths[:_MOST_LENGTHS], n) for n in (1, 2, 3))
        for candidate in itertools.chain(first, map(product, itertools.chain.from_iterable(factors))):
            values = self._of(candidate)
            factor = column[0] // values[0] if isinstance(values[0], int) and values[0] else 0
            if tuple([value * factor for value in values]) == column:
                return candidate * factor
        return None

    def _length(self, column: tuple[Size, ...], place: int) -> Size:
        for length in self._lengths:
            gap, *others = {own - other for own, other in zip(column, self._of(length))}
            if not others and isinstance(gap, int) and gap > 0:
                self._lengths.append(length + gap)
                break
        else:
            self._lengths.append(symbol(~len(self.places), 2, math.inf))
            self.places.append(place)
        return self._lengths[-1]

    def _of(self, formula: Size) -> tuple[Size, ...]:
        """Its value in each sample."""
        if formula not in self._values:
            facts = ({~i: sample[at] for i, at in enumerate(self.places)} for sample in self._samples)
            self._values[formula] = tuple([substitute(formula, known) for known in facts])
        return self._values[formula]
