"""The norm of all gradients as a trace, so that clipping makes no tensor for each."""

import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from .. import tuning
from ..record.tensor import LimberTensor
from ..replay import Traced
from ..torch_internals.optimizers import around_total_norm

_FORM = operator.attrgetter("_form")
_latest: list[object] = []


def _total_norm(
    usual: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *others: object,
    **options: object,
) -> Tensor:
    """A list that keeps changing, as under LayerDrop, is not worth a recording each time."""
    global _latest
    is_long = tuning.on.clipping_replay and type(tensors) is list and len(tensors) >= tuning.LEAST_CLIPPED
    if is_long and set(map(type, tensors)) == {LimberTensor}:
        earlier, _latest = _latest, list(map(_FORM, tensors))
        if earlier == _latest and not (error_if_nonfinite or others or options):
            with torch.no_grad():
                return _traced(str(norm_type), foreach, *tensors)[0]  # type: ignore[return-value]
    return usual(tensors, norm_type, error_if_nonfinite, foreach, *others, **options)


around_total_norm(_total_norm)
_traced = Traced(lambda norm_type, foreach, *tensors: [get_total_norm(tensors, float(norm_type), False, foreach)])
