"""The norm of all gradients as a trace."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ..replay.lists import Listwise
from ..torch_internals.optimizers import around_total_norm

_replayed = Listwise(lambda tensors, order, foreach: get_total_norm(tensors, float(order), False, foreach))


def _total_norm(
    usual: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *others: object,
    **options: object,
) -> Any:
    if error_if_nonfinite or others or options or type(tensors) is not list:
        return usual(tensors, norm_type, error_if_nonfinite, foreach, *others, **options)
    with torch.no_grad():
        return _replayed(tensors, order=str(float(norm_type)), foreach=foreach)


around_total_norm(_total_norm)
