"""Does a backward pass that has been taken from the engine: a trace for each stretch, and the Python between them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import sites, tuning
from ..operators import counting
from ..record.dispatch import run
from ..replay import Argument, Traced
from ..replay.arguments import OURS
from ..torch_internals import ambient, autograd, formulas, pauses, tensors
from ..torch_internals.formulas import Stretch
from ..torch_internals.gathering import Gathered
from ..torch_internals.pauses import Gradients

_GRAD, _GRAD_DTYPE = operator.attrgetter("grad"), operator.attrgetter("grad_dtype")


class _Replay:
    """A graph saves the same few sizes a thousand times. A trace takes one of each group that has stayed equal."""

    def __init__(
        self, stretches: list[Stretch], dtypes: Sequence[torch.dtype | None], labels: Iterable[Hashable]
    ) -> None:
        firsts: dict[Hashable, int] = {}
        #: For each size, the first of its group.
        self.leaders = [firsts.setdefault(label, place) for place, label in enumerate(labels)]
        self.places = list(firsts.values())
        self.stretches, self._dtypes = stretches, dtypes
        self.traces = [Traced(functools.partial(self._apply, stretch)) for stretch in stretches]
        self.is_worthwhile = sum(len(s.steps) for s in stretches) >= tuning.LEAST_BETWEEN_PAUSES * (len(stretches) - 1)

    def _apply(self, stretch: Stretch, filled: str, unshared: str, with_grad: str, *args: Any) -> Gradients:
        """Takes the saved tensors, the other slots that are `filled`, the leaves' `.grad`, the sizes, and the masks."""
        rest = iter(args)
        with tensors.without_torch_function():
            saved = dict(zip(stretch.saved, map(formulas.as_saved, rest)))
            others = dict(zip(map(int, filled.split()), rest))
            olds = dict(zip(map(int, with_grad.split()), rest))
            sizes = dict(zip(self.places, rest))
            for mask in rest:
                counting.assume(mask, tuple(itertools.islice(rest, mask.dim())))
            every_size = list(map(sizes.__getitem__, self.leaders))
            return stretch(saved, others, olds, every_size, self._dtypes, _fits, map(int, unshared.split()))


def _fits(gradient: Any, leaf: Any) -> bool:
    if not (type(gradient) in OURS and type(leaf) in OURS and leaf._form.is_dense):
        return False
    axes = zip(leaf._form.sizes, gradient._form.layout.strides, leaf._form.layout.strides)
    return all(own != 0 if size == 1 else own == wanted for size, own, wanted in axes)


class Pass:
    def __init__(
        self, graph: Gathered, symbolic: dict[int, torch.SymInt], site: sites.Site, asked: Sequence[Any]
    ) -> None:
        """It takes the saved tensors out of `graph`, and lets go of each once the engine would have."""
        self._own, saved, sizes, self._given = graph
        with tensors.without_torch_function():
            ends = [*map(saved.__getitem__, self._own.leaves), *asked]
            dtypes = tuple([x.grad_dtype if x.is_leaf else None for x in ends] if asked else map(_GRAD_DTYPE, ends))
            self._versions = list(map(ambient.version, saved)) if self._own.has_pauses else []
        replay = self._own.memo.get(key := (site, dtypes, breaks := self._own.breaks(self._given)))
        if replay is None or list(map(sizes.__getitem__, replay.leaders)) != sizes:
            labels = zip(replay.leaders, sizes) if replay else sizes
            replay = self._own.memo[key] = _Replay(self._own.stretches(breaks), dtypes, labels)
        self._replay: _Replay = replay
        self._sizes = [symbolic.get(size, size) for size in map(sizes.__getitem__, replay.places)]
        self._saved, self._others = dict(enumerate(saved)), dict[int, Tensor]()
        saved.clear()
        self._asked = [*self._own.asked, *[None] * len(asked)][: len(asked)]
        self.has_pauses = self._own.has_pauses
        #: Whether it had to be recorded, or could not be.
        self.has_missed = not replay.is_worthwhile

    def play(self) -> None:
        for stretch, traced in zip(self._replay.stretches, self._replay.traces):
            for pause, template, slots, used in stretch.pauses:
                self._require_unwritten(self._saved.keys() & used if pause is pauses.custom else ())
                arguments = formulas.filled(template, self._saved, self._others, self._given)
                self._fill(slots, pauses.checked(pause, arguments, self._given.values()))  # type: ignore[arg-type]
                del arguments
            self._require_unwritten(stretch.read if self._versions else ())
            # As one handler, so that no cut falls where the saved tensors are still held and would be outputs.
            run(self._play, (stretch, traced), {})

    @property
    def asked(self) -> tuple[Tensor | None, ...]:
        """Once it has been played, the gradients that `autograd.grad` returns."""
        return tuple(map(self._others.get, self._asked))  # type: ignore[arg-type]

    def _require_unwritten(self, places: Iterable[int]) -> None:
        with tensors.without_torch_function():
            if any(ambient.version(self._saved[place]) != self._versions[place] for place in places):
                raise RuntimeError(autograd.MODIFIED)

    def _play(self, pair: tuple[Stretch, Traced], _: object) -> None:
        (stretch, traced), saved, others = pair, self._saved, self._others
        with tensors.without_torch_function():
            leaves, filled = list(map(saved.__getitem__, stretch.leaves)), sorted(others.keys() & stretch.others)
            unshared = [slot for slot in filled if tensors.is_only_in(others, slot)]
            olds = {place: old for place, old in zip(stretch.leaves, map(_GRAD, leaves)) if old is not None}
            args: list[Argument] = [*map(saved.__getitem__, stretch.saved), *map(others.get, filled), *olds.values()]
            masks = counting.found_among(args)  # type: ignore[arg-type]
            for position in stretch.on_host:
                args[position] = formulas.as_number(args[position])  # type: ignore[arg-type]
            args += *self._sizes, *(x for mask, coordinates in masks for x in (mask, *coordinates))
        misses, apply = traced.misses, traced if self._replay.is_worthwhile and stretch.steps else traced.function
        names = [" ".join(map(str, slots)) for slots in (filled, unshared, olds)]
        found: Any = autograd.without_grad(lambda: apply(*names, *args))
        self.has_missed |= traced.misses > misses
        with tensors.without_torch_function():
            for leaf, gradient in zip(leaves, found):
                if gradient is not None:
                    leaf.grad = gradient
        for place in (*stretch.spent, *filled):
            del (saved if place in saved else others)[place]
        self._fill(stretch.gives, found[len(leaves) :])

    def _fill(self, slots: Sequence[int | None], found: Gradients) -> None:
        self._others |= {slot: x for slot, x in zip(slots, found) if slot is not None and x is not None}
