"""Turns compiled autograd's description of a new graph into a list of formulas."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .autograd import in_order
from .formulas import Formulas, Gradients, Pieces, Size, Slot, Step, library

#: What compiled autograd keeps for a key. To do a pass it calls the first with the second, the tensors and the sizes.
Entry: TypeAlias = tuple[Callable[..., Gradients], Callable[[], Formulas]]

#: While a graph is described, each of its sizes is this plus its place.
_FIRST_SIZE = 0x512E_50FA << 32
_CUSTOM = "it goes through a compiled or custom function"
#: The nodes whose number of results depends on a size. `split_with_sizes` saves a list, whose length is in the key.
_SPLITTING = ("UnbindBackward", "SplitBackward", "UnsafeSplitBackward")


class Refused(RuntimeError):
    """Why a backward pass is left to the engine."""


class Describer:
    """Compiled autograd calls these methods with stand-ins for a graph's tensors and sizes, a node at a time.

    While a formula is described, its node holds the stand-ins and an exception would leave them there. So a refusal
    then waits for the next node. Hooks are described outside that.
    """

    def __init__(self, roots: Sequence[Tensor], keep: Callable[[Formulas], Entry]) -> None:
        self._keep, self._device = keep, roots[0].device
        edges = [get_gradient_edge(root)[:2] for root in roots]
        #: In the engine's order. None is a node of PyTorch's own, which hands out the gradients of the roots.
        self._steps: dict[Node | None, list[Step]] = {None: []}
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
            raise Refused(_CUSTOM)
        self._saved, self._sizes = saved, range(_FIRST_SIZE, _FIRST_SIZE + len(sizes))
        return "", [self._stand_in() for _ in saved], list(self._sizes), []

    def set_node_origin(self, _name: str, index: int, custom: object) -> None:
        if self._refusal or custom is not None:
            raise Refused(self._refusal or _CUSTOM)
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
        if self._node and self._node.name().startswith(_SPLITTING) and self._steps[self._node]:
            arguments = self._steps[self._node][-1].arguments
            dim = next(item for item in arguments if type(item) is int)
            piece = next((item for item in arguments if type(item) is Size), None)
            arguments[0] = Pieces(arguments[0], self._template(edges[0][1][dim]), piece)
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
        raise Refused("a tensor or a node has a hook")

    cpp_tensor_pre_hook = pre_hook = post_hook = post_acc_grad_hook = tensor_pre_hook

    def end_capture(self, _outputs: Gradients) -> Entry:
        found = Formulas([step for steps in self._steps.values() for step in steps], self._saved)
        if self._refusal or len(set(found.leaves)) < len(found.leaves):
            raise Refused(self._refusal or "a leaf has changed its dtype between two of its uses")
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
        self._steps[self._node].append(Step(function, template, slots))
        return results

    def _template(self, item: Any) -> Any:
        """A node's first step takes a gradient for it, which tells which node it is."""
        if isinstance(item, Tensor):
            _, place, node = self._stand_ins[id(item)]
            self._node = node or self._node
            return Slot(place)
        if type(item) is list or type(item) is tuple:
            return type(item)(map(self._template, item))
        if isinstance(item, torch.SymInt | torch.SymFloat):  # one whose value is known, and in the key
            return item.node.pytype(item)
        return Size(item - _FIRST_SIZE) if type(item) is int and item in self._sizes else item
