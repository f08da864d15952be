"""A backward pass as a list of PyTorch's derivative formulas, which can be applied to other tensors and sizes."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import pauses
from .autograd import MODIFIED, only_keeps
from .pauses import Gradients
from .tensors import tree_leaves

#: Whether a gradient is laid out as the leaf, which comes second, wants its `.grad` to be.
Fits: TypeAlias = Callable[[Tensor, Tensor], bool]

MODULE = "torch._dynamo.compiled_autograd"


class Slot(NamedTuple):
    """A tensor. The saved ones come first, and then the gradients."""

    place: int


class Size(NamedTuple):
    """One of the sizes that the nodes have saved."""

    place: int


class Pieces(NamedTuple):
    """The gradients for the results of `unbind` or `split`. Their number is not in the key: sizes tell it."""

    #: As many as the graph had that was described. The key says which are used, and the others are undefined.
    gradients: list[Slot | None]
    whole: Size
    #: None for `unbind`.
    piece: Size | None


class Given(NamedTuple):
    """One of a pass's objects: a hook or a custom function's node, or by a negative place what a hook has packed."""

    place: int


class Step(NamedTuple):
    #: A formula or one of `pauses.ALL`. None for a leaf's node, whose arguments are the leaf and the gradient.
    function: Callable[..., Gradients] | None
    arguments: list[Any]
    #: The slot that each result is added to, if any.
    results: list[int | None]
    #: Those among its arguments.
    slots: Sequence[int] = ()


class Formulas:
    """What all the graphs with one key have in common."""

    def __init__(self, steps: list[Step], saved: Sequence[Tensor], asked: list[int | None]) -> None:
        self._steps, self._count = steps, len(saved)
        #: The slots of the gradients that `autograd.grad` returns.
        self.asked = asked
        #: Where the leaves lie among the saved tensors, and where those of the CPU.
        self.leaves: list[int] = [step.arguments[0].place for step in steps if step.function is None]
        self.on_host = {place for place, tensor in enumerate(saved) if tensor.is_cpu}
        #: The slots whose gradients get a `grad_dtype`, which is not in the key: the leaves', and then those asked for.
        self.ends = [*(step.arguments[1].place for step in steps if step.function is None), *asked]
        self.has_pauses = any(step.function in pauses.ALL for step in steps)
        self._unpackers = [step.arguments[0].place for step in steps if step.function is pauses.unpack]
        #: For the caller to keep things in, as long as the key is known.
        self.memo: dict[Hashable, Any] = {}

    def breaks(self, given: Mapping[int, Any]) -> tuple[bool, ...]:
        """For each tensor that a hook unpacks, whether that has to wait its turn. A checkpoint's go together."""
        hooks = [None, *map(given.__getitem__, self._unpackers)]
        return tuple([hook is not last or not only_keeps(hook) for last, hook in itertools.pairwise(hooks)])

    def saved_in(self, steps: Iterable[Step]) -> list[int]:
        return sorted({slot for step in steps for slot in step.slots if slot < self._count})

    def stretches(self, breaks: Iterable[bool]) -> list[Stretch]:
        groups: list[tuple[list[Step], list[Step]]] = [([], [])]
        waits = iter(breaks)
        for step in self._steps:
            is_pause = step.function in pauses.ALL
            if is_pause and (step.function is not pauses.unpack or next(waits)) and groups[-1][1]:
                groups.append(([], []))
            groups[-1][not is_pause].append(step)
        stretches, later = [], {slot for slot in self.asked if slot is not None}
        for before, steps in reversed(groups):
            stretches.append(Stretch(self, before, steps, later))
            later.update(*[step.slots for step in (*before, *steps)])
        return stretches[::-1]


