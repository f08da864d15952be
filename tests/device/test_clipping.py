"""Clipping a list that stays the same replays its norm."""

import math

import pytest
import torch
from support import DEV, noise
from torch.nn.utils import clip_grad_norm_

from torch_limber._src.runtime import pending


def weights(device, seed, count=20):
    made = [torch.zeros(3, 1 + i % 2).to(device).requires_grad_() for i in range(count)]
    for i, weight in enumerate(made):
        weight.grad = noise(*weight.shape, seed=seed + i).to(device)
    return made


@pytest.mark.parametrize("order", [2, math.inf])
def test_the_norm_and_the_gradients_are_the_cpus(order):
    for seed, count in enumerate([20, 20, 20, 18]):
        ours, theirs = weights(DEV, seed, count), weights("cpu", seed, count)
        got, want = (clip_grad_norm_(side, 0.5, order) for side in (ours, theirs))
        labels = [call.fragment.label for call in pending.current().tape.calls]
        assert ("a trace" in labels) == (seed in (1, 2))
        torch.testing.assert_close([got.cpu(), *(w.grad.cpu() for w in ours)], [want, *(w.grad for w in theirs)])


def test_a_norm_that_is_not_finite_still_raises():
    ours = weights(DEV, 0)
    ours[3].grad.fill_(math.nan)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(ours, 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("device", ["cpu", DEV])
@pytest.mark.parametrize("order", [torch.tensor(3.0), "3"])
def test_the_order_is_whatever_float_takes(order, device):
    want = clip_grad_norm_(weights("cpu", 0), 0.5, 3.0)
    torch.testing.assert_close(clip_grad_norm_(weights(device, 0), 0.5, order).cpu(), want)
