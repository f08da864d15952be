"""A backward pass as a list of PyTorch's derivative formulas, which can be applied to other tensors and sizes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .autograd import MODIFIED, in_order
from .tensors import tree_leaves

#: Any of them may be undefined.
Gradients: TypeAlias = Sequence[Tensor | None]
#: Whether a gradient is laid out as the leaf, which comes second, wants its `.grad` to be.
Fits: TypeAlias = Callable[[Tensor, Tensor], bool]
#: What compiled autograd keeps for a key. To do a pass it calls the first with the second, the tensors and the sizes.
Entry: TypeAlias = tuple[Callable[..., Gradients], Callable[[], "Formulas"]]

MODULE = "torch._dynamo.compiled_autograd"
#: While a graph is described, each of its sizes is this plus its place.
_FIRST_SIZE = 0x512E_50FA << 32
_storage_id = torch._C._storage_id  # type: ignore[attr-defined]
_CUSTOM = "it goes through a compiled or custom function"


class _Slot(NamedTuple):
    """A tensor. The saved ones come first, and then the gradients."""

    place: int


class _Size(NamedTuple):
    place: int


class _Step(NamedTuple):
    #: None for a leaf's node, whose arguments are the leaf, its `.grad` and the gradient.
    function: Callable[..., Gradients] | None
    arguments: list[Any]
    #: The slot that each result is added to, if any.
    results: list[int | None]


class Formulas:
    """What all the graphs with one key have in common."""

    def __init__(self, steps: list[_Step], saved: Sequence[Tensor]) -> None:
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
            if type(item) is _Slot:
                return saved[item.place] if item.place < len(saved) else gradients.pop(item.place, None)
            if type(item) is list or type(item) is tuple:
                return type(item)(map(filled, item))
            return sizes[item.place] if type(item) is _Size else item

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


class Describer:
    """Compiled autograd calls these methods with stand-ins for a graph's tensors and sizes, a node at a time.

    While a formula is described, its node holds the stand-ins and an exception would leave them there. So a refusal
    then waits for the next node. Hooks are described outside that.
    """

    def __init__(self, roots: Sequence[Tensor], keep: Callable[[Formulas], Entry]) -> None:
        self._keep, self._device = keep, roots[0].device
        edges = [get_gradient_edge(root)[:2] for root in roots]
        #: In the engine's order. None is a node of PyTorch's own, which hands out the gradients of the roots.
        self._steps: dict[Node | None, list[_Step]] = {None: []}
        self._steps |= {node: [] for node in in_order([node for node, _ in edges])}
        #: The node that is being described, and where its gradients go.
        self._node: Node | None = None
        self._following: Sequence[tuple[Node | None, int]] = edges
        #: By its id, each stand-in, its slot, and the node that it is a gradient for.
        self._stand_ins: dict[int, tuple[Tensor, int, Node | None]] = {}
        self._inputs: dict[tuple[Node | None, int], Tensor] = {}
        self._refusal: str | None = None

    def begin_capture(
        self, saved: list[Tensor], sizes: Sequence[int], numbers: list[float], *_: object
    ) -> tuple[str, list[Tensor], list[int], list[float]]:
        if numbers:  # which only a custom function saves
            raise RuntimeError(_CUSTOM)
        self._saved, self._sizes = saved, range(_FIRST_SIZE, _FIRST_SIZE + len(sizes))
        return "", [self._stand_in() for _ in saved], list(self._sizes), []

    def set_node_origin(self, _name: str, index: int, custom: object) -> None:
        if self._refusal or custom is not None:
            raise RuntimeError(self._refusal or _CUSTOM)
        self._following = () if index else self._following

    def bind_function(self, name: str, function: Callable[..., Gradients], is_custom: bool, is_traceable: bool) -> str:
        """PyTorch hands a formula over once in a process, so it is put where the user's compiled autograd looks."""
        if is_custom:
            self._refusal = _CUSTOM
        return name if is_custom else library().ops.add(name, function, is_custom, is_traceable)

    def apply_functional(
        self, name: str, gradients: Gradients, saved: Sequence[Any], edges: Sequence[Any]
    ) -> Gradients:
        results = self._step(getattr(library().ops, name, None), [gradients, *saved], [self._stand_in() for _ in edges])
        self._following = self._node.next_functions if self._node else ()
        return results

    def validate_outputs(self, name: str, gradients: Gradients, _: object, edges: Sequence[Any]) -> Gradients:
        """This sums over what was broadcast, and converts. An edge is options, sizes, a flag and a dtype."""
        following = self._following
        if len(following) != len(edges):
            self._refusal = "one of its nodes has no formula"
        if any(edge and edge[0][2] != self._device for edge in edges):
            self._refusal = "it goes through another device"
        if self._refusal or not edges:
            return gradients
        self._inputs |= {edge: self._stand_in(edge[0]) for edge in following if edge[0] and edge not in self._inputs}
        edges = [(*edge[:3], None) if hasattr(node, "variable") else edge for edge, (node, _) in zip(edges, following)]
        return self._step(getattr(library().ops, name), [gradients, edges], list(map(self._inputs.get, following)))

    def accumulate(self, old: Tensor, _new: Tensor) -> Tensor:
        """The gradients for one input of a node have one stand-in."""
        return old

    def accumulate_grad(self, leaf: Tensor, *others: Any) -> Tensor | None:
        """Newer releases pass the old `.grad` too, and want a new one back."""
        self._step(None, [leaf, leaf.grad, others[-2]], [])
        return others[-2] if len(others) > 2 else None

    def unpack_hook(self, *_: int) -> Tensor:
        self._refusal = "saved tensors have hooks, as under a checkpoint"
        return self._stand_in()

    def tensor_pre_hook(self, *_: object) -> NoReturn:
        raise RuntimeError("a tensor or a node has a hook")

    cpp_tensor_pre_hook = pre_hook = post_hook = post_acc_grad_hook = tensor_pre_hook

    def end_capture(self, _outputs: Gradients) -> Entry:
        found = Formulas([step for steps in self._steps.values() for step in steps], self._saved)
        if self._refusal or len(set(found.leaves)) < len(found.leaves):
            raise RuntimeError(self._refusal or "a leaf has changed its dtype between two of its uses")
        return self._keep(found)

    def close(self) -> None:
        pass

    def _stand_in(self, node: Node | None = None) -> Tensor:
        tensor = torch.empty(0, device="cpu")
        self._stand_ins[id(tensor)] = tensor, len(self._stand_ins), node
        return tensor

    def _step(self, function: Callable[..., Gradients] | None, arguments: list[Any], results: Gradients) -> Gradients:
        template = self._template(arguments)
        slots = [None if result is None else self._stand_ins[id(result)][1] for result in results]
        self._steps[self._node].append(_Step(function, template, slots))
        return results

    def _template(self, item: Any) -> Any:
        """A node's first step takes a gradient for it, which tells which node it is."""
        if isinstance(item, Tensor):
            _, place, node = self._stand_ins[id(item)]
            self._node = node or self._node
            return _Slot(place)
        if type(item) is list or type(item) is tuple:
            return type(item)(map(self._template, item))
        if isinstance(item, torch.SymInt | torch.SymFloat):  # one whose value is known, and in the key
            return item.node.pytype(item)
        return _Size(item - _FIRST_SIZE) if type(item) is int and item in self._sizes else item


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
