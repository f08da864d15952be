"""What is left of `with` blocks in a captured graph: calls that switch a mode on and off, with no `finally`.

A refusal or a late error in between would leave grad mode, autocast or a `torch.func` transform on for good.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .. import interrupts
from ..replay import Argument
from ..torch_internals import dynamo, tensors

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Switches:
    """A graph's calls that neither take nor give a tensor. They note their results in a new first argument."""

    def __init__(self, graph: Graph) -> None:
        self._calls: dict[Node, tuple[Any, Any, Any]] = {}
        for node in graph.nodes:
            given = [other for other in node.all_input_nodes if not isinstance(dynamo.example(other), _NUMBERS)]
            is_check = str(node.target).startswith("aten.") or "check" in getattr(node.target, "__name__", "")
            if (
                node.op == "call_function"
                and not (is_check or _has_result(node))
                and all(other in self._calls for other in given)
            ):
                self._calls[node] = node.target, node.args, node.kwargs
        with graph.inserting_before():
            done = graph.placeholder("switches_done")
        for node in self._calls:
            node.target, node.args = _noting(node), (done, *node.args)

    def around(self, forward: Callable[..., Sequence[Argument]], *args: Argument) -> Sequence[Argument]:
        """Calls the graph. If that raises, the remaining switches are still made, so all ends as it would have."""
        done: dict[Node, Any] = {}
        try:
            return forward(done, *args)
        finally:
            for node, (target, *given) in self._calls.items():
                if node not in done:
                    with interrupts.suppress(Exception):  # it is the one that raised
                        # Any size will do for a mode that is switched off again at once.
                        rest, keywords = map_arg(given, lambda other: done.get(other, 2))
                        done[node] = target(*rest, **keywords)


def _has_result(node: Node) -> bool:
    return any(isinstance(leaf, (torch.Tensor, *_NUMBERS)) for leaf in tensors.tree_leaves(dynamo.example(node)))


def _noting(node: Node) -> Callable[..., object]:
    target: Any = node.target

    def switch(done: dict[Node, object], *args: object, **kwargs: object) -> object:
        return done.setdefault(node, target(*args, **kwargs))

    return switch
