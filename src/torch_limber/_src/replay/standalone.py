"""Records a function whose calls are to run outside limber, where nothing can be cut, read or taken back.

Unlike a trace, such a function may use tensors that it is not given. They become constants.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch
from torch.nn.modules.module import register_module_buffer_registration_hook

from .. import sites
from ..graph import Form, Storage, Tape, Value, underflow
from ..graph.key import Graph, Key
from ..graph.listing import Listing
from ..graph.tape import sources
from ..record import random_state
from ..record.naming import device
from ..record.scopes import known
from ..record.tensor import LimberTensor
from ..runtime import pending
from ..sites import Site
from ..sizes import Expr, Real, Size
from ..torch_internals import generators, tensors
from ..torch_internals.ambient import Ambient
from ..torch_internals.hooks import inlined_by_dynamo
from ..xla import backend
from .arguments import Untraceable
from .scratch import SEED, Scratch, ScratchRunner, diverted

Function: TypeAlias = Callable[..., Sequence[torch.Tensor]]

_KEEP_IT_A_TENSOR = (
    "Keep it in a tensor, and use torch.where in place of an `if`. If it is an argument, make that static in jax.jit."
)
_PASS_IT_IN = (
    "Pass the tensor in and return it, as torch.func.functional_call lets you do with buffers, or call eval() first."
)
_DRAWS_ON_THE_CPU = "it draws random numbers on the CPU, or sets the seed"
_USE_THE_KEY = "Use the default generator of the function's own device, and pass key=."
_FIX_THE_SIZE = "Reduce over that axis, or return a mask beside a tensor of a fixed size, as torch.where gives."


class Refusal(Untraceable, RuntimeError):
    """What no pure function of arrays can do."""

    @classmethod
    def of(cls, reason: str, way_out: str, site: Site) -> Refusal:
        return cls(f"to_jax cannot convert this function: {reason}, at {sites.describe(site)}.\n{way_out}")


class Standalone(Scratch):
    uploads_operands = True

    def __init__(self, runner: ScratchRunner) -> None:
        super().__init__(runner)
        #: Each assignment to a module's buffer: what it held, what it holds, and where.
        self._assignments: list[tuple[LimberTensor, torch.Tensor | None, Site]] = []
        #: What puts each constant back as it was.
        self._undo: list[Callable[[], None]] = []
        #: The CPU's random state from before the function set the seed, which it may do only if it puts that back.
        self.host_state: torch.Tensor | None = None

    def refuse(self, reason: str, way_out: str = "", site: Site | None = None) -> NoReturn:
        self.refusal = self.refusal or Refusal.of(reason, way_out, site or sites.here())
        raise self.refusal

    def drawing(self, generator: torch.Generator | None) -> None:
        if generator is None or generators.identity(generator) == generators.identity(torch.default_generator):
            self.refuse(_DRAWS_ON_THE_CPU, _USE_THE_KEY)
        if generator is random_state.default_generator and self.host_state is None:
            self.host_state = torch.get_rng_state()

    def owns(self, value: Value) -> bool:
        return value.tape is self or value in self.constants or value.is_unwritten

    def write(self, storage: Storage, new: Value) -> None:
        if not self.owns(storage.value):
            self.refuse("it writes to a tensor that it is not given", _PASS_IT_IN)
        super().write(storage, new)

    def _require_own(self, value: Value) -> None:
        """Any other is a constant. If it is pending, its own tape is run. What this one learns of it must not stay."""
        if value.tape is not self and value not in self.leaves:
            for name in ("counts", "error") if value.is_unwritten else ("counts",):
                self._undo.append(functools.partial(setattr, value, name, getattr(value, name)))

    def count(self, count: Value, high: Size | float, operator: str) -> Size:
        if high == math.inf:
            way_out = "Give the size yourself, as with repeat_interleave's output_size, or use a mask."
            self.refuse(f"the size of what {operator} gives has no bound", way_out)
        return super().count(count, high, operator)

    def read(self, size: Expr | Real | None = None) -> NoReturn:
        way_out = "Use mask.sum() in place of len(), or keep the size fixed with torch.where in place of a selection."
        self.refuse(f"it reads a size that depends on data (from {self.origin(size)})", way_out)

    def assigning(self, module: torch.nn.Module, name: str, new: torch.Tensor | None) -> None:
        old = getattr(module, name, new)
        if old is not new:
            if not (isinstance(old, LimberTensor) and self.owns(old._storage.value)):
                self.refuse(f"it assigns to the buffer {name!r}, which it is not given", _PASS_IT_IN)
            self._assignments.append((old, new, sites.here()))

    def replacements(self, arguments: Sequence[LimberTensor]) -> list[tuple[LimberTensor, Site]]:
        """What the buffers that held these arguments have been assigned in the end, and where."""
        given, latest = set(map(id, arguments)), dict[int, tuple[LimberTensor, Site]]()
        for old, new, site in self._assignments:
            if (latest.pop(id(old), None) or id(old) in given) and isinstance(new, LimberTensor):
                latest[id(new)] = new, site
        return list(latest.values())

    def close(self) -> None:
        super().close()
        while self._undo:
            self._undo.pop()()


class _Uncut(ScratchRunner):
    tape: Standalone

    def __init__(self) -> None:
        super().__init__()
        self.tape = Standalone(self)

    def close(self, reason: str) -> NoReturn:
        if reason.endswith("ran on the CPU"):
            way_out = "Write it with other operators, or in JAX through from_jax."
            self.tape.refuse(f"there is no rule for {reason.split()[0]}, which would fall back to the CPU", way_out)
        self.tape.refuse(reason, _KEEP_IT_A_TENSOR)

    def withdraw(self, tape: Tape, start: int) -> None:
        """A refusal would hide the error that the call has raised."""

    def cut(self, reason: str, wait: bool = True) -> None:
        """No value is asked for, as at a checkpoint or an optimizer's step."""

    def confirm(self, reason: str, is_update: bool = False) -> None:
        pass

    def on_failure(self, undo: Callable[[], None], back_to: Storage | None = None) -> None:
        if back_to is not None and not self.tape.owns(back_to.value):
            undo()
            self.tape.refuse("it gives other data to a tensor that it is not given", _PASS_IT_IN)


