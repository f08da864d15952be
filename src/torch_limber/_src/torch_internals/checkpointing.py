"""Activation checkpointing."""

from collections.abc import Callable

from . import patches, patching
from .hooks import Parameters, Result


def before_recomputation(callback: Callable[[], None]) -> None:
    """Calls back just before a checkpointed function runs again, in the reentrant form and in the other."""

    @patching.around
    def calling_back(
        original: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        callback()
        return original(*args, **kwargs)

    patching.apply(patches.CHECKPOINTS, __enter__=calling_back, backward=calling_back)
