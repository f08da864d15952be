"""The functions in which PyTorch's optimizers update their lists, and in which it clips their gradients."""

import functools
import importlib
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch.nn.utils import clip_grad

Parameters = ParamSpec("Parameters")


def before_foreach(name: str, update: Callable[Parameters, bool]) -> None:
    """Offers `update` each call of an optimizer's `foreach` implementation. If it says False, PyTorch's own runs."""
    module, attribute = importlib.import_module(f"torch.optim.{name}"), f"_multi_tensor_{name}"
    original = getattr(module, attribute)

    @functools.wraps(original)
    def implementation(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        if not update(*args, **kwargs):
            original(*args, **kwargs)

    vars(implementation)["_torchdynamo_inline"] = original  # Dynamo captures this in the wrapper's place
    setattr(module, attribute, implementation)


def around_total_norm(norm: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Puts a function in place of the one that gradient clipping finds its norm with, and returns that one."""
    original = clip_grad._get_total_norm
    vars(norm)["_torchdynamo_inline"] = original
    clip_grad._get_total_norm = norm
    return original


def make_state(optimizer: torch.optim.Optimizer) -> None:
    """Has Adam make the zeros that its first step would. Any other optimizer is left alone."""
    for group in optimizer.param_groups if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) else ():
        optimizer._init_group(group, [], [], [], [], [], [])  # type: ignore[attr-defined]


def count_step(counters: list[torch.Tensor]) -> None:
    """Adds 1 to counters on the CPU. A bare number would be made into a tensor for each."""
    torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1.0)
