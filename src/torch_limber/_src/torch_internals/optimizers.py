"""The functions in which PyTorch's optimizers update their lists."""

import functools
import importlib
from collections.abc import Callable
from typing import ParamSpec

import torch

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


def count_step(counters: list[torch.Tensor]) -> None:
    """Adds 1 to counters on the CPU. A bare number would be made into a tensor for each."""
    torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1.0)
