"""A backward pass as a list of PyTorch's derivative formulas, which can be applied to other tensors and sizes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .autograd import MODIFIED
from .tensors import tree_leaves

#: Any of them may be undefined.
Gradients: TypeAlias = Sequence[Tensor | None]
#: Whether a gradient is laid out as the leaf, which comes second, wants its `.grad` to be.
Fits: TypeAlias = Callable[[Tensor, Tensor], bool]

MODULE = "torch._dynamo.compiled_autograd"
_storage_id = torch._C._storage_id  # type: ignore[attr-defined]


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


class Step(NamedTuple):
    #: None for a leaf's node, whose arguments are the leaf, its `.grad` and the gradient.
    function: Callable[..., Gradients] | None
    arguments: list[Any]
    #: The slot that each result is added to, if any.
    results: list[int | None]


class Formulas:
    """What all the graphs with one key have in common."""

    def __init__(self, steps: list[Step], saved: Sequence[Tensor]) -> None:
        self._steps = steps
        #: Where the leaves lie among the saved tensors, and where those of the CPU.
        self.leaves: list[int] = [step.arguments[0].place for step in steps if step.function is None]
        self.on_host = [place for place, tensor in enumerate(saved) if tensor.is_cpu]
        #: For the caller to keep things in, as long as the key is known.
        self.memo: dict[Hashable, Any] = {}

    def __call__(
        self,
        saved: Sequence[Tensor],
        sizes: Sequence[int | torch.SymInt],
        dtypes: Sequence[torch.dtype | None],
        fits: Fits,
    ) -> Gradients:
        """Makes the engine's calls, in its order. `dtypes` are the leaves' `grad_dtype`, which is not in the key.

        Gives each leaf's new `.grad`, or None where it keeps the one that it has.
        """
        casts = dict(zip([step.arguments[2].place for step in self._steps if step.function is None], dtypes))
        held = {id(tensor) for one in saved for tensor in (one, one._base)}
        gradients: dict[int, Tensor] = {}
        found: list[Tensor | None] = []
        written: set[int] = set()

        def filled(item: Any) -> Any:
            if type(item) is Slot:
                return saved[item.place] if item.place < len(saved) else gradients.pop(item.place, None)
            if type(item) is list or type(item) is tuple:
                return type(item)(map(filled, item))
            if type(item) is Pieces:
                count = _count(len(item.gradients), filled(item.whole), filled(item.piece))
                return [*filled(item.gradients), *[None] * count][:count]
            return sizes[item.place] if type(item) is Size else item

        def accumulated(leaf: Tensor, old: Tensor | None, new: Tensor) -> Tensor | None:
            is_shared = id(new) in held or any(new is other or new is other._base for other in gradients.values())
            if old is None and not is_shared and fits(new, leaf):
                return new.detach()
            [total] = library().ops.AccumulateGrad([new], leaf, old, False)
            if total is not old:
                return total
            written.add(_storage_id(total))
            return None

        for function, template, results in self._steps:
            arguments = filled(template)
            if function is None:
                found.append(None if arguments[2] is None else accumulated(*arguments))
                continue
            if written and any(isinstance(x, Tensor) and _storage_id(x) in written for x in tree_leaves(arguments)):
                raise RuntimeError(MODIFIED)
            for slot, result in zip(results, function(*arguments)):
                if slot is not None and result is not None:
                    gradient = result.to(dtype) if (dtype := casts.get(slot)) else result
                    gradients[slot] = torch.add(gradients[slot], gradient) if slot in gradients else gradient
        return found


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
