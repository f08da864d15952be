"""`torch.compile` steps aside for code that uses this device, whose operators are compiled anyway.

Code that stays on other devices is compiled as ever.
"""

import os
from typing import Any

import torch

from .. import sites
from ..record.naming import NAME
from ..record.tensor import LimberTensor
from ..torch_internals import dynamo

_PACKAGE = os.path.dirname(sites.__file__) + os.sep


def _is_ours(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return isinstance(item, LimberTensor) or item.device.type == NAME
    return isinstance(item, torch.device) and item.type == NAME


def _holds_ours(item: Any, depth: int = 3) -> bool:
    """A quick look, made at each call. What it misses is found by tracing, once."""
    if isinstance(item, torch.nn.Module):
        return "_modules" in vars(item) and _is_ours(next(torch.nn.Module.parameters(item), None))
    if type(item) in (list, tuple, dict):
        parts = item.values() if type(item) is dict else item
        return depth > 0 and any(_holds_ours(part, depth - 1) for part, _ in zip(parts, range(16)))
    return _is_ours(item)


def register() -> None:
    dynamo.step_aside(_PACKAGE, _holds_ours, _is_ours)
