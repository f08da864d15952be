"""The tape on which a function is recorded. Nothing on it ever runs, and its tensors stand in for the real ones."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NoReturn

import torch

from .. import interrupts, sites
from ..graph import Builder, Failure, Form, Storage, Tape, Value
from ..policy import limits
from ..record import random_state, sizes_as_ints
from ..record.dispatch import is_handling
from ..record.tensor import LimberTensor, wrap
from ..runtime import pending
from ..sizes import Expr, Real, Size, Undecided, substitute, symbol, to_torch
from ..sizes.expr import atoms_of, interval, lone_atom
from ..sizes.parameters import Parameters
from ..sizes.reals import apply, from_bits
from ..threads import context
from ..torch_internals import ambient, draws, tensors
from .arguments import Argument, Guess, Outline, Untraceable

#: Draws are made from this seed, so that their keys can be told and a function that sets the seed is found out.
SEED = 0x5EED_0F7A_CE5
_GONE = Failure(0, RuntimeError, "This tensor stood in for another while a trace was recorded.")


class Scratch(Tape):
    is_real = False

    def __init__(self, runner: ScratchRunner) -> None:
        super().__init__(runner)
        self.parameters = Parameters(self)
        #: Each symbol's bound, which may be a formula in the parameters.
        self.bounds: list[Size | float] = []
        #: The values that the function has uploaded.
        self.constants: set[Value] = set()
        #: What autograd has saved, each with its version then; and which of these it has taken out again.
        self.saved: list[tuple[torch.Tensor, int]] = []
        self.unpacked: set[int] = set()
        self.refusal: Untraceable | None = None

    def refuse(self, reason: str) -> NoReturn:
        """The function may swallow the exception, so it is kept."""
        self.refusal = self.refusal or Untraceable(reason)
        raise self.refusal

    def drawing(self, generator: torch.Generator | None) -> None:
        """A generator other than the device's default one is about to be used. None is the CPU's default one."""
        self.refuse("it sets the seed, or draws random numbers on the CPU or from a generator")

    def stand_in(self, base: Form) -> Value:
        value = Value(base, sites.here(), self, ~len(self.leaves))
        self.leaves[value] = value.slot
        return value

    def tensor(self, form: Form, storage: Storage, alias_of: torch.Tensor | None = None) -> LimberTensor:
        with tensors.inference_mode(False):  # so that it has a version, which tells of writes
            return wrap(form, storage, self if form.symbolic or storage.value.form.symbolic else None, alias_of)

    def made_since(self, start: int, value: Value) -> Value:
        """`value`, or a copy of it if it is not the work of a call from `start` on."""
        if value.tape is self and value.slot >= start:
            return value
        builder = Builder([value.form])
        return self.record(builder.finish("copy", [(builder.inputs[0], value.form)]), [value], (), value.site)[0]

    def note_upload(self, value: Value) -> None:
        self.constants.add(value)

    def write(self, storage: Storage, new: Value) -> None:
        self._require_own(storage.value)
        super().write(storage, new)

    def _edge(self, value: Value) -> int:
        self._require_own(value)
        return super()._edge(value)

    def _require_own(self, value: Value) -> None:
        if not (value.tape is self or value in self.constants or value.is_unwritten):
            self.refuse("it uses a tensor that it is not given")

    def derivation(self, edge: int, depth: int = 6) -> Hashable:
        return edge if edge < 0 else super().derivation(edge, depth)

    def most(self, size: Size) -> Size | float:
        rises = isinstance(size, Expr) and all(times > 0 for _, times in size.terms)
        if self.parameters.determine(size):
            return size
        if rises and all(atom.op == "symbol" for atom in atoms_of(size)):
            bounds = {atom.args[0]: self.bounds[atom.args[0]] for atom in atoms_of(size) if atom.args[0] >= 0}
            return math.inf if math.inf in bounds.values() else substitute(size, bounds)
        return interval(size)[1]

    def count(self, count: Value, high: Size | float, operator: str) -> Size:
        size = super().count(count, high, operator)
        self.bounds.append(high)
        return size

    def answer(self, question: Undecided) -> None:
        size = question.args[0] if question.args and isinstance(question.args[0], Expr | Real) else None
        if not (self.unifies(question) or self.parameters.fix(size)):
            self.read()

    def read(self, size: Expr | Real | None = None) -> None:
        if size is None or not (self.parameters.determine(size) and self.parameters.fix(size)):
            self.refuse("it reads a size that only the device knows")

    def _pack(self, tensor: torch.Tensor) -> int:
        self.saved.append((tensor, ambient.version(tensor)))
        return len(self.saved) - 1

    def _unpack(self, index: int) -> torch.Tensor:
        tensor, version = self.saved[index]
        if ambient.version(tensor) != version:
            self.refuse("it writes to a tensor that autograd has saved")
        self.unpacked.add(index)
        return tensor

    def close(self) -> None:
        for value in [*(value for call in self.calls for value in call.outputs), *self.leaves]:
            if value.tape is self:
                value.tape, value.error = None, _GONE
        super().close()
        self.saved, self.memo = [], {}


class ScratchRunner(pending.Pending):
    """Takes the place of a thread's pending work, and refuses all that would run something."""

    tape: Scratch

    def __init__(self) -> None:
        self.tape, self.limit, self.alarm, self._queue = Scratch(self), limits.Limit(), sys.maxsize, []
        self.depth, self.lazy_depth, self.afterwards = pending.current().depth, pending.current().lazy_depth, []

    def close(self, reason: str) -> NoReturn:
        self.tape.refuse(reason)

    def await_sizes(self, tape: Tape) -> None:
        """A tensor is about to be made static. Its sizes have been asked for already."""

    def attend(self) -> None:
        pass

    def withdraw(self, tape: Tape, start: int) -> None:
        """What the call has taught the parameters cannot be taken back, so the function is left untraced."""
        if len(self.tape.calls) > start:
            self.tape.refusal = self.tape.refusal or Untraceable("one of its calls raises an error")

    def write_from_host(self, storage: Storage, value: Value) -> None:
        self.tape.write(storage, value)

    def on_failure(self, undo: Callable[[], None], back_to: Storage | None = None) -> None:
        pass


