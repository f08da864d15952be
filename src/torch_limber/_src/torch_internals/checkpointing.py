"""Activation checkpointing."""

from collections.abc import Callable

import torch
from torch.utils import checkpoint


def before_recomputation(callback: Callable[[], None]) -> None:
    """Calls back just before a checkpointed function runs again, in the reentrant form and in the other."""
    enter, backward = checkpoint._recomputation_hook.__enter__, checkpoint.CheckpointFunction.backward

    def entering(self: torch.autograd.graph.saved_tensors_hooks) -> None:
        callback()
        return enter(self)

    def reentering(
        context: torch.autograd.function.FunctionCtx, *gradients: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        callback()
        return backward(context, *gradients)

    checkpoint._recomputation_hook.__enter__ = entering  # type: ignore[method-assign]
    checkpoint.CheckpointFunction.backward = staticmethod(reentering)  # type: ignore[method-assign]
