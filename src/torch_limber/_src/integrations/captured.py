"""A graph that Dynamo has captured, as a pure function that can be traced, and whose calls keep the user's lines."""

from __future__ import annotations

import copy
import functools
import operator
import re
from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule, Node

from .. import sites
from ..record.naming import NAME
from ..replay import Argument, Traced
from ..torch_internals import dynamo, symbolic
from .switches import Switches

aten = torch.ops.aten
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
#: The functions of linear algebra that wait for the device. Dynamo would move them out of their `try`.
_WAITING = {
    *("cholesky", "cholesky_inverse", "inv", "inverse", "solve", "tensorinv", "tensorsolve", "lu_factor", "ldl_factor"),
    *("eig", "eigvals", "eigh", "eigvalsh", "svd", "svdvals", "pinv", "pinverse", "matrix_rank", "cond", "lstsq"),
}


class Captured:
    def __init__(self, module: GraphModule) -> None:
        module = GraphModule(module, copy.deepcopy(module.graph))  # Dynamo goes on using its own
        graphs = [part for part in module.modules() if isinstance(part, GraphModule)]
        for node in (node for part in graphs for node in part.graph.nodes):
            if node.op == "call_module" or (node.op == "call_function" and not dynamo.is_operator(node.target)):
                name = getattr(node.target, "__name__", node.target)
                raise dynamo.Declined(f"it calls {name}, which has to run each time")
            if str(node.target).startswith("aten.shallow_copy_data_"):
                raise dynamo.Declined("it assigns to a tensor's .data")
            if _may_raise_at_the_call(node):
                raise dynamo.Declined(f"it calls {node.name}, whose error an `except` around it has to catch")
            # Dynamo skips a custom function's backward there, and forward mode's level belongs to the whole process.
            if dynamo.starts_differentiating(node.target):
                raise dynamo.Declined("it takes a derivative with torch.func, or in forward mode")
        #: Arguments that are worked out before each call, from the one at some position.
        self._ahead: list[tuple[int, Callable[[torch.Tensor], Argument]]] = []
        self._dropped: list[int] = []
        self._hoist(module)
        self._held = _lift(module)
        switches = Switches(module.graph)
        for part in graphs:
            for node in part.graph.nodes:
                _locate(node)
            part.recompile()
        self._traced = Traced(functools.partial(switches.around, module.forward))

    def __call__(self, *args: Argument) -> Sequence[Argument]:
        if self._dropped:
            ready = [work_out(args[place]) for place, work_out in self._ahead]  # type: ignore[arg-type]
            args = (*[arg for place, arg in enumerate(args) if place not in self._dropped], *ready)
        return self._traced(*args, *self._held)

    def _hoist(self, module: GraphModule) -> None:
        """Takes out the upload of a CPU tensor, and the `item` by which Dynamo passes a float that changes.

        If anything else is done with any CPU tensor, it may be a write through an alias, and all stay where they are.
        """
        inputs = module.graph.find_nodes(op="placeholder")
        on_host = [node for node in (*inputs, *module.graph.find_nodes(op="get_attr")) if _is_on_host(node)]
        if not all(node in inputs and _is_only_moved(node) for node in on_host):
            return
        self._dropped = list(map(inputs.index, on_host))
        for place in self._dropped:
            for user in list(inputs[place].users):
                self._ahead.append((place, operator.methodcaller(str(user.target), *user.args[1:], **user.kwargs)))
                _make_input(user)
            module.graph.erase_node(inputs[place])


def _is_on_host(node: Node) -> bool:
    given = dynamo.example(node)
    return isinstance(given, torch.Tensor) and given.device.type != NAME


def _is_only_moved(node: Node) -> bool:
    return not dynamo.example(node).requires_grad and all(map(_leaves_host, node.users))  # type: ignore[attr-defined]


def _leaves_host(node: Node) -> bool:
    result = dynamo.example(node)
    is_upload = node.target == "to" and isinstance(result, torch.Tensor) and result.device.type == NAME
    return node.op == "call_method" and len(node.all_input_nodes) == 1 and (is_upload or node.target == "item")


def _may_raise_at_the_call(node: Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    name = getattr(node.target, "__name__", str(node.target)).removeprefix("linalg_").partition(".")[0]
    if name == "matrix_power":
        power = node.kwargs.get("n", node.args[-1] if node.args else None)
        return not (isinstance(power, int) and power >= 0)
    return name in _WAITING or bool(node.kwargs.get("check_errors"))


def _lift(module: GraphModule) -> list[torch.Tensor]:
    """Makes arguments of the tensors that the graph holds itself."""
    held = []
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := operator.attrgetter(str(node.target))(module), torch.Tensor):
            held.append(tensor)
            _make_input(node)
    return held


def _make_input(node: Node) -> None:
    graph = node.graph
    with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
        node.replace_all_uses_with(graph.placeholder(f"given_{node.name}"))
    graph.erase_node(node)


def _check(condition: bool | torch.SymBool, message: str) -> None:
    symbolic.check(condition, RuntimeError, message)


def _locate(node: Node) -> None:
    """Has a node called from a frame at the user's line, which is where errors and `explain` look."""
    if node.target is aten._assert_scalar.default:
        node.target = _check
    frames = [frame for frame in _FRAME.findall(node.stack_trace or "") if not sites.is_library(frame[0])]
    if frames and node.op in ("call_function", "call_method"):
        target, (file, line, name) = node.target, frames[-1]
        if isinstance(target, str):
            call = lambda x, /, *args, **kwargs: getattr(x, target)(*args, **kwargs)  # noqa: E731
        else:
            call = lambda *args, **kwargs: target(*args, **kwargs)  # noqa: E731
        call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=int(line), co_name=name)
        call.__module__, call.__name__, call.__qualname__ = "at", node.name, node.name
        node.op, node.target = "call_function", call