def current() -> Standalone | None:
    work = pending.existing()
    return work.tape if isinstance(work, _Uncut) else None


def _assigning(module: torch.nn.Module, name: str, new: torch.Tensor | None) -> None:
    if not torch.compiler.is_dynamo_compiling() and (tape := current()):
        tape.assigning(module, name, new)


# For good, since other threads go through the list of hooks.
register_module_buffer_registration_hook(inlined_by_dynamo(_assigning))


class Recording(NamedTuple):
    listing: Listing
    #: The edge of each argument.
    arguments: list[int]
    constants: dict[int, np.ndarray]
    #: Of the function's own calls. Those that follow copy its results.
    labels: list[str]
    scalars: list[str]
    #: The slots of the values that autograd has saved.
    residuals: list[int]

    def continues(self, first: Recording) -> bool:
        return self.labels[: len(first.labels)] == first.labels and self.scalars[: len(first.scalars)] == first.scalars


def record(function: Function, forms: Sequence[Form], dtype: torch.dtype) -> Recording:
    """Calls a function on stand-ins of the given forms, with `dtype` and this device as the defaults."""
    recording, own_keys = _record(function, forms, dtype)
    if own_keys and own_keys != _record(function, forms, dtype)[1]:
        reason = "it draws from a generator that it does not seed"
        raise Refusal.of(reason, _USE_THE_KEY, next(iter(own_keys.values())))
    return recording


def _record(function: Function, forms: Sequence[Form], dtype: torch.dtype) -> tuple[Recording, dict[float, Site]]:
    """Also gives the keys that are not from the default random state. They are constants, if they always recur."""
    with pending.lock, _recording(dtype) as tape:
        arguments = [tape.tensor(form, Storage(tape.stand_in(form))) for form in forms]
        edges = list(tape.leaves.values())
        returned = function(*arguments)
        labels, scalars = [label for label, _ in sources(tape.calls)], [repr(call.late) for call in tape.calls]
        held = [value.slot for call in tape.calls for value in call.outputs if value.is_held]
        with tensors.without_torch_function(), torch.no_grad():
            made = [_result(tape, tensor) for tensor in returned]
        key, moved = Key.of(tape.calls).flattened() if tape.calls else (Key((), (), ()), None)
        graph, slot = Graph(key), int if moved is None else moved.__getitem__
        results, (draws, own_keys) = tuple([(slot(at), form) for at, form in made]), _draws(tape, graph)
        numbers = b"".join(graph.numbers(tape.calls))
        if marked := underflow.marked(graph, np.frombuffer(numbers, np.int64), tape.leaves):
            key = marked.key
        listing = Listing(key, numbers, draws, results, tuple(sources(tape.calls)))
        constants = {edge: np.array(backend.fetch(v, v.site)) for v, edge in tape.leaves.items() if v.tape is not tape}
        return Recording(listing, edges, constants, labels, scalars, list(map(slot, held))), own_keys


@contextlib.contextmanager
def _recording(dtype: torch.dtype) -> Iterator[Standalone]:
    uncut = _Uncut()
    tape, settings = uncut.tape, Ambient.now()
    settings = settings._replace(has_grad=True, is_inferring=False, autocast=(None, None), dtype=dtype, device=device())
    try:
        with diverted(uncut), settings.entered():
            yield tape
        if tape.host_state is not None and not torch.equal(torch.get_rng_state(), tape.host_state):
            torch.set_rng_state(tape.host_state)
            tape.refuse(_DRAWS_ON_THE_CPU, _USE_THE_KEY)
    finally:
        if tape.refusal and tape.refusal is not sys.exception():  # it was swallowed, or wrapped
            raise tape.refusal


def _result(tape: Standalone, tensor: torch.Tensor) -> tuple[int, Form]:
    copy = tensor.to(device()).clone(memory_format=torch.contiguous_format)
    assert isinstance(copy, LimberTensor)
    form = known(copy._form, tape)
    for size in form.sizes:
        if isinstance(size, Expr):
            tape.refuse(f"the size of a result depends on data (from {tape.origin(size)})", _FIX_THE_SIZE)
    return tape.made_since(0, copy._storage.value).slot, form


def _draws(tape: Standalone, graph: Graph) -> tuple[tuple[int, ...], dict[float, Site]]:
    """Which of the graph's numbers are keys from the default random state; and all else that may be a key."""
    late = enumerate([(n, call.site) for call in tape.calls for n in call.late], graph.first_late)
    found = [(place, n, site) for place, (n, site) in late if type(n) is int and n >= random_state.LEAST_KEY]
    keys = {random_state.key_of(SEED, draw + 1) for draw in range(max(len(found), random_state.position()[1]))}
    return tuple([place for place, n, _ in found if n in keys]), {n: site for _, n, site in found if n not in keys}
