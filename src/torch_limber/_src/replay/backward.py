"""The gradient of a replay. To autograd a replay is one node, whose backward pass is a trace of its own.

That trace is recorded when it is first needed, by calling the function on a scratch tape again and differentiating it
there. Where no trace will do, as for a second derivative, the function is called again on the real tensors.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from .. import sites, tuning
from ..graph import Builder, Form, Storage, Tape, Value
from ..layout.layout import preserved
from ..record import random_state
from ..record.dispatch import run
from ..record.inner_results import InnerResult
from ..record.scopes import known
from ..record.tensor import LimberTensor, forms, wrap
from ..runtime import pending, report
from ..sizes import Size, substitute, to_torch
from ..sizes.expr import lone_atom
from ..torch_internals import ambient, autograd, leaves, tensors
from ..torch_internals.ambient import Ambient
from ..torch_internals.watchers import TRACE, watcher
from . import scratch
from .arguments import OURS, Argument, Arguments, Outline, Untraceable
from .forward import Function, Guards, Recording
from .results import Results
from .script import BoundScript, Script, Start

Gradients = Sequence[torch.Tensor | None]

_DATA = operator.attrgetter("_storage", "_form")
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already been "
    "freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class Specialization:
    """A function's recording, with those of its backward passes."""

    def __init__(self, function: Function, recording: Recording, arguments: Arguments) -> None:
        self.function, self.recording = function, recording
        self.backwards: list[_Backward] = []
        #: Set once a backward pass has turned out not to be traceable.
        self.refusal: str | None = None
        #: The arguments whose values are held on to. A weight's is not: it may be freed and gathered again meanwhile.
        self.kept = [i for i, tensor in enumerate(arguments.tensors) if not isinstance(tensor, torch.nn.Parameter)]


class Match(NamedTuple):
    """A specialization that holds for a signature."""

    specialization: Specialization
    outline: Outline
    bound: BoundScript
    backwards: dict[Hashable, tuple[_Backward, BoundScript]]


class _Backward:
    """It holds for one `case`: the settings, which results have a gradient, and the counts found since, up to 2."""

    def __init__(
        self,
        match: Match,
        floats: tuple[int, ...],
        case: tuple[Ambient, tuple[bool, ...], tuple[Size, ...]],
        counts: Sequence[int],
    ) -> None:
        self.case, (specialization, outline, _, _) = case, match
        with scratch.recording() as tape:
            again = Recording(tape, specialization.function, outline, floats, specialization.recording.guess)
            first, second = (
                [(c.source and c.source[0], c.edges) for c in r.script.block.calls]
                for r in (specialization.recording, again)
            )
            if first != second or len(again.saved) != len(specialization.recording.saved):
                tape.refuse("it does something else when it is called again")
            found = [tape.parameters.new(count) if count > 1 else count for count in counts]
            self._counts = {atom.args[0]: place for place, size in enumerate(found) if (atom := lone_atom(size))}
            if found:
                tape.learn(dict(enumerate(found)), keep=True)
            start, given = Start.of(tape), again.stand_ins
            with tensors.without_torch_function():
                outputs = [again.results.fresh[place] for place, has in zip(again.differentiable, case[1]) if has]
                #: The form that each incoming gradient has to have.
                self.forms = [_dense(known(output._form, tape)) for output in outputs]
                tangents = [tape.tensor(form, Storage(tape.stand_in(form))) for form in self.forms]
            gradients = torch.autograd.grad(
                outputs, [given.tensors[i] for i in again.sources], tangents, allow_unused=True
            )
            earlier = {*(value.owner() for value in (*given.values, *again.outputs)), *(t._storage for t in tangents)}
            if any(old.owner() in earlier for _, old, _ in tape.writes[start.writes :]):
                tape.refuse("its backward pass writes to a tensor from the forward pass")
            with tensors.without_torch_function():
                self.results = Results(tape, tangents, gradients)
            holders = collections.Counter(getattr(tensor, "_storage", None) for tensor in (*tangents, *gradients))
            #: The gradients that share their memory with nothing.
            self.unshared = [i for i, g in enumerate(gradients) if type(g) is LimberTensor and holders[g._storage] == 1]
            self.script = Script(tape, start, [tensor._storage.value for tensor in self.results.fresh])
            del self.results.fresh
            self.saved = frozenset(tape.unpacked)
            self.guards = Guards(tape, given)
            self.inputs = self._places(specialization.recording, again, tangents)
            self.bases = tuple([known(value.form, tape) for value in self.script.inputs])

    def _places(self, forward: Recording, again: Recording, tangents: list[LimberTensor]) -> list[int]:
        """Each input's place among the arguments, the fresh results, the residuals and the incoming gradients."""
        tensors, slots = [*again.stand_ins.tensors, *again.results.fresh], forward.script.block.outputs
        residuals = {slot: place for place, slot in enumerate(slots[forward.first_residual :], len(tensors))}
        places = {value: residuals.get(slot) for value, slot in zip(again.outputs, again.script.block.outputs)}
        places |= {tensor._storage.value: place for place, tensor in enumerate(tensors)}
        places |= {tensor._storage.value: i for i, tensor in enumerate(tangents, len(tensors) + len(residuals))}
        found = [place for value in self.script.inputs if (place := places.get(value)) is not None]
        if len(found) < len(self.script.inputs):
            raise Untraceable("its backward pass uses a tensor that was not kept")
        return found

    def bind(self, outline: Outline, symbols: Sequence[Size], next_symbol: int) -> BoundScript | None:
        sizes = self.guards.sizes(outline, {index: symbols[place] for index, place in self._counts.items()})
        if sizes is None:
            return None
        sizes.facts.update(enumerate(symbols))
        return self.script.bind(sizes, next_symbol)


