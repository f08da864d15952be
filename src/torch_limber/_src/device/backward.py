"""`backward()` and `autograd.grad` as traces, once they repeat, with no change to the user's code.

Autograd builds its graph as ever, and PyTorch itself tells whether it is one that has come before. The traces hold the
calls that the engine would have made, in its order, so a loop keeps its program.
"""

from __future__ import annotations

import traceback
import warnings
from typing import Any

import torch

from .. import caches, debug, interrupts, sites, tuning
from ..record.dispatch import run
from ..replay import scratch
from ..replay.arguments import OURS
from ..runtime import pending, report
from ..sizes import tags
from ..threads import context
from ..torch_internals import autograd, engine, gathering, tensors
from ..torch_internals.engine import Request
from ..torch_internals.watchers import UNASKED_TRACE, watcher
from .passes import Pass

#: How many nodes a graph has, and how many hooks were added while it was built.
_Outline = tuple[int, int]


class _ReplayBudget:
    """When a place in the user's code tries a replay. A *miss* is a try that records or is refused, and costs time.

    A graph is guessed to repeat if one with its outline has come before, and has not been forgotten.
    """

    def __init__(self) -> None:
        self._credit = tuning.MOST_CREDIT
        #: For each outline that has come, whether the last try was a replay.
        self._has_hit: dict[_Outline, bool] = {}
        #: Whether a pass has added or removed a hook: see Note [Pauses].
        self.is_barred = False

    def is_due(self, outline: _Outline) -> bool:
        self._credit = min(self._credit + 1, tuning.MOST_CREDIT)
        if outline in self._has_hit:
            may_try = self._has_hit[outline] or self._credit >= tuning.PRICE_OF_MISS
            return may_try and outline[0] >= tuning.LEAST_REPLAYED_NODES
        if len(self._has_hit) >= tuning.CACHE_ENTRIES:
            self._has_hit.clear()
        self._has_hit[outline] = False
        return False

    def note(self, outline: _Outline, has_missed: bool) -> None:
        self._credit += -tuning.PRICE_OF_MISS if has_missed else tuning.EARNED_BY_REPLAY
        self._has_hit[outline] = not has_missed

    def forget(self, outline: _Outline) -> None:
        self._has_hit.pop(outline, None)


@caches.lru()
def _replay_budget(_site: sites.Site) -> _ReplayBudget:
    return _ReplayBudget()


def _backward(request: Request) -> Any:
    if not OURS.issuperset(map(type, (*request.roots, *request.inputs))):
        return request.run()
    site, tape, hooks = sites.here(), pending.current().tape, (context.hooks_added, context.hooks_removed)
    budget, (first_node, first_hook) = _replay_budget(site), context.graph_start
    outline = autograd.next_number() - first_node, hooks[0] - first_hook
    try:
        if tuning.on.backward_replay and not budget.is_barred and budget.is_due(outline) and not _is_watched():
            taken = _taken(request, site)
            if taken:
                request.around(taken.play) if taken.has_pauses else taken.play()
            budget.note(outline, has_missed=taken is None or taken.has_missed)
            if taken:
                return request.answer(taken.asked)
        found = request.run()
        if not tape.is_open and tape.cut[0] == pending.TOO_LONG:  # a trace is never cut, and might be a huge program
            budget.forget(outline)
        return found
    finally:
        budget.is_barred |= hooks != (context.hooks_added, context.hooks_removed)
        context.graph_start = autograd.next_number(), context.hooks_added


def _is_watched() -> bool:
    is_special = scratch.is_recording() or debug.mode == "eager" or torch.is_inference_mode_enabled()
    return is_special or bool(watcher(UNASKED_TRACE))


def _taken(request: Request, site: sites.Site) -> Pass | None:
    """With None, the graph is as it was."""
    own = tags.Tags(gathering.ASKER)
    try:
        context.tags = own
        with pending.lock, tensors.without_torch_function():
            walk = request._replace(allows_unused=True).run  # which gives no gradient yet
            graph = gathering.gather(walk, request.roots, len(request.inputs), interrupts.deferred)
    except interrupts.unless_signalled(Exception) as error:
        if any(frame.f_code is run.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise  # an operator's, which may have come late and would not come again
        reason = str(error).partition("\n")[0]
        if not gathering.is_refusal(error):
            warnings.warn(f"limber cannot replay a backward pass, so it takes longer: {error!r}", stacklevel=1)
        report.log.note("untraced", f"a whole backward pass, since {reason:.100}", site)
        return None
    finally:
        context.tags = None
    return graph and Pass(graph, own.sizes, site, request.inputs if request.returns else ())


engine.around_backward(_backward)
