"""Storages, the values they hold, and the tape on which a thread's pending work is recorded."""

from __future__ import annotations

import dataclasses
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import NoneType
from typing import Any, NamedTuple, Protocol

from .. import caches, sites
from ..sites import Site
from ..sizes import Demand, Expr, Scope, Size, symbol
from . import access
from .failure import Failure, Milestone
from .form import Form
from .fragment import Builder, Fragment, Number
from .slots import MOST_RESULTS, Edge, Position, Slot, index_of, position_of, slot_at

_new_tuple = tuple.__new__
#: The label of the call that gives a tensor its zeros, if it is read before it is written.
ZEROS = "empty"


@dataclasses.dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """The elements of a storage at one moment. They never change, though they may be pending, or lost to an error."""

    #: Dense and at offset 0. If it is symbolic, its symbols are those of `tape`.
    form: Form
    site: Site
    #: The tape that makes this value, until its run is known to have succeeded.
    tape: Tape | None = None
    slot: Slot = -1
    #: A NumPy array that is still to be uploaded, or a device array that may be padded.
    data: Any = None
    #: JAX keeps the host's copy of an array that it has downloaded.
    is_downloaded: bool = False
    error: Failure | None = None
    #: For a mask, the number of elements that each view of it keeps.
    counts: dict[Any, Any] | None = None
    #: Which tape or upload it came from, for the runtime's forecasts.
    origin: tuple[int, int, int] | None = None
    #: Gives its storage. It has none if Ctrl-C fell between its making and the storage's.
    owner: Callable[[], Storage | None] = NoneType

    @property
    def is_held(self) -> bool:
        storage = self.owner()
        return storage is not None and storage.value is self

    @property
    def is_unwritten(self) -> bool:
        return self.data is None and self.tape is None and self.error is None


class Storage:
    """What aliases share. A write swaps in a new value."""

    __slots__ = ("__weakref__", "value", "watchers")

    def __init__(self, value: Value) -> None:
        self.value = value
        #: Each is called once an operator that has written to the storage is over.
        self.watchers: tuple[Callable[[], None], ...] = ()
        value.owner = weakref.ref(self)


class Call(NamedTuple):
    fragment: Fragment
    edges: tuple[Edge, ...]
    late: Sequence[float]
    site: Site
    outputs: list[Value]


def locate(calls: Sequence[Call], position: Position) -> tuple[Position, Position]:
    """For a position in the graph of some calls: the call whose block holds it, and its position in that block."""
    for index, call in enumerate(calls):
        if position < (length := len(call.fragment.block.calls)):
            return index, position
        position -= length
    raise IndexError("there is no call at that position")


def source(calls: Sequence[Call], position: Position) -> tuple[str, Site]:
    """The operator's name and the user's line for a position in the graph of some calls."""
    index, inside = locate(calls, position)
    fragment, site = calls[index].fragment, calls[index].site
    return fragment.block.calls[inside].source or (fragment.label, site)


def sources(calls: Sequence[Call]) -> list[tuple[str, Site]]:
    """The same for every position."""
    return [inner.source or (call.fragment.label, call.site) for call in calls for inner in call.fragment.block.calls]


class Stale(Exception):
    """The tape or the forms that a handler was working with are out of date. It is called again."""


class Runner(Protocol):
    #: What is to be called once the present operator is over.
    afterwards: list[Callable[[], None]]

    def uploaded(self, value: Value) -> None: ...
    def finish(self, tape: Tape, reason: str) -> None: ...
    def await_sizes(self, tape: Tape) -> None: ...
    def read_size(self, tape: Tape, size: Any) -> None: ...


@caches.lru()
def _counting(form: Form, high: Size | float, operator: str) -> Fragment:
    builder = Builder([form])
    bound = None if high == math.inf else Number(high, is_size=True)
    builder.nodes("count", [], {"x": builder.inputs[0], "bound": bound})
    return builder.finish(operator)