def _dense(form: Form) -> Form:
    return form.with_layout(preserved(form.layout)).base


class ReplayedCall:
    """A replay whose backward pass is still to come. It is made before the replay, and `attach`ed after it."""

    def __init__(self, match: Match, args: Sequence[Argument], arguments: Arguments, tape: Tape) -> None:
        given = arguments.tensors
        if any(map(torch.Tensor.is_inference, given)):
            raise Untraceable("it needs gradients and is given an inference tensor")
        if match.specialization.recording.partial:
            _require_one_node_will_do(match.specialization.recording, given)
        self._match, self._floats, self._draws = match, arguments.floats, random_state.position()
        self._args, self._tensors = args, given
        #: What each argument stands for now. `.data =` may change that.
        self._data: list[tuple[Storage, Form]] = list(map(_DATA, given))
        self._tape = tape
        self._before = {place: given[place]._storage.value for place in match.specialization.kept}
        self._residuals: list[Storage | None] = []
        #: The saved tensors that autograd would have freed by now.
        self._spent: frozenset[int] = frozenset()

    def attach(self, made: list[Value], fresh: list[LimberTensor]) -> None:
        recording, count = self._match.specialization.recording, len(self._tensors)
        self._residuals = list(map(Storage, made[recording.first_residual :]))
        # An alias shares a result's version, and does not lead back here.
        aliases = [tensor.detach() if place in recording.saved else None for place, tensor in enumerate(fresh, count)]
        self._watched: list[LimberTensor | None] = [*self._tensors, *aliases]  # type: ignore[list-item]
        self._versions = [None if tensor is None else ambient.version(tensor) for tensor in self._watched]
        outputs = [fresh[place] for place in recording.differentiable]
        self.inner = {place: InnerResult(_leaf_like(outputs[place], self._tape)) for place in recording.inner}
        sources = [self._tensors[place] for place in recording.sources]
        self.grad_setter = leaves.GradSetter(sources)
        _Replayed.apply(self, outputs, *sources, *[inner.probe for inner in self.inner.values()])

    def backward(self, gradients: Gradients) -> Gradients:
        specialization = self._match.specialization
        if all(gradient is None for gradient in gradients):
            return [None] * (len(specialization.recording.sources) + len(self.inner))
        try:
            found, used = self._replayed(gradients)
        except Untraceable as refusal:
            report.log.note("untraced", f"a backward pass, since {refusal}", sites.here())
            found, used = self._recomputed(gradients), frozenset()
        found = self.grad_setter.remainder(found)
        if not ambient.keeps_graph():
            self._spent, self._before, self._residuals = self._spent | used, {}, [None] * len(self._residuals)
            if self._spent and len(self._spent) == len(specialization.recording.saved):
                self._args, self._tensors, self._data, self._watched = (), [], [], [None] * len(self._watched)
                self.grad_setter.release()
        return found

    def _replayed(self, gradients: Gradients) -> tuple[Gradients, frozenset[int]]:
        settings, given = Ambient.now(), [gradient for gradient in gradients if gradient is not None]
        if any(inner.is_observed for inner in self.inner.values()):
            self._match.specialization.refusal = "the gradient is asked for of a result that others were computed from"
            raise Untraceable(self._match.specialization.refusal)
        if settings.has_grad:
            raise Untraceable("it is to be differentiated again")
        if reason := watcher(TRACE):
            raise Untraceable(reason)
        if any(type(gradient) not in OURS for gradient in given):
            raise Untraceable("its gradients are batched, or of a subclass")
        with pending.lock:
            backward, bound = self._find(settings, tuple([gradient is not None for gradient in gradients]))
            if backward.saved & self._spent:
                raise RuntimeError(_FREED)
            saved = self._match.specialization.recording.saved
            self._require_unwritten({place for index in backward.saved if (place := saved[index]) is not None})
            if not self._rebound().isdisjoint(backward.inputs):
                self._match.specialization.refusal = "a tensor is given other data before the backward pass"
                raise Untraceable(self._match.specialization.refusal)
            with tensors.without_torch_function():
                tangents = [_as_form(g, bound.known.form(form)) for g, form in zip(given, backward.forms)]  # type: ignore[arg-type]
                found = run(lambda *_: self._play(backward, bound, tangents), (), {})
                self._fill_leaves(found, backward.unshared if leaves.may_fill() else ())
            return [*found, *[None] * len(self.inner)], backward.saved

    def _find(self, settings: Ambient, present: tuple[bool, ...]) -> tuple[_Backward, BoundScript]:
        specialization, outline, forward, takes = self._match
        symbols, counts = self._symbols(forward)
        next_symbol = len(pending.current().tape.origins)
        key = settings, present, counts, next_symbol
        if (found := takes.get(key)) and found[0].guards.floats(self._floats, found[1].known) is not None:
            return found
        case = settings, present, tuple([min(count, 2) for count in counts])
        for backward in specialization.backwards:
            bound = backward.bind(outline, symbols, next_symbol) if backward.case == case else None
            if bound and backward.guards.floats(self._floats, bound.known) is not None:
                break
        else:
            try:
                backward = _Backward(self._match, self._floats, case, counts)
            except Untraceable as refusal:
                specialization.refusal = str(refusal)
                raise
            report.log.note("trace", "a backward pass", sites.here())
            specialization.backwards.insert(0, backward)
            if len(specialization.backwards) > tuning.FREE_RECORDINGS:
                specialization.refusal = "its backward pass keeps changing"
            bound = backward.bind(outline, symbols, next_symbol)
        assert bound is not None
        if not counts:
            takes[key] = backward, bound
        return backward, bound

    def _symbols(self, forward: BoundScript) -> tuple[list[Size], tuple[int, ...]]:
        """What each symbol of the forward pass is now; and the same again if a cut has found them since."""
        symbols, tape = [forward.known.facts[i] for i in range(len(forward.fragment.symbols))], self._tape
        if not symbols or tape is pending.current().tape:
            return symbols, ()
        tape.runner.await_sizes(tape)
        found = [substitute(size, tape.facts) for size in symbols]
        counts = tuple([count for count in found if isinstance(count, int)])
        if tape.failure is not None and len(counts) < len(found):
            raise tape.failure.again()
        return found, counts

    def _play(self, backward: _Backward, bound: BoundScript, tangents: list[LimberTensor]) -> list[Argument]:
        tape = pending.current().tape
        storages = [None if tensor is None else tensor._storage for tensor in self._watched] + self._residuals
        storages += [tangent._storage for tangent in tangents]
        inputs = [storage.value for place in backward.inputs if (storage := storages[place])]
        bases = tuple([value.form for value in inputs]), bound.known.forms(backward.bases)
        if bases[0] != bases[1] and [known(f, tape) for f in bases[0]] != [known(f, tape) for f in bases[1]]:
            raise Untraceable("what it had saved has been freed or laid out anew")
        floats = backward.guards.floats(self._floats, bound.known) or {}
        fresh = backward.results.wrapped(backward.script.play(bound, tape, inputs, floats), bound.known, tape)
        return backward.results.assembled(tangents + fresh, bound.known, floats, tape)

    def _fill_leaves(self, gradients: list[Any], places: Sequence[int]) -> None:
        """Autograd is left with None for each gradient that a leaf takes here."""
        for place in places:
            leaf, gradient = self.grad_setter.leaves[place], gradients[place]
            form = gradient._form
            if type(leaf) is LimberTensor and leaf._form is form and form.is_dense and leaves.fill(leaf, gradient):
                gradients[place] = None

    def _rebound(self) -> set[int]:
        """The arguments that have been given other data. What saved one sees that, and what saved a view does not."""
        now = list(map(_DATA, self._tensors))
        pairs = enumerate(zip(self._data, now)) if now != self._data else ()
        return {i for i, (old, new) in pairs if old[0] is not new[0] or not (old[1].symbolic or old[1] is new[1])}

    def _require_unwritten(self, places: set[int]) -> None:
        if any((t := self._watched[i]) is not None and ambient.version(t) != self._versions[i] for i in places):
            raise RuntimeError(autograd.MODIFIED)

    def _recomputed(self, gradients: Gradients) -> Gradients:
        specialization, outline, _, _ = self._match
        if len(self._tensors) < len(outline.signature.forms):
            raise RuntimeError(_FREED)
        before = dict(self._before) if self._tape is pending.current().tape else {}  # a cut may have used them up
        for place, storage in zip(specialization.recording.written, self._residuals):
            if storage is None:
                raise RuntimeError(_FREED)
            before[place] = storage.value
        self._require_unwritten(set(range(len(self._tensors))) - before.keys())
        again: dict[int, torch.Tensor] = {}
        rebound, has_grad = self._rebound(), torch.is_grad_enabled()
        with outline.signature.ambient.entered(), random_state.drawing_from(*self._draws):
            for place, (tensor, (storage, form)) in enumerate(zip(self._tensors, self._data)):
                # Each is a node of its own, or a gradient would also take the paths that lead from one to another.
                if id(tensor) not in again:
                    value = before.get(place, storage.value)
                    is_changed = place in rebound or value is not storage.value
                    again[id(tensor)] = _Earlier.apply(tensor, form, value) if is_changed else _alias(tensor)
            returned = specialization.function(*[again.get(id(arg), arg) for arg in self._args])
        for tensor in map(self._tensors.__getitem__, rebound):
            again[id(tensor)].data = tensor.detach()
        fresh = specialization.recording.results.fresh_among(returned)
        pairs = [
            (fresh[place], g) for place, g in zip(specialization.recording.differentiable, gradients) if g is not None
        ]
        outputs, tangents = zip(*pairs)
        sources = [again[id(self._tensors[place])] for place in specialization.recording.sources]
        twins = {inner: fresh[specialization.recording.differentiable[place]] for place, inner in self.inner.items()}
        for inner, twin in twins.items():
            inner.hand_to(twin)
        found = torch.autograd.grad(
            outputs, [*sources, *twins.values()], tangents, create_graph=has_grad, allow_unused=True
        )
        probed = [gradient if inner.is_probed else None for inner, gradient in zip(twins, found[len(sources) :])]
        return [*found[: len(sources)], *probed]


