"""A few rules are written in a special way for XLA's CPU back end. This runs the way that a GPU gets."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, noise

from torch_limber._src.xla import backend
from torch_limber._src.xla.accelerators import Gpu

pytestmark = pytest.mark.one_in(2)


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, plain_and_poison, cold):
    monkeypatch.setattr(backend, "_TARGETS", {"cpu": Gpu()})


@pytest.mark.parametrize("threshold", [0, -9, 9])
def test_masks(threshold):
    assert_like_cpu(lambda x: (x[x > threshold], (x > threshold).nonzero()), noise(40, 7), grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_sorting(dtype):
    assert_like_cpu(lambda x: (x.sort(stable=True), x.unique()), (9 * noise(1500)).round().to(dtype), dynamic=0)


@pytest.mark.parametrize("rows", [2, 60])
def test_products(rows):
    assert_like_cpu(F.linear, noise(rows, 9).double(), noise(12, 9, seed=1).double(), noise(12).double(), grad=True)


def test_convolution():
    assert_like_cpu(F.conv2d, noise(2, 3, 26, 5).double(), noise(4, 3, 3, 3, seed=1).double(), grad=True)


@pytest.mark.parametrize("ends", [[3, 3, 20, 21], [0, 0, 0, 24], [6, 12, 18, 24], [0] * 30 + [1, 2]], ids=str)
def test_experts(ends):
    def experts(x, weights, ends):
        if x.device.type != "cpu":
            return F.grouped_mm(x, weights, offs=ends)
        parts = [part @ weight for part, weight in zip(x.tensor_split(ends.long()), weights)]
        return torch.cat([*parts, x[ends[-1] :] * 0])

    assert_like_cpu(experts, noise(24, 8), noise(len(ends), 8, 8, seed=1), torch.tensor(ends).int(), grad=True)


def test_quotients_and_roots():
    assert_like_cpu(lambda x: (x / x.flip(0), x / 49, x.reciprocal()), noise(300), rtol=0, atol=0)