class Stretch:
    """Some formulas in a row, and the `pauses` that come just before them."""

    def __init__(self, whole: Formulas, before: list[Step], steps: list[Step], later: set[int]) -> None:
        """`later` are the slots that are needed after it."""
        self.pauses, self.steps, self._whole = before, steps, whole
        used = {slot for step in steps for slot in (*step.slots, *step.results) if slot is not None}
        #: The saved tensors that it takes; and the other slots, which it takes as far as they are filled already.
        self.saved = whole.saved_in(steps)
        self.on_host = [position for position, slot in enumerate(self.saved) if slot in whole.on_host]
        self.others = sorted(used.difference(self.saved))
        self.gives = [slot for slot in self.others if slot in later]
        self.leaves = [step.arguments[0].place for step in steps if step.function is None]
        #: The saved tensors whose elements its formulas read, and those that nothing needs after it.
        self.read = whole.saved_in(step for step in steps if step.function is not None)
        self.spent = [slot for slot in whole.saved_in((*before, *steps)) if slot not in later]

    def __call__(
        self,
        saved: Mapping[int, Tensor],
        tensors: dict[int, Tensor],
        olds: Mapping[int, Tensor],
        sizes: Sequence[int | torch.SymInt],
        dtypes: Sequence[torch.dtype | None],
        fits: Fits,
        unshared: Iterable[int],
    ) -> Gradients:
        """Makes the engine's calls, in its order. All are by slot, the leaves' `.grad` in `olds` too.

        A leaf may take over one of the `unshared` tensors, which nothing else holds.
        Gives each leaf's new `.grad`, or None where it keeps the one that it has; and then what is in `gives`.
        """
        casts = dict(zip(self._whole.ends, dtypes))
        held = {id(tensor) for group in (saved, tensors, olds) for one in group.values() for tensor in (one, one._base)}
        held.difference_update([id(tensors[slot]) for slot in unshared])
        found: list[Tensor | None] = []
        written: set[int] = set()

        def accumulated(leaf: Tensor, old: Tensor | None, new: Tensor) -> Tensor | None:
            is_shared = id(new) in held or any(new is other or new is other._base for other in tensors.values())
            if old is None and not is_shared and fits(new, leaf):
                return new.detach()
            [total] = library().ops.AccumulateGrad([new], leaf, old, False)
            if total is not old:
                return total
            written.update(_storages_in([total]))
            return None

        for function, template, results, _ in self.steps:
            arguments = filled(template, saved, tensors, {}, sizes, self._whole.asked)
            if function is None:
                leaf, new = arguments
                is_wanted = new is not None and leaf.requires_grad  # a hook may have frozen it
                found.append(accumulated(leaf, olds.get(template[0].place), new) if is_wanted else None)
                continue
            if written and not written.isdisjoint(_storages_in(tree_leaves(arguments))):
                raise RuntimeError(MODIFIED)
            for slot, result in zip(results, function(*arguments)):
                if slot is not None and result is not None:
                    gradient = result.to(dtype) if (dtype := casts.get(slot)) else result
                    tensors[slot] = torch.add(tensors[slot], gradient) if slot in tensors else gradient
        return [*found, *map(tensors.get, self.gives)]


def _storages_in(items: Iterable[object]) -> list[int]:
    """A sparse tensor has none."""
    return [torch._C._storage_id(x) for x in items if isinstance(x, Tensor) and torch._C._has_storage(x)]  # type: ignore[attr-defined]


def filled(
    item: Any,
    saved: Mapping[int, Tensor],
    tensors: dict[int, Tensor],
    given: dict[int, object],
    sizes: Sequence[int | torch.SymInt] = (),
    kept: Collection[int | None] = (),
) -> Any:
    """A step's arguments. They are taken out of `given`, and out of `tensors` unless they are to be `kept`."""
    if type(item) is Slot:
        place = item.place
        return saved[place] if place in saved else tensors.get(place) if place in kept else tensors.pop(place, None)
    if type(item) is list or type(item) is tuple:
        return type(item)([filled(part, saved, tensors, given, sizes, kept) for part in item])
    if type(item) is Pieces:
        gradients, whole, piece = filled(list(item), saved, tensors, given, sizes, kept)
        pieces = _count(len(gradients), whole, piece)
        return [*gradients, *[None] * pieces][:pieces]
    if type(item) is Given:
        return given.pop(item.place)
    return sizes[item.place] if type(item) is Size else item


def _count(guess: int, whole: Any, piece: Any) -> int:
    """How many pieces a length is split into. It is found by comparing, so that a trace holds for other lengths too."""
    if piece is None:
        return int(whole)
    while guess > 1 and (guess - 1) * piece >= whole:
        guess -= 1
    while guess * piece < whole:
        guess += 1
    return guess


def library() -> Any:
    """It takes a second to import Dynamo, as any optimizer does."""
    return importlib.import_module(MODULE)


def as_number(tensor: Tensor) -> Tensor | float:
    """Autograd saves the 2 of `x * 2` as a CPU tensor that promotes as a number does. Any other tensor is returned."""
    return torch.ops.aten.resolve_neg.default(tensor)


def as_saved(number: Tensor | float) -> Tensor:
    """The reverse of `as_number`."""
    if isinstance(number, Tensor):
        return number
    with torch.enable_grad():
        return torch.mul(torch.ones((), device="cpu", requires_grad=True), number).grad_fn._saved_other  # type: ignore[union-attr]