def _require_one_node_will_do(recording: Recording, given: Sequence[LimberTensor]) -> None:
    """A pass through one result goes on to all the arguments, calls their hooks and frees the graphs behind them."""
    if any(map(ambient.hooks_of, map(given.__getitem__, recording.partial))):
        raise Untraceable("an argument that only some results depend on has a hook")
    computed = [place for place in recording.sources if not given[place].is_leaf]
    if computed and recording.partial.issuperset(computed):
        raise Untraceable("its results come from separate graphs of autograd's")


def _leaf_like(tensor: LimberTensor, tape: Tape) -> torch.Tensor:
    form = tensor._form
    return wrap(form, Storage(Value(form.base, sites.here())), tape if form.symbolic else None).requires_grad_()


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.alias(tensor) if tensor.requires_grad else tensor


def _as_form(gradient: LimberTensor, form: Form) -> LimberTensor:
    tape = pending.current().tape
    form = known(form, tape)
    if forms(gradient, tape) == (form, form):
        return gradient
    sizes, strides = ([to_torch(n, tape) for n in numbers] for numbers in (form.sizes, form.layout.strides))
    return gradient.new_empty_strided(sizes, strides).copy_(gradient)  # type: ignore[return-value]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, replayed: ReplayedCall, outputs: list[LimberTensor], *_: LimberTensor
    ) -> tuple[LimberTensor, ...]:
        ctx.replayed, ctx.inner, ctx.grad_setter = replayed, replayed.inner, replayed.grad_setter  # type: ignore[attr-defined]
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.replayed.backward(gradients)  # type: ignore[attr-defined]


class _Earlier(torch.autograd.Function):
    """A copy of a tensor as it was when it had the form `earlier`, and its storage held `value`."""

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: LimberTensor, earlier: Form, value: Value) -> LimberTensor:
        def copy(*_: object) -> LimberTensor:
            tape = pending.current().tape
            form, base = forms(tensor, tape)[0] if earlier.symbolic else earlier, known(value.form, tape)
            builder = Builder([base])
            [new] = tape.record(builder.finish("copy", [(builder.inputs[0], base)]), [value], (), sites.here())
            return wrap(form, Storage(new), tape if form.symbolic or base.symbolic else None)

        return run(copy, (), {})

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient, None, None
