"""Python waits for the device only where it has to, and each such wait is counted."""

import pytest
import torch
from support import DEV, counting, noise
from torch import nn
from torch.nn import functional

import torch_limber
from torch_limber._src import tuning
from torch_limber._src.runtime import report


def test_a_size_that_is_needed_after_an_automatic_cut_counts_as_read(monkeypatch):
    monkeypatch.setattr(tuning, "SOFT_CALLS", 32)
    x = (torch.arange(8.0).to(DEV) + 1).relu()
    torch_limber.sync()
    with counting() as counts, torch_limber.strict():
        kept = x[x > 6]
        for _ in range(50):
            kept = kept + 1
    assert counts["size_reads"] == 1 and kept.tolist() == [57, 58]


def train(device, loss_of, steps, reads=False):
    """Gives the weights, the steps that raised, and for each step whether it waited for its gradients."""
    torch.manual_seed(0)
    model, raised, waited = nn.Linear(256, 64).to(device), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        before = report.log.totals["wait"]
        optimizer.zero_grad()
        try:
            loss_of(model(noise(16, 256, seed=step).to(device)), step).backward()
            optimizer.step()
        except IndexError:
            raised.append(step)
        if reads:
            model.bias.sum().item()
        waited.append(report.log.totals["wait"] > before)
    return model.weight.detach().cpu(), raised, waited


def test_a_step_with_no_check_ahead_of_it_does_not_wait(cold):
    assert not any(train(DEV, lambda y, _: y.square().sum(), 8)[2][5:])


@pytest.mark.parametrize("reads", [False, True], ids=["never reading", "reading"])
def test_a_step_with_a_check_raises_before_it_returns(reads, cold):
    def loss_of(y, step):
        return functional.cross_entropy(y, torch.full((16,), 64 if step == 9 else step).to(y.device))

    (got, raised, _), (want, _, _) = (train(device, loss_of, 12, reads) for device in (DEV, "cpu"))
    torch.testing.assert_close(got, want)
    assert raised == [9]
