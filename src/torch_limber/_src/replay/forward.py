"""One recording of a function: what it assumes, and how it is replayed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch.autograd.graph import Node, get_gradient_edge

from ..graph import Tape, Value
from ..record.scopes import known
from ..record.tensor import LimberTensor
from ..sizes import Size, substitute, to_torch
from ..torch_internals import ambient, autograd, tensors
from .arguments import Argument, Guess, Outline, Untraceable, mask_count
from .results import Results
from .scratch import Scratch, StandIns
from .script import BoundScript, Known, Script, Start, evaluated

Function: TypeAlias = Callable[..., Sequence[Argument]]


class Guards:
    """All that a recording has assumed about the numbers of a call, beyond its outline."""

    def __init__(self, tape: Scratch, given: StandIns) -> None:
        self._places, self._numbers, self._float_places = given.places, given.numbers, given.float_places
        self._floats = [substitute(bits, tape.facts) for bits in given.floats]
        self._conditions = {c: v for c, v in tape.parameters.guards.items() if c.symbols.isdisjoint(given.float_places)}
        self._comparisons = tape.parameters.comparisons

    def sizes(self, outline: Outline, more: dict[int, Size] | None = None) -> Known | None:
        """The values of the parameters and symbols in a call, unless that breaks an assumption."""
        facts = {index: outline.numbers[place] for index, place in self._places.items()} | (more or {})
        values = Known(facts)
        if tuple(map(values.__getitem__, self._numbers)) != outline.numbers:
            return None
        # They are in the order of their making, so a divisor is known to be positive by the time that it is used.
        if any(values[condition] != answer for condition, answer in self._conditions.items()):
            return None
        return Known(facts | dict(enumerate(outline.symbols)))

    def floats(self, bits: tuple[int, ...], sizes: Known) -> dict[int, Size] | None:
        """Likewise for the floats."""
        if not (bits or self._comparisons):
            return {}
        values = Known({index: bits[place] for index, place in self._float_places.items()})
        if tuple(map(values.__getitem__, self._floats)) != bits:
            return None
        facts = sizes.facts | values.facts
        for (compare, a, b), answer in self._comparisons.items():
            if compare(evaluated(a, facts), evaluated(b, facts)) != answer:
                return None
        return values.facts


class Recording:
    """Its script's outputs are the fresh results, the writes to the arguments, and the *residuals* for its gradient."""

    def __init__(
        self, tape: Scratch, function: Function, outline: Outline, floats: Sequence[int], guess: Guess
    ) -> None:
        """Calls the function. `stand_ins`, `results.fresh` and `outputs` are of use until `finish`."""
        self.guess, settings = guess, outline.signature.ambient
        with tensors.without_torch_function():
            given = self.stand_ins = StandIns(tape, outline, floats, guess)
        start = Start.of(tape)
        with settings.entered():
            before = ambient.Ambient.now()
            returned = function(*given.args)
            if ambient.Ambient.now() != before:
                tape.refuse("it leaves grad mode, autocast or a default changed")
        with tensors.without_torch_function():
            _require_unchanged(tape, given, outline.signature.requires_grad)
            self.results = Results(tape, given.tensors, returned)
            fresh, places = self.results.fresh, {storage: place for place, storage in enumerate(given.storages)}
            #: Which of the fresh results have a gradient, and which arguments get one.
            self.differentiable = [place for place, tensor in enumerate(fresh) if tensor.requires_grad]
            reaching, passed = _walk(tape, [fresh[place] for place in self.differentiable], given.tensors)
            self.sources = sorted(reaching)
            #: Those that only some of the results depend on.
            self.partial = {place for place, bits in reaching.items() if bits.bit_count() < len(self.differentiable)}
            #: Which of those results others were computed from.
            self.inner = [i for i, place in enumerate(self.differentiable) if _edge(fresh[place]) in passed]
            known_tensors = {id(tensor) for tensor in (*fresh, *given.tensors)}
            views = [
                r for r in returned if isinstance(r, torch.Tensor) and r.requires_grad and id(r) not in known_tensors
            ]
            if any(_edge(view) in passed for view in views):
                tape.refuse("it returns a view of another result, and computes with that view")
            writes = [(places[s], new) for _, old, new in tape.writes if (s := old.owner()) in places]
            #: The arguments that it writes to, and those among them whose version tells of that.
            self.written = sorted({place for place, _ in writes})
            self._versioned = [place for place, tensor in enumerate(given.tensors) if ambient.version(tensor)]
        if self.differentiable and (not settings.has_grad or (writes and outline.signature.aliases)):
            tape.refuse("it turns grad mode on, or needs gradients and writes to arguments that share memory")
        outputs = [*(tensor._storage.value for tensor in fresh), *(new for _, new in writes)]
        self._writes = [(place, output) for output, (place, _) in enumerate(writes, len(fresh))]
        self.first_residual, seen = len(outputs), set(outputs)
        if self.differentiable:  # the old values are for a backward pass that has to call the function again
            outputs += [given.values[place] for place in self.written]
            outputs += [v for call in tape.calls for v in call.outputs if v.is_held and v not in seen]
        self.outputs = outputs
        self.script = Script(tape, start, outputs)
        inputs = {value: place for place, value in enumerate(given.values)}
        self._inputs = [inputs[value] for value in self.script.inputs]
        places |= {tensor._storage: place for place, tensor in enumerate(fresh, len(given.tensors))}
        #: For each saved tensor, the argument or the fresh result whose storage it shares, if any.
        self.saved = [places.get(getattr(tensor, "_storage", None)) for tensor, _ in tape.saved]  # type: ignore[arg-type]
        found = [
            None if value in given.counted else mask_count(value, tape)
            for value in (*given.values, *outputs[: len(fresh)])
        ]
        #: For the masks among the arguments and the fresh results, the counts that it has found.
        self._counts = [(place, count) for place, count in enumerate(found) if count is not None]
        self.guards = Guards(tape, given)

    def finish(self) -> None:
        del self.stand_ins, self.results.fresh, self.outputs

    def play(
        self, bound: BoundScript, tape: Tape, given: list[LimberTensor], floats: dict[int, Size]
    ) -> tuple[list[Value], list[LimberTensor]]:
        """Gives the script's outputs, and the fresh results."""
        if not torch.is_inference_mode_enabled() and any(given[place].is_inference() for place in self._versioned):
            raise Untraceable("it writes to an inference tensor")
        before = [given[place]._storage.value for place, _ in self._counts if place < len(given)]
        made = self.script.play(bound, tape, [given[place]._storage.value for place in self._inputs], floats)
        for place, output in self._writes:
            tape.write(given[place]._storage, made[output])
        for i, (place, count) in enumerate(self._counts):
            mask = before[i] if place < len(given) else made[place - len(given)]
            mask.counts = (mask.counts or {}) | {None: to_torch(bound.known[count], tape)}
        if self._versioned:
            ambient.increment_versions([given[place] for place in self._versioned])
        return made, self.results.wrapped(made, bound.known, tape)


