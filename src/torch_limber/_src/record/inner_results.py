"""A result of a trace from which others of its results were computed, as a loss is from the logits.

To autograd a replay is one node, so such a result would never see the gradient that comes by way of the others. What
asks for its gradient is therefore held here, and handed on when the function is called again in the backward pass.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from ..torch_internals import engine, tensors

Hook = Callable[[torch.Tensor], torch.Tensor | None]


class InnerResult:
    def __init__(self, probe: torch.Tensor) -> None:
        #: A leaf like the result, and an input of the node, to which the backward pass gives the result's gradient.
        self.probe = probe
        self.is_probed = False
        self._hooks: collections.OrderedDict[int, Hook] = collections.OrderedDict()
        self._retainer: Callable[[], torch.Tensor | None] = type(None)
        self._has_grad = False  # to look at the `.grad` of a result that has none is to be warned

    @staticmethod
    def of(tensor: torch.Tensor) -> InnerResult | None:
        with tensors.without_torch_function():
            return getattr(tensor.grad_fn, "inner", {}).get(tensor.output_nr)

    @property
    def is_observed(self) -> bool:
        return self.is_probed or bool(self._hooks) or self._retainer() is not None

    def register_hook(self, hook: Hook) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def retain_grad(self, tensor: torch.Tensor) -> None:
        self._retainer = weakref.ref(tensor)

    def hand_to(self, twin: torch.Tensor) -> None:
        for hook in (*self._hooks.values(), self._retain):
            twin.register_hook(hook)

    def _retain(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and (tensor := self._retainer()) is not None:
            tensor.grad = gradient + tensor.grad if self._has_grad and tensor.grad is not None else gradient.clone()
            self._has_grad = True


def _probed(inputs: Sequence[torch.Tensor], accumulates: bool) -> tuple[torch.Tensor, ...]:
    """The tensors that a backward pass is asked about, with a probe for each inner result."""
    found = []
    for tensor in inputs:
        if inner := InnerResult.of(tensor) if isinstance(tensor, torch.Tensor) else None:
            inner.is_probed = True
            if accumulates:
                inner.retain_grad(tensor)
        found.append(inner.probe if inner else tensor)
    return tuple(found)


engine.rewriting_inputs.append(_probed)
