"""Replays a function of lists of tensors, such as an optimizer's update, so that it makes no tensor for each item."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from .. import caches, tuning
from ..graph import Form
from ..record.tensor import LimberTensor
from ..torch_internals import optimizers, tensors
from ..torch_internals.optimizers import Counter
from .arguments import Argument
from .traced import Traced

_FORM, _KIND = operator.attrgetter("_form"), operator.attrgetter("is_cpu", "ndim", "requires_grad")
_chain = itertools.chain.from_iterable


class Listwise:
    """Its function takes lists, and options by keyword. It is pure, as `Traced` asks, and returns a tensor or None.

    A list may hold counters, which are CPU tensors without dimensions. The trace has their values as floats.
    """

    def __init__(self, function: Callable[..., Tensor | None]) -> None:
        self._function, self._traced = function, Traced(self._apply)

    def __call__(self, *lists: list[Tensor], **options: Any) -> Tensor | None:
        usual = functools.partial(self._function, *lists, **options)
        kinds = "".join(map(_kind_of, lists))
        is_even = kinds[:1] == "t" and "?" not in kinds and len(set(map(len, lists)) - {0}) == 1
        if not (tuning.on.list_replay and is_even and len(lists[0]) >= tuning.LEAST_LISTED):
            return usual()
        if not next(_sightings(self, tuple(map(_FORM, lists[0])))):
            return usual()
        counters = list(_chain(items for items, kind in zip(lists, kinds) if kind == "c"))
        if len(set(map(id, counters))) < len(counters):  # a parameter that is listed twice
            return usual()
        given = _chain(items for items, kind in zip(lists, kinds) if kind == "t")
        outline: list[Argument] = [kinds, len(lists[0]), " ".join(options), *options.values()]
        with tensors.without_torch_function():
            counts = list(map(Tensor.item, counters))
        found: Any = self._traced.replayed((*outline, *given, *counts))
        if found is None:
            return usual()
        optimizers.set_counters(counters, found[1:])
        return found[0]

    def _apply(self, kinds: str, length: Any, names: str, *args: Any) -> Sequence[Argument]:
        rest, length = iter(args), int(length)
        options = dict(zip(names.split(), rest))
        of_kind: dict[str, Iterator[Any]] = {"t": rest, "c": map(Counter, rest)}
        lists: list[list[Any]] = [[] for _ in kinds]
        for wanted, source in of_kind.items():
            for items, kind in zip(lists, kinds):
                items += itertools.islice(source, length * (kind == wanted))
        counters = list(_chain(items for items, kind in zip(lists, kinds) if kind == "c"))
        return [self._function(*lists, **options), *[counter.number for counter in counters]]


@caches.lru(tuning.FEW_ENTRIES)
def _sightings(_function: Listwise, _forms: tuple[Form, ...]) -> Iterator[int]:
    """A list that keeps changing, as under LayerDrop, is not worth a recording each time."""
    return itertools.count()


def _kind_of(items: object) -> str:
    """A letter for tensors, for counters, for an empty list, or else a question mark."""
    types = set(map(type, items)) if type(items) is list else None
    if types == {Tensor} and set(map(_KIND, items)) == {(True, 0, False)}:  # type: ignore[call-overload]
        return "c"
    return "t" if types == {LimberTensor} else "e" if types == set() else "?"
