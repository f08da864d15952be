"""Gives leaves their gradients ahead of autograd, whose node for each leaf would dispatch a `detach` to Python.

Even with nothing to do, those nodes take a tenth of a narrow model's step. So a pass is told to leave them out.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from ..threads import Context, context
from . import autograd, patches, patching, tensors
from .autograd import Roots

_Hook: TypeAlias = Callable[..., object]
_Hooks: TypeAlias = OrderedDict[int, _Hook]
_Register: TypeAlias = Callable[[_Hooks | None, _Hook], tuple[_Hooks, RemovableHandle]]

#: A larger graph is not walked: beside its other nodes, those of the leaves hardly count.
_MOST_NODES = 256


class GradSetter:
    """The inputs of a custom function that fills its leaves itself. Its node has this as `grad_setter`."""

    has_been_made = False

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        GradSetter.has_been_made = context.has_new_grad_setter = True
        #: None stands for an input that is no leaf.
        self.leaves = [x if x.is_leaf else None for x in inputs]
        others = [node for x, leaf in zip(inputs, self.leaves) if leaf is None and (node := x.grad_fn)]
        #: The nodes that still have to run. It takes at least one for the function's own to run.
        self.following = others or [
            node for x in inputs[:1] for node in autograd.following(torch.ops.aten.alias(x).grad_fn)
        ]

    def release(self) -> None:
        self.leaves, self.following = [None] * len(self.leaves), []

    def remainder(self, gradients: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        """What the function is to return. If its leaves' nodes are left out, those that it has not filled run here."""
        if self not in context.reach.spared:
            return gradients
        pairs = enumerate(zip(self.leaves, gradients))
        left = {i: (leaf, gradient) for i, (leaf, gradient) in pairs if not (gradient is None or leaf is None)}
        if not left:
            return gradients
        roots, theirs = zip(*left.values())
        torch.autograd.backward(roots, theirs)
        return [None if i in left else gradient for i, gradient in enumerate(gradients)]


class Reach(NamedTuple):
    """Which leaves a backward pass comes to."""

    #: Whether it adds to the `.grad` of every leaf that it reaches.
    fills_every_leaf: bool = False
    #: What the engine is asked for instead, if anything, and the grad_setters whose leaves it then leaves out.
    inputs: tuple[GradientEdge, ...] = ()
    spared: Collection[GradSetter] = ()


Context.reach = Reach()
#: A node does not tell whether it has hooks, so this holds those of all nodes.
_node_hooks: weakref.WeakValueDictionary[int, _Hooks] = weakref.WeakValueDictionary()


def to_every_leaf(roots: Roots) -> Reach:
    """A pass that leaves out what it can. Hooks that C++ has put on a node, as DDP's are, cannot be seen."""
    whole = Reach(True)
    if not GradSetter.has_been_made or _may_have_node_hooks() or (dist.is_available() and dist.is_initialized()):
        return whole
    with tensors.without_torch_function():
        nodes = [root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots]
        seen, ends, grad_setters = set(nodes), [], set[GradSetter]()
        for node in nodes:
            if node is None or len(nodes) > _MOST_NODES:
                return whole
            following: list[Node]
            if isinstance(node, BackwardCFunction):
                grad_setter = getattr(
                    node, "grad_setter", None
                )  # another function may be a checkpoint, which forbids inputs
                if not (
                    isinstance(grad_setter, GradSetter)
                    and grad_setter.following
                    and all(map(_is_vacant, grad_setter.leaves))
                ):
                    return whole
                following = grad_setter.following
                grad_setters.add(grad_setter)
            elif not (following := autograd.following(node)):
                ends.append(GradientEdge(node, 0))
            nodes += [other for other in dict.fromkeys(following) if other not in seen]
            seen.update(following)
    return Reach(True, tuple(ends), grad_setters) if grad_setters else whole


def _is_vacant(leaf: torch.Tensor | None) -> bool:
    """Whether it still wants a gradient, has none, and has no hook."""
    if leaf is None:
        return True
    is_watched = leaf._backward_hooks or leaf._post_accumulate_grad_hooks
    return not is_watched and leaf.requires_grad and leaf.is_leaf and leaf.grad is None


def may_fill() -> bool:
    """Whether a leaf's node would do nothing but fill `.grad`, as far as that is the same for all leaves."""
    return context.reach.fills_every_leaf and not _may_have_node_hooks()


def fill(leaf: torch.Tensor, gradient: torch.Tensor) -> bool:
    """Says whether the leaf has taken a gradient that is laid out as it is, and whose memory nothing else has."""
    if has_taken := _is_vacant(leaf) and leaf.grad_dtype is gradient.dtype:
        leaf.grad = gradient
    return has_taken


def _may_have_node_hooks() -> bool:
    return not patches.NODE_HOOKS.is_applied or any(_node_hooks.values())


def note_node_hooks() -> None:
    def noting(register: _Register, hooks: _Hooks | None, hook: _Hook) -> tuple[_Hooks, RemovableHandle]:
        own, handle = register(hooks, hook)
        _node_hooks[id(own)] = own
        return own, handle

    patching.apply(patches.NODE_HOOKS, _register_hook=patching.around(noting))