@contextlib.contextmanager
def diverted(runner: ScratchRunner) -> Iterator[None]:
    """Within the block, this thread's operators and draws go to a scratch tape. Other threads notice nothing."""
    real, tape = pending.current(), runner.tape

    def on_host(generator: torch.Generator | None) -> None:
        if not is_handling():  # which may ask the CPU's kernel about its results
            tape.drawing(generator)

    try:
        context.pending = runner
        with (
            random_state.drawing_from(SEED, 0, tape.drawing),
            draws.watched_by(on_host),
            sizes_as_ints.handing_out(tape),
        ):
            yield
    finally:
        context.pending = real
        tape.close()


@contextlib.contextmanager
def recording() -> Iterator[Scratch]:
    """Gives the tape for a trace. Any exception in the block becomes `Untraceable`."""
    runner = ScratchRunner()
    tape = runner.tape
    try:
        with diverted(runner), tape.parameters, torch.autograd.graph.saved_tensors_hooks(tape._pack, tape._unpack):
            yield tape
            if random_state.position()[0] != SEED:
                tape.refuse("it sets the seed")
        if tape.refusal:
            raise tape.refusal
    except interrupts.unless_signalled(Exception) as error:
        raise Untraceable(str(tape.refusal or f"recording it raised {error!r:.100}")) from error


def is_recording() -> bool:
    return isinstance(context.pending, ScratchRunner)


class StandIns:
    """Arguments like those of a call, with a parameter wherever a guess has one."""

    def __init__(self, tape: Scratch, outline: Outline, floats: Sequence[int], guess: Guess) -> None:
        signature, new = outline.signature, tape.parameters.new
        fresh = {~i: new(outline.numbers[place]) for i, place in enumerate(guess.places)}  # type: ignore[arg-type]
        #: Where each parameter's value lies among the outline's numbers.
        self.places = dict(zip(tape.parameters.examples, guess.places))
        #: What the outline's numbers and the floats' bits have to be.
        self.numbers = tuple([substitute(n, fresh) if isinstance(n, Expr) else n for n in guess.formulas])
        changing = {first: new(floats[first], -math.inf) for first in dict.fromkeys(guess.floats) if first is not None}
        self.float_places = {lone_atom(bits).args[0]: first for first, bits in changing.items()}  # type: ignore[union-attr]
        self.floats = tuple([bits if first is None else changing[first] for bits, first in zip(floats, guess.floats)])

        tape.bounds = list(self.numbers[len(self.numbers) - len(outline.symbols) :])
        tape.origins = [("an argument", sites.here())] * len(tape.bounds)
        bounded = {i: symbol(i, 0, math.inf if isinstance(high, Expr) else high) for i, high in enumerate(tape.bounds)}
        given, sizes = outline.filled([substitute(n, bounded) if isinstance(n, Expr) else n for n in self.numbers])
        self.forms = given[1::2]
        self.tensors: list[LimberTensor] = []
        for place, (base, form) in enumerate(zip(given[::2], self.forms)):
            shared, same = signature.aliases[place] if signature.aliases else (place, place)
            if not base.is_dense:
                tape.refuse("the strides of its arguments keep changing")
            if same != place:
                self.tensors.append(self.tensors[same])
                continue
            other = self.tensors[shared] if shared != place else None
            tensor = tape.tensor(form, Storage(tape.stand_in(base)) if other is None else other._storage, other)
            tensor.requires_grad = signature.requires_grad[place]
            self.tensors.append(tensor)
        self.storages = [tensor._storage for tensor in self.tensors]
        self.values = [storage.value for storage in self.storages]

        self.args: list[Argument] = list(self.tensors)
        left, bits = iter(sizes), iter(self.floats)
        for position, token in signature.others:
            if isinstance(token, tuple):
                self.args.insert(position, float(str(token[1])) if token[0] is float else token[1])
            elif token is float:
                number = next(bits)
                self.args.insert(
                    position, from_bits(number) if isinstance(number, int) else to_torch(_real(number), tape)
                )
            else:
                self.args.insert(position, to_torch(next(left), tape))
        self.counted = [self.values[place] for place, _ in signature.counts]
        for mask, count in zip(self.counted, left):
            mask.counts = {None: to_torch(count, tape)}


def _real(bits: Expr) -> float | Real:
    return apply("from_bits", bits)
