"""Turns compiled autograd's description of a new graph into a list of formulas."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from . import patches, pauses
from .autograd import in_order
from .formulas import Formulas, Given, Pieces, Size, Slot, Step, library
from .pauses import Gradients

#: What compiled autograd keeps for a key. To do a pass it calls the first with the second, the tensors and the sizes.
Entry: TypeAlias = tuple[Callable[..., Gradients], Callable[[], Formulas]]

#: While a graph is described, each of its sizes is this plus its place.
_FIRST_SIZE = 0x512E_50FA << 32
_CUSTOM = "it goes through a compiled function, or a custom one in C++"
#: The nodes whose number of results depends on a size. `split_with_sizes` saves a list, whose length is in the key.
_SPLITTING = ("UnbindBackward", "SplitBackward", "UnsafeSplitBackward")


class Refused(RuntimeError):
    """Why a backward pass is left to the engine."""


class Describer:
    """Compiled autograd calls these methods with stand-ins for a graph's tensors and sizes, a node at a time.

    While a formula is described, its node holds the stand-ins and an exception would leave them there. So a refusal
    then waits for the next node. Hooks are described outside that.
    """

    def __init__(self, roots: Sequence[Tensor], is_partial: bool, keep: Callable[[Formulas], Entry]) -> None:
        """`is_partial` says that the pass is for some tensors only."""
        self._keep, self._device, self._is_partial = keep, roots[0].device, is_partial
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
        #: The slots among the arguments of the last step.
        self._met: list[int] = []
        #: The steps that unpack the next node's saved tensors.
        self._unpacking: list[Step] = []

    def begin_capture(
        self, saved: list[Tensor], sizes: Sequence[int], numbers: list[float], *_: object
    ) -> tuple[str, list[Tensor], list[int], list[float]]:
        if numbers:  # which only a custom function saves
            raise Refused(_CUSTOM)
        self._saved, self._sizes = saved, range(_FIRST_SIZE, _FIRST_SIZE + len(sizes))
        return "", [self._stand_in() for _ in saved], list(self._sizes), []

    def set_node_origin(self, _name: str, index: int, custom: Any) -> None:
        if self._refusal:
            raise Refused(self._refusal)
        if custom is not None:
            kind = custom._forward_cls
            if hasattr(custom, "grad_setter") or hasattr(kind, "_aot_id") or getattr(kind, "boxed_grads_call", False):
                raise Refused(_CUSTOM)
            if not all((custom, i) in self._inputs for i in range(len(custom._input_metadata))):
                # C++ would make zeros for it, of a size that only stands in.
                raise Refused("a result of a custom function has no gradient")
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
        self._step(None, [leaf, others[-2]], [])
        return others[-2] if len(others) > 2 else None

    def proxy_call_backward(
        self, gradients: Gradients, inputs: Sequence[object], saved: Gradients, place: int, node: Node, *_: object
    ) -> Gradients:
        arguments = [Given(place), [one is not None for one in inputs], list(saved), list(gradients)]
        self._following = node.next_functions
        if self._unpacking:  # only the engine can tell an unpacked tensor that it requires a gradient
            self._refusal = "a custom function's saved tensors have hooks"
        return tuple(self._step(pauses.custom, arguments, [self._stand_in() if one else None for one in inputs]))

    def unpack_hook(self, hook: int, packed: int) -> Tensor:
        tensor = self._stand_in()
        self._unpacking.append(Step(pauses.unpack, [Given(hook), Given(~packed)], [self._stand_ins[id(tensor)][1]]))
        return tensor

    def tensor_pre_hook(self, gradients: list[Tensor | None], hook: int, index: int) -> Gradients:
        if gradients[index] is None:
            raise Refused("a tensor with a hook has no gradient")
        self._step(pauses.tensor_hook, [Given(hook), gradients[index]], [gradients[index]])
        return gradients

    def post_acc_grad_hook(self, leaf: Tensor, hook: int) -> Gradients:
        self._step(pauses.leaf_hook, [Given(hook), leaf], [])
        return [leaf]

    def pre_hook(self, *_: object) -> NoReturn:
        raise Refused("a node has a hook, or a tensor retains its gradient")

    cpp_tensor_pre_hook = post_hook = pre_hook

    def end_capture(self, outputs: Gradients) -> Entry:
        asked = [None if output is None else self._stand_ins[id(output)][1] for output in outputs]
        found = Formulas([step for steps in self._steps.values() for step in steps], self._saved, asked)
        if self._refusal or len(set(found.leaves)) < len(found.leaves):
            raise Refused(self._refusal or "a leaf has changed its dtype between two of its uses")
        if found.has_pauses and (self._is_partial or not patches.PAUSES.is_applied):
            raise Refused("it is for some tensors only, and has a hook or a custom function")
        return self._keep(found)

    def close(self) -> None:
        pass

    def _stand_in(self, node: Node | None = None) -> Tensor:
        tensor = torch.empty(0, device="cpu")
        self._stand_ins[id(tensor)] = tensor, len(self._stand_ins), node
        return tensor

    def _step(self, function: Callable[..., Gradients] | None, arguments: list[Any], results: Gradients) -> Gradients:
        self._met = []
        template = self._template(arguments)
        slots = [None if result is None else self._stand_ins[id(result)][1] for result in results]
        self._steps[self._node] += *self._unpacking, Step(function, template, slots, self._met)
        self._unpacking = []
        return results

    def _template(self, item: Any) -> Any:
        """A node's first step takes a gradient for it, which tells which node it is."""
        if isinstance(item, Tensor):
            _, place, node = self._stand_ins[id(item)]
            self._node = node or self._node
            self._met.append(place)
            return Slot(place)
        if type(item) is list or type(item) is tuple:
            return type(item)(map(self._template, item))
        if isinstance(item, torch.SymInt | torch.SymFloat):  # one whose value is known, and in the key
            return item.node.pytype(item)
        return Size(item - _FIRST_SIZE) if type(item) is int and item in self._sizes else item
