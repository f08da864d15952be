"""`backward()` as a trace, once it repeats, with no change to the user's code.

Autograd builds its graph as ever, and PyTorch itself tells whether it is one that has come before. The trace holds the
calls that the engine would have made, in its order, so a loop keeps its program.
"""

from __future__ import annotations

import itertools
import operator
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import caches, debug, interrupts, sites, tuning
from ..operators import counting
from ..record import sizes_as_ints
from ..record.dispatch import run
from ..replay import Argument, Traced, scratch
from ..replay.arguments import OURS
from ..runtime import pending, report
from ..sizes import tags
from ..torch_internals import ambient, autograd, engine, formulas, gathering, tensors
from ..torch_internals.formulas import Gradients
from ..torch_internals.gathering import Gathered

_GRAD_DTYPE = operator.attrgetter("grad_dtype")


class _ReplayBudget:
    """When a place in the user's code tries a replay. A *miss* is a try that records or is refused, and costs time.

    A graph is guessed to repeat if one with as many nodes has come before, and has not been forgotten.
    """

    def __init__(self) -> None:
        self._credit = tuning.MOST_CREDIT
        #: For each number of nodes that has come, whether the last try was a replay.
        self._has_hit: dict[int, bool] = {}

    def is_due(self, nodes: int) -> bool:
        self._credit = min(self._credit + 1, tuning.MOST_CREDIT)
        if nodes in self._has_hit:
            return nodes >= tuning.LEAST_REPLAYED_NODES and (
                self._has_hit[nodes] or self._credit >= tuning.PRICE_OF_MISS
            )
        if len(self._has_hit) >= tuning.CACHE_ENTRIES:
            self._has_hit.clear()
        self._has_hit[nodes] = False
        return False

    def note(self, nodes: int, has_missed: bool) -> None:
        self._credit += -tuning.PRICE_OF_MISS if has_missed else tuning.EARNED_BY_REPLAY
        self._has_hit[nodes] = not has_missed

    def forget(self, nodes: int) -> None:
        self._has_hit.pop(nodes, None)


@caches.lru()
def _replay_budget(_site: sites.Site) -> _ReplayBudget:
    return _ReplayBudget()


class _Replay:
    """A graph saves the same few sizes a thousand times. The trace takes one of each group that has stayed equal."""

    def __init__(self, graph: Gathered, dtypes: Sequence[torch.dtype | None], labels: Iterable[Hashable]) -> None:
        firsts: dict[Hashable, int] = {}
        #: For each size, the first of its group.
        self.leaders = [firsts.setdefault(label, place) for place, label in enumerate(labels)]
        self.places = list(firsts.values())
        self._formulas, self._count, self._dtypes = graph.formulas, len(graph.saved), dtypes
        self.traced = Traced(self._apply)

    def _apply(self, *args: Any) -> Gradients:
        """Takes the saved tensors, the sizes, and then what is known of the masks."""
        rest = iter(args)
        with tensors.without_torch_function():
            saved = list(map(formulas.as_saved, itertools.islice(rest, self._count)))
            sizes = dict(zip(self.places, rest))
            for mask in rest:
                counting.assume(mask, tuple(itertools.islice(rest, mask.dim())))
            return self._formulas(saved, list(map(sizes.__getitem__, self.leaders)), self._dtypes, _fits)


def _fits(gradient: Any, leaf: Any) -> bool:
    if not (type(gradient) in OURS and type(leaf) in OURS and leaf._form.is_dense):
        return False
    axes = zip(leaf._form.sizes, gradient._form.layout.strides, leaf._form.layout.strides)
    return all(own != 0 if size == 1 else own == wanted for size, own, wanted in axes)


class _Local(threading.local):
    #: The number of the first node that autograd has made since the last pass.
    start = 0


_local = _Local()


def _backward(roots: Any, run_engine: Callable[[], object]) -> None:
    if not OURS.issuperset(map(type, roots)):
        run_engine()
        return
    site, nodes, tape = sites.here(), autograd.next_number() - _local.start, pending.current().tape
    is_due = tuning.on.backward_replay and _replay_budget(site).is_due(nodes) and not _is_watched()
    # As one handler, so that no cut falls where the saved tensors are still held and would be outputs.
    if not (is_due and run(lambda *_: _try(roots, run_engine, site, nodes), (), {})):
        run_engine()
        if not tape.is_open:  # a trace is never cut, so it would be another program, and maybe a huge one
            _replay_budget(site).forget(nodes)
    _local.start = autograd.next_number()


def _is_watched() -> bool:
    is_special = scratch.is_recording() or debug.mode == "eager" or torch.is_inference_mode_enabled()
    return is_special or autograd.is_profiled() or ambient.watcher(sizes_as_ints.Mode) is not None


def _try(roots: Sequence[Tensor], run_engine: Callable[[], object], site: sites.Site, nodes: int) -> bool:
    own = tags.Tags(gathering.ASKER)
    try:
        tags.local.current = own
        with tensors.without_torch_function():
            graph = gathering.gather(run_engine, roots, interrupts.deferred)
    except interrupts.unless_signalled(Exception) as error:
        if any(frame.f_code is run.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise  # an operator's, which may have come late and would not come again
        reason = str(error).partition("\n")[0]
        if not gathering.is_refusal(error):
            warnings.warn(f"limber cannot replay a backward pass, so it takes longer: {error!r}", stacklevel=1)
        report.log.note("untraced", f"a whole backward pass, since {reason:.100}", site)
        _replay_budget(site).note(nodes, has_missed=True)
        return False
    finally:
        tags.local.current = None
    if graph:
        _replay_budget(site).note(nodes, has_missed=_play(graph, own.sizes, site))
    return bool(graph)


def _play(graph: Gathered, symbolic: dict[int, torch.SymInt], site: sites.Site) -> bool:
    """Does the pass, and says whether that was a miss."""
    own, saved, sizes = graph
    with tensors.without_torch_function():
        leaves = list(map(saved.__getitem__, own.leaves))
        dtypes = tuple(map(_GRAD_DTYPE, leaves))
        replay = own.memo.get(key := (site, dtypes))
        if replay is None or list(map(sizes.__getitem__, replay.leaders)) != sizes:
            replay = own.memo[key] = _Replay(graph, dtypes, zip(replay.leaders, sizes) if replay else sizes)
        args: list[Argument] = [*saved, *[symbolic.get(size, size) for size in map(sizes.__getitem__, replay.places)]]
        for place in own.on_host:
            args[place] = formulas.as_number(saved[place])
        for mask, coordinates in counting.found_among(saved):
            args += mask, *coordinates
    misses = replay.traced.misses
    gradients: Any = autograd.without_grad(lambda: replay.traced(*args))
    with tensors.without_torch_function():
        for leaf, gradient in zip(leaves, gradients):
            if gradient is not None:
                leaf.grad = gradient
    return replay.traced.misses > misses


engine.around_backward(_backward)
