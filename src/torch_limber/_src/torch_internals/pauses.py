"""The Python that a backward pass calls between its formulas: hooks and custom functions, called as the engine would.

Note [Pauses]
A replayed pass knows its hooks from the start, and the engine looks for them as it goes. So a line whose pass has added
or removed a hook stays with the engine. If that first happens in a replay, and might matter, the replay raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
import wrapt
from torch import Tensor
from torch.autograd.graph import Node

from ..threads import context
from . import autograd, patches, patching
from .hooks import unless_compiled

#: Any of them may be undefined.
Gradients: TypeAlias = Sequence[Tensor | None]

_CHANGED = (
    "A hook was added or removed in the middle of a backward pass that limber was replaying, and the gradients are not "
    "complete. Do the step again: this line's passes are no longer replayed."
)


_without_zeros: weakref.WeakSet[Node] = weakref.WeakSet()


def tensor_hook(hook: Callable[[Tensor | None], object], gradient: Tensor | None) -> Gradients:
    new = hook(gradient)
    if new is None or new is gradient:
        return [gradient]
    if gradient is None:
        raise RuntimeError("can't replace a None gradient with a non-None value")
    if not isinstance(new, Tensor):
        raise TypeError(f"expected Variable, but hook returned '{type(new).__name__}'")
    if (new.dtype, new.device) != (gradient.dtype, gradient.device) or new.shape != gradient.shape:
        raise RuntimeError(f"hook '{getattr(hook, '__name__', hook)}' has changed the type or the size of value")
    return [new]


def leaf_hook(hook: Callable[[Tensor], object], leaf: Tensor) -> Gradients:
    if hook(leaf) is not None:
        raise RuntimeError("Tensor post accumulate grad hooks should return None.")
    return []


def unpack(hook: Callable[[object], Tensor], packed: object) -> Gradients:
    if not isinstance(tensor := hook(packed), Tensor):
        raise TypeError(f"Output of saved tensor unpack_hook expected to be a Tensor but got {type(tensor).__name__}")
    return [tensor]


class _Context(wrapt.ObjectProxy):
    """A custom function's node, which has let go of its tensors."""

    _self_saved: tuple[Tensor | None, ...]
    saved_tensors = saved_variables = property(lambda self: self._self_saved)
    input_grad_buffers = property(lambda self: (None,) * len(self.needs_input_grad))


def custom(node: Any, are_tensors: Sequence[bool], saved: Gradients, gradients: Gradients) -> Gradients:
    ctx = _Context(node)
    ctx._self_saved = tuple(saved)
    if node not in _without_zeros and any(gradient is None for gradient in gradients):
        zeros = (torch.zeros(like.shape, dtype=like.dtype, device=like.device) for like in node._input_metadata)
        gradients = [zero if gradient is None else gradient for gradient, zero in zip(gradients, zeros)]
    returned = type(node).apply(ctx, *gradients)
    results, count = returned if isinstance(returned, tuple) else (returned,), len(are_tensors)
    if len(results) < count or any(extra is not None for extra in results[count:]):
        counts = f"expected {count}, got {len(results)}"
        raise RuntimeError(f"function {node.name()} returned an incorrect number of gradients ({counts})")
    for place, (result, is_tensor) in enumerate(zip(results, are_tensors), 1):
        if result is not None and not is_tensor:
            why = "but the corresponding forward input was not a Variable"
            raise RuntimeError(f"function {node.name()} returned a gradient different than None at {place}, {why}")
        if not (result is None or isinstance(result, Tensor)):
            raise TypeError(f"expected Variable or None (got {type(result).__name__})")
    return results


ALL = tensor_hook, leaf_hook, unpack, custom


def checked(pause: Callable[..., Gradients], arguments: Sequence[object], to_come: Collection[object]) -> Gradients:
    """Calls one of `ALL`: see Note [Pauses]."""
    added, context.hooks_gone = context.hooks_added, []
    try:
        results = pause(*arguments)
        if context.hooks_added != added or any(hook is other for hook in context.hooks_gone for other in to_come):
            raise RuntimeError(_CHANGED)
        return results
    finally:
        context.hooks_gone = None


class _Carrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, job: Callable[[], object]) -> Tensor:
        ctx.job = job
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, _gradient: Tensor) -> tuple[None, None]:
        vars(ctx).pop("job")()
        return None, None


def carrying(job: Callable[[], object], starts: Sequence[Node]) -> Tensor:
    """A root whose pass does a job. Its hooks are then inside the engine, and may queue callbacks there."""

    def standing_in() -> None:
        try:
            context.first_nodes = starts
            job()
        finally:
            context.first_nodes = ()

    with torch.enable_grad():
        return _Carrier.apply(torch.zeros((), device="cpu", requires_grad=True), standing_in)


def _will_run(ask: Callable[[Node], bool], node: Node) -> bool:
    return ask(node) or node in autograd.reached(context.first_nodes)


def _add(make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    make(*args, **kwargs)
    context.hooks_added += 1


def _remove(remove: Callable[[Any], None], handle: Any) -> None:
    if context.hooks_gone is not None:
        context.hooks_gone.append((handle.hooks_dict_ref() or {}).get(handle.id, handle))
    context.hooks_removed += 1
    remove(handle)


def _set_zeros(set_them: Callable[[Any, bool], None], ctx: Any, value: bool) -> None:
    set_them(ctx, value)
    (_without_zeros.discard if value else _without_zeros.add)(ctx)


patching.apply(
    patches.PAUSES,
    __init__=unless_compiled(_add),
    remove=unless_compiled(_remove),
    set_materialize_grads=unless_compiled(_set_zeros),
    _will_engine_execute_node=patching.around(_will_run),
)
