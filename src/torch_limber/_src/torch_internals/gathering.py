"""Takes a backward pass from the engine as data, by way of PyTorch's *compiled autograd*.

That walks a graph in C++. It takes the nodes' types, edges, hooks and constants for a key, gathers the tensors and
sizes that they have saved, and checks the tensors' versions. Only a graph with a new key is described to Python.

Its switch and its cache belong to the whole process. So the switch is on for one walk, while no other thread is in a
backward pass, and never again once the user has turned it on.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from . import formulas, patches, patching
from .describing import Describer, Entry, Refused
from .formulas import Formulas

#: The file from which C++ asks for the sizes that it gathers.
ASKER = "compiled_autograd.h"
#: The cache forgets nothing by itself, so it is emptied after this many graphs.
_MOST_GRAPHS = 64
_compiled: Any = torch._C._dynamo.compiled_autograd


class Gathered(NamedTuple):
    """One pass. Unless its graph was to be kept, the nodes have let go of what they saved."""

    formulas: Formulas
    saved: list[torch.Tensor]
    sizes: list[int]
    #: By the places that `Given` has.
    given: dict[int, object]


class _Switch:
    def __init__(self) -> None:
        #: Held while the switch is on.
        self.lock = threading.RLock()
        #: The threads whose passes the engine is running.
        self.busy: set[int] = set()
        self.is_the_users = False
        #: The formulas of each graph that has been described, or None if it was refused.
        self.graphs: list[Formulas | None] = []
        self.gathered: list[Gathered] = []
        #: How many gradients C++ expects back. Tensors that the graph does not reach count, and are not in its key.
        self.asked = 0
        #: Whether C++ has come to the end of the last graph, and called Python.
        self.has_walked = False

    def is_ours(self) -> bool:
        """Neither may find the other's graphs in the cache."""
        if (
            not self.is_the_users
            and patches.COMPILED_AUTOGRAD.is_applied
            and formulas.library().compiled_autograd_enabled
        ):
            self.is_the_users = True
            if self.graphs:
                self.forget()
        return patches.COMPILED_AUTOGRAD.is_applied and not self.is_the_users

    def forget(self) -> None:
        _compiled.clear_cache()
        self.graphs = []

    def keep(self, own: Formulas) -> Entry:
        """PyTorch never lets go of an entry, even once the cache is emptied."""
        self.graphs[-1] = own
        return self._arrive, weakref.ref(own)  # type: ignore[return-value]

    def _arrive(
        self, own: Callable[[], Formulas], saved: list[torch.Tensor], sizes: Sequence[int], *others: Sequence[object]
    ) -> list[None]:
        self.has_walked = True
        _, hooks, packed = others
        given = dict(enumerate(hooks)) | {~place: item for place, item in enumerate(packed)}
        self.gathered.append(Gathered(own(), saved, list(sizes), given))
        return [None] * self.asked


_switch = _Switch()
patching.apply(patches.COMPILED_AUTOGRAD)
os.register_at_fork(
    before=_switch.lock.acquire,
    after_in_parent=_switch.lock.release,
    after_in_child=_switch.lock._at_fork_reinit,  # type: ignore[attr-defined]
)


def apart(run: Callable[[], object]) -> object:
    """Calls the engine, though not while another thread has the switch on."""
    thread = threading.get_ident()
    is_nested = thread in _switch.busy
    try:
        with _switch.lock:
            _switch.busy.add(thread)
            _switch.is_ours()
        return run()
    finally:
        if not is_nested:
            _switch.busy.discard(thread)


def is_refusal(error: Exception) -> bool:
    """Whether what `gather` has raised is about that graph, and no sign that compiled autograd has changed.

    The walk ends at a node that it cannot gather, and at any error that the engine would raise too.
    """
    return isinstance(error, Refused | NotImplementedError) or (type(error) is RuntimeError and not _switch.has_walked)


def gather(
    run: Callable[[], object],
    roots: Sequence[torch.Tensor],
    asked: int,
    undisturbed: Callable[[], contextlib.AbstractContextManager[None]],
) -> Gathered | None:
    """`run` calls the engine, for `asked` inputs if it has any. With None or an exception, the graph is as it was.

    A new graph is described `undisturbed`, since its nodes hold stand-ins meanwhile.
    """
    formulas.library()
    with _switch.lock, contextlib.ExitStack() as stack:
        if _switch.busy or not _switch.is_ours():
            return None
        if len(_switch.graphs) >= _MOST_GRAPHS:
            _switch.forget()

        def describer() -> Describer:
            _switch.has_walked = True
            _switch.graphs.append(None)
            stack.enter_context(undisturbed())
            return Describer(roots, bool(asked), _switch.keep)

        try:
            _switch.gathered, _switch.has_walked, _switch.asked = [], False, asked
            _compiled.set_autograd_compiler(describer, True)
            run()
            return _switch.gathered.pop()
        finally:
            _compiled.set_autograd_compiler(None, False)
