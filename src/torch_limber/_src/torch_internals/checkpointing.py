"""Activation checkpointing."""

from collections.abc import Callable
from typing import Any

from torch.utils import checkpoint


def before_recomputation(callback: Callable[[], None]) -> None:
    """Calls back just before a checkpointed function runs again, in the reentrant form and in the other."""
    enter, backward = checkpoint._recomputation_hook.__enter__, checkpoint.CheckpointFunction.backward

    def entering(hook: Any) -> Any:
        callback()
        return enter(hook)

    def reentering(context: Any, *gradients: Any) -> Any:
        callback()
        return backward(context, *gradients)

    checkpoint._recomputation_hook.__enter__ = entering  # type: ignore[method-assign]
    checkpoint.CheckpointFunction.backward = staticmethod(reentering)  # type: ignore[method-assign]