def _require_unchanged(tape: Scratch, given: StandIns, requires_grad: Sequence[bool]) -> None:
    for tensor, form, storage, required in zip(given.tensors, given.forms, given.storages, requires_grad):
        if tensor._storage is not storage or known(tensor._form, tape) is not known(form, tape):
            tape.refuse("it changes the layout or the storage of an argument")
        if tensor.requires_grad != required or not tensor.is_leaf or tensor.grad is not None:
            tape.refuse("it changes what autograd knows of an argument")


def _edge(tensor: torch.Tensor) -> tuple[Node, int]:
    return get_gradient_edge(tensor).node, tensor.output_nr


def _walk(
    tape: Scratch, results: Sequence[LimberTensor], arguments: Sequence[LimberTensor]
) -> tuple[dict[int, int], set[tuple[Node | None, int]]]:
    """The arguments that autograd's graph leads to, with a bit for each result that does; and the graph's edges."""
    places = {id(tensor): place for place, tensor in reversed(list(enumerate(arguments)))}
    starts, bits = [get_gradient_edge(result).node for result in results], collections.defaultdict[Node, int](int)
    for place, node in enumerate(starts):
        bits[node] |= 1 << place
    for node in autograd.in_order(starts):
        for other in autograd.following(node):
            bits[other] |= bits[node]
    leaves = {node: node.variable for node in bits if hasattr(node, "variable") and not ambient.is_custom(node)}
    if any(id(leaf) not in places for leaf in leaves.values()):
        tape.refuse("it makes a leaf that requires a gradient")
    if any(get_gradient_edge(leaf).node is not node for node, leaf in leaves.items()):  # as after `set_`
        tape.refuse("it changes what autograd knows of an argument")
    reaching = {places[id(leaf)]: bits[node] for node, leaf in leaves.items()}
    return reaching, {edge for node in bits for edge in node.next_functions}
