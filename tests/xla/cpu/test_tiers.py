"""Matrix products that skip their padded rows."""

import pytest
import torch
import torch.nn.functional as F
from support import DEV, counting, noise

import torch_limber
from torch_limber._src.ops import tiers
from torch_limber._src.runtime import capacity

pytestmark = pytest.mark.usefixtures("plain_and_poison")


@pytest.fixture(autouse=True)
def tiers_for_small_products(monkeypatch):
    monkeypatch.setattr(tiers, "_LEAST_PRODUCT", 0)
    monkeypatch.setattr(tiers, "_COPY", 0)
    monkeypatch.setattr(tiers, "is_for_cpu", lambda: True)
    monkeypatch.setattr(capacity, "CHEAP_AT_THE_BOUND", 0)
    torch_limber.reset_metrics()


def layer_and_gradients(x, device, keep=None):
    x, weight, bias = (t.to(device).requires_grad_() for t in (x.clone(), noise(7, 5, seed=1), noise(7, seed=2)))
    y = F.linear(x if keep is None else x[keep.to(device)], weight, bias)
    return [t.cpu() for t in (y.detach(), *torch.autograd.grad(y.sin().sum(), (x, weight, bias)))]


def has_tiers():
    return any(" conditional(" in program for program in torch_limber.explain().hlo())


def test_every_count_finds_a_tier_that_holds_it():
    x = noise(100, 5)
    for count in (10, 100):
        layer_and_gradients(x, DEV, torch.arange(100) < count)
    with counting() as counts:
        for count in range(101):
            keep = torch.arange(100).roll(count) < count
            got, want = (layer_and_gradients(x, device, keep) for device in (DEV, "cpu"))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert has_tiers()
    assert counts["compiles"] <= 2


def test_padding_between_the_rows_is_skipped_too():
    for sizes in [(3, 9), (7, 30), *((batch, length) for batch in (2, 5, 8) for length in (2, 11, 17, 32))]:
        got, want = (layer_and_gradients(noise(*sizes, 5), device) for device in (DEV, "cpu"))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert has_tiers()