class Tape(Scope):
    """The calls that one thread has recorded since its last cut, and how to undo its writes."""

    #: Whether any CPU tensor may be an operand, and not only one without dimensions.
    uploads_operands = False
    #: Whether it will be cut and run, and so may take any value as a leaf.
    is_real = True

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        self.calls: list[Call] = []
        #: The inputs that earlier tapes or the host made, with their edges.
        self.leaves: dict[Value, int] = {}
        #: Each write: how many calls there were by then, and the old and the new value.
        self.writes: list[tuple[int, Value, Value]] = []
        #: Each change on the host: how many calls there were by then, and how to take it back.
        self.undo: list[tuple[int, Callable[[], None]]] = []
        self.milestones: list[tuple[int, Milestone]] = []
        #: Where the optimizer's step that ends this tape began. A failure after that takes back the whole step.
        self.step_start = sys.maxsize
        #: Each condition that the device checks: where its call is, and the facts until then.
        self.checked: dict[Size, tuple[int, dict[int, Size]]] = {}
        #: What has been found out about each mask, by its derivation.
        self.masks: dict[Hashable, Any] = {}
        #: For each call that may fail, the user's own line. Its site may be deep in a library.
        self.callers: dict[Position, Site] = {}
        self.uploaded = 0
        #: How often a call has depended on more than its arguments' forms: see Note [Effects].
        self.particulars = 0
        #: Open to new calls; then cut and on its way; then settled, when its outcome is known.
        self.is_open = True
        self.is_settled = False
        #: Why and where it was cut.
        self.cut: tuple[str, Site]
        self.failure: Failure | None = None
        self.failed_at: float = math.inf

    def record(self, fragment: Fragment, inputs: Iterable[Value], late: Sequence[float], site: Site) -> list[Value]:
        """This runs for every operator, so it spares itself comprehensions and constructors."""
        edges, outputs, calls, leaves = [], [], self.calls, self.leaves
        for value in inputs:
            if (source := value.tape) is self:
                edges.append(value.slot)
            elif self.is_real and (value.data is not None if source is None else source.runner is self.runner):
                edges.append(leaves.setdefault(value, ~len(leaves)))
            else:
                edges.append(leaves.get(value) or self._edge(value))
        if fragment.block.may_fail:
            self.callers[len(calls)] = sites.own_line()
        slot = len(calls) * MOST_RESULTS
        for form in fragment.forms:
            outputs.append(Value(form, site, self, slot))
            slot += 1
        calls.append(_new_tuple(Call, (fragment, tuple(edges), late, site, outputs)))
        return outputs

    def write(self, storage: Storage, new: Value) -> None:
        old = storage.value
        new.owner = old.owner
        self.writes.append((len(self.calls), old, new))
        storage.value = new
        if storage.watchers:
            self.runner.afterwards += storage.watchers

    def note_upload(self, value: Value) -> None:
        self.particulars += 1
        self.uploaded += value.data.nbytes + 1024
        self.runner.uploaded(value)

    def count(self, count: Value, high: Size | float, operator: str) -> Size:
        """A new symbol for the size that `count`, an integer scalar, will turn out to be."""
        index, site = len(self.origins), sites.here()
        self.particulars += 1
        self.record(_counting(count.form, high, operator), [count], (), site)
        self.origins.append((operator, site))
        return symbol(index, 0, math.inf if isinstance(high, Expr) else high)

    def derivation(self, edge: int, depth: int = 6) -> Hashable:
        """How a value is computed, a few calls deep. Two values with the same derivation are equal."""
        fragment, edges, late, _, _ = self.calls[position_of(edge)]
        if depth > 1 and len(edges) < 4:
            edges = tuple([e if e < 0 else self.derivation(e, depth - 1) for e in edges])  # type: ignore[misc]
        return fragment.block, fragment.numbers, fragment.symbols, repr(late), index_of(edge), edges

    def check(self, demand: Demand) -> bool:
        self.particulars += 1
        if self.is_open and demand.condition not in self.checked:
            builder = Builder()
            builder.nodes("require", [], {"condition": Number(demand.condition), "kind": demand.kind})
            self.record(builder.finish(demand.message), (), (), sites.here())
            self.checked[demand.condition] = len(self.calls) - 1, self.facts
        return self.is_open

    def read(self, size: Any = None) -> None:
        if self.failure is not None and self.is_settled:
            raise self.failure.again()
        self.runner.read_size(self, size)

    def explained(self, failure: Failure) -> Failure:
        """A failure as the user is to hear of it."""
        message = failure.message
        if failure.blames_call:
            label, site = source(self.calls, failure.position)
            what = f"{message}\nIt was raised by {label}" if message else f"{label}\nIt was raised"
            lines = map(sites.describe, (site, self.callers.get(locate(self.calls, failure.position)[0], site)))
            message = f"{what} at {', under your call at '.join(dict.fromkeys(lines))}, and arrived late."
        return Failure(failure.position, failure.kind, message, blames_call=False)

    def truncate(self, position: int, failure: Failure) -> None:
        """Forgets the call at `position` and all that came later. With -1, the writes before any call go too."""
        self.failure, self.failed_at, self.step_start = failure, position, sys.maxsize
        self.learn({}, keep=False)
        del self.calls[max(position, 0) :]
        self.writes = [write for write in self.writes if write[0] <= position]
        self.undo = [undo for undo in self.undo if undo[0] <= position]
        self.milestones = [milestone for milestone in self.milestones if milestone[0] <= position]

    def close(self) -> None:
        """Lets go of the graph. Symbolic sizes keep the tape itself alive for its facts."""
        self.is_open, self.is_settled = False, True
        self.calls, self.leaves, self.writes, self.undo, self.masks = [], {}, [], [], {}

    def _edge(self, value: Value) -> int:
        self.particulars += 1
        if value.tape is not None and value.tape.runner is not self.runner:
            value.tape.runner.finish(value.tape, "another thread used a tensor")
            if not self.is_open:
                raise Stale
        if value.error is not None:
            raise value.error.again()
        if value.data is None and value.is_unwritten:
            builder = Builder()
            zeros = access.full(builder, value.form.dtype, value.form.sizes)
            value.tape, value.slot = self, slot_at(len(self.calls))
            self.calls.append(Call(builder.finish(ZEROS, [(zeros, value.form)]), (), (), value.site, [value]))
            return value.slot
        return self.leaves.setdefault(value, ~len(self.leaves))
