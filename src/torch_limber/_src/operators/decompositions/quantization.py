"""The fused observer of quantization-aware training. Its switches are tensors, and are not read."""

import math

import torch
from torch import Tensor

from ...record.dispatch import handles
from ...torch_internals.symbolic import check

aten = torch.ops.aten
#: A smaller scale would not survive a conversion to float16.
_LEAST_SCALE = 6.1e-5


def _parameters(low: Tensor, high: Tensor, least: int, most: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that map a range onto the integers from `least` to `most`."""
    levels, is_centred = most - least, (low < 0) & (high > 0) & is_symmetric
    below, above = -(levels // 2 + 1), levels // 2
    step = torch.maximum((low / below).abs(), (high / above).abs()).double()
    low = torch.where(is_centred, (step * below).float(), low).clamp(max=0)
    high = torch.where(is_centred, (step * above).float(), high).clamp(min=0)
    scale = ((high.double() - low) / levels).float()
    scale = torch.where(scale.reciprocal().isinf(), 0.1, scale)
    stretched = torch.where(high == 0, torch.where(low == 0, 0, -_LEAST_SCALE * levels), low * (_LEAST_SCALE / scale))
    low, scale = torch.where(scale < _LEAST_SCALE, stretched, low), scale.clamp(min=_LEAST_SCALE)
    zero = torch.where(is_centred, (least + most) // 2 + 1, least - low.double() / scale)
    return scale, zero.round().clamp(least, most).int()


@handles(aten._fused_moving_avg_obs_fq_helper.default)
def _observe_and_quantize(
    x: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Also gives where `x` lies within the range, and so has a gradient."""
    check(ch_axis < x.dim(), RuntimeError, "Error in fused_moving_avg_obs_fake_quant_cpu: ch_axis must be < self.dim()")
    rows = x.movedim(ch_axis, 0).reshape(x.shape[ch_axis], -1) if per_row_fake_quant else x.reshape(1, -1)
    if per_row_fake_quant and running_min.numel() == 0:
        for state, start in ((running_min, math.inf), (running_max, -math.inf), (scale, 1), (zero_point, 0)):
            state.resize_(rows.shape[0]).fill_(start)
    is_observing, is_quantizing = (switch.reshape(()) != 0 for switch in (observer_on, fake_quant_on))
    for state, seen in zip((running_min, running_max), rows.aminmax(dim=1)):
        seen = seen.view_as(state).float()
        moved = torch.where(state.isinf(), seen, state + averaging_const * (seen - state))
        state.copy_(torch.where(is_observing, moved, state))
    chosen = _parameters(running_min, running_max, quant_min, quant_max, symmetric_quant)
    for state, new in zip((scale, zero_point), chosen):
        state.copy_(torch.where(is_quantizing, new.view_as(state), state))
    sizes = [-1 if per_row_fake_quant and axis == ch_axis % x.dim() else 1 for axis in range(x.dim())]
    step, zero = scale.view(sizes), zero_point.view(sizes)
    level = (x * step.reciprocal()).round() + zero
    quantized = ((level.clamp(quant_min, quant_max) - zero) * step).to(x.dtype)
    return torch.where(is_quantizing, quantized, x), (level >= quant_min) & (level <= quant_max) | ~is_quantizing
