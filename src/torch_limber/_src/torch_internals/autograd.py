"""Autograd's own kernels."""

import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch.autograd.graph import GradientEdge, Node

from . import patches, patching
from .hooks import Parameters, Result, unseen_by_dynamo
from .operators import Kernel, Op

#: What a backward pass starts from.
Roots: TypeAlias = Sequence[torch.Tensor | GradientEdge]
Wrapper = TypeVar("Wrapper", bound=torch.Tensor)

MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"

_aten = torch.library.Library("aten", "IMPL")
_saved_tensor_hooks, _as_subclass = torch._C._autograd._top_saved_tensors_default_hooks, torch.Tensor.as_subclass
_ONLY_KEEPING = ("torch.utils.checkpoint", f"{__name__.partition('.')[0]}.")
_PYTHON = torch._C.DispatchKeySet(torch._C.DispatchKey.Python).add(torch._C.DispatchKey.PythonTLSSnapshot)
_PYTHON_AND_VIEWS = _PYTHON.add(torch._C.DispatchKey.ADInplaceOrView)


def intercept(op: Op, kernel: Kernel) -> Kernel:
    """Puts a kernel in place of the one that attaches `op`'s derivative, and returns that one.

    What it returns is for a call on limber's own class, with no mode or transform on.
    """
    key = torch._C.DispatchKey.AutogradPrivateUse1
    original, keys = torch.library.get_kernel(op, key), _PYTHON.add(key).add(torch._C.DispatchKey.PrivateUse1)
    _aten.impl(op, kernel, key.name)
    return functools.partial(original.call_boxed, keys.remove(torch._C.DispatchKey.PythonTLSSnapshot))


def autograd_kernel(op: Op) -> Kernel:
    """The kernel in which PyTorch attaches its derivative formula."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.Autograd)


def is_transforming() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def is_saving_watched() -> bool:
    """Whether a hook of the user's is shown what autograd saves. A checkpoint's and limber's own only keep it."""
    hooks = _saved_tensor_hooks(True)
    return hooks is not None and not only_keeps(hooks[0])


def only_keeps(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_ONLY_KEEPING)


def bare_alias(tensor: Wrapper, shares_version: bool) -> Wrapper:
    """An alias that passes its gradient on, made with no dispatch to Python. It lacks the tensor's Python state."""
    with torch._C._ExcludeDispatchKeyGuard(_PYTHON if shares_version else _PYTHON_AND_VIEWS):
        return _as_subclass(tensor, type(tensor))


def next_number() -> int:
    """Autograd numbers a thread's nodes as it makes them."""
    return torch._C._autograd._get_sequence_nr()


def following(node: Node) -> list[Node]:
    return [other for other, _ in node.next_functions if other]


def reached(starts: Iterable[Node | None]) -> list[Node]:
    """These nodes and all that they lead to, each once."""
    nodes = list(dict.fromkeys(filter(None, starts)))
    seen = set(nodes)
    for node in nodes:
        new = [other for other in dict.fromkeys(following(node)) if other not in seen]
        seen.update(new)
        nodes += new
    return nodes


def in_order(starts: Sequence[Node]) -> list[Node]:
    """The same nodes as the engine runs them: of those that have all their gradients, the one that was made last."""
    waiting = collections.Counter(itertools.chain(starts, *map(following, reached(starts))))
    order: list[Node] = []
    ready: list[tuple[int, int, Node]] = []
    arriving, ties = starts, itertools.count()
    while True:
        for node in arriving:
            waiting[node] -= 1
            if not waiting[node]:
                heapq.heappush(ready, (-node._sequence_nr(), next(ties), node))
        if not ready:
            return order
        order.append(heapq.heappop(ready)[2])
        arriving = following(order[-1])


def numbered_nodes(roots: Roots) -> dict[int, Node]:
    """The graph behind some results, but for the nodes that hand a leaf its gradient. Those have no number."""
    nodes = reached(root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots)
    return {node._sequence_nr(): node for node in nodes if node.next_functions}


def without_grad(function: Callable[[], Result]) -> Result:
    """`torch.no_grad` turns grad mode on again with Python code, which Ctrl-C could skip."""
    was_enabled = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)
        return function()
    finally:
        torch._C._set_grad_enabled(was_enabled)


def keep_grad_mode_across_steps() -> None:
    """An optimizer turns grad mode on again with Python code. A signal there would leave it off for good."""

    def keeping(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(step)
        def kept(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            was_enabled = torch.is_grad_enabled()
            try:
                return step(*args, **kwargs)
            except BaseException:
                torch._C._set_grad_enabled(was_enabled)
                raise

        return unseen_by_dynamo(kept)

    patching.apply(patches.STEP, profile_hook_step=patching.around(lambda hook, step: hook(keeping(step))))
