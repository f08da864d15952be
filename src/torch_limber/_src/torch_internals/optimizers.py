"""The functions in which PyTorch's optimizers update their lists, and in which it clips their gradients."""

from collections.abc import Callable
from typing import Any

import torch

from . import patches, patching
from .operators import Kernel

patching.apply(patches.ADAM_STATE)


def _unless_compiled(wrapper: Kernel) -> patching.Change:
    """As `patching.around`, but Dynamo captures the original in the wrapper's place."""

    def change(original: Kernel) -> Kernel:
        new = patching.around(wrapper)(original)
        new.__dict__["_torchdynamo_inline"] = original
        return new

    return change


def before_foreach(adam: Callable[..., bool], sgd: Callable[..., bool]) -> None:
    """Offers these each call of their optimizer's `foreach` implementation. If one says False, PyTorch's own runs."""

    def offering(update: Callable[..., bool]) -> patching.Change:
        def offer(original: Kernel, *args: Any, **kwargs: Any) -> None:
            if not update(*args, **kwargs):
                original(*args, **kwargs)

        return _unless_compiled(offer)

    patching.apply(patches.ADAM, _multi_tensor_adam=offering(adam))
    patching.apply(patches.SGD, _multi_tensor_sgd=offering(sgd))


def around_total_norm(norm: Callable[..., torch.Tensor]) -> None:
    """Has gradient clipping find its norm with a function, which is given PyTorch's own first."""
    patching.apply(patches.TOTAL_NORM, _get_total_norm=_unless_compiled(norm))


def make_state(optimizer: torch.optim.Optimizer) -> None:
    """Has Adam make the zeros that its first step would. Any other optimizer is left alone."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and patches.ADAM_STATE.is_applied
    for group in optimizer.param_groups if is_adam else ():
        optimizer._init_group(group, [], [], [], [], [], [])  # type: ignore[attr-defined]


def count_step(counters: list[torch.Tensor]) -> None:
    """Adds 1 to counters on the CPU. A bare number would be made into a tensor for each."""
    torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1.0)
