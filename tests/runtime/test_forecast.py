import contextlib

import pytest
import torch
from support import DEV, counting, noise

import torch_limber
from torch_limber._src import tuning


@pytest.fixture(autouse=True)
def even_for_small_programs(monkeypatch, debugging):
    debugging("")
    monkeypatch.setattr(tuning, "LONG_RUN", 0)


def deep(x, weight, factor=1.0):
    for _ in range(12):
        x = (x @ weight).tanh()
    return (x * factor).sum()


def executions_before_the_read(compute):
    before = torch_limber.metrics().executions
    result = compute()
    return torch_limber.metrics().executions - before, result.item()


def test_a_repeated_step_starts_before_it_is_read_and_runs_once():
    weight = noise(8, 8)
    on_device, early = weight.to(DEV), []
    torch_limber.reset_metrics()
    for step in range(10):
        x = noise(4 + step, 8, seed=step)
        started, got = executions_before_the_read(lambda x=x: deep(x.to(DEV), on_device))
        assert got == pytest.approx(deep(x, weight).item(), abs=1e-4)
        early.append(started)
    assert early[-4:] == [1] * 4 and torch_limber.metrics().executions == 10


@pytest.mark.parametrize("surprise", ["scalar", "operator", "weight", "order of uploads"])
def test_a_step_that_differs_late_gets_its_own_answer(surprise):
    def run(device):
        weight, last, results = noise(8, 8).to(device), noise(8).to(device), []
        for step in range(10):
            is_odd = step == 7
            x, a, b = (noise(4, 8, seed=3 * step + i).to(device) for i in range(3))
            a, b = (b, a) if is_odd and surprise == "order of uploads" else (a, b)
            total = deep(x, weight, 3.0 if is_odd and surprise == "scalar" else 1.0)
            total = total.cos() if is_odd and surprise == "operator" else total.sin()
            last = noise(8, seed=9).to(device) if is_odd and surprise == "weight" else last
            results.append((total + (a - 2 * b + last).sum()).item())
        return results

    assert run(DEV) == pytest.approx(run("cpu"), abs=1e-4)


def test_training_with_a_late_error_in_a_forecast_step_loses_nothing():
    def run(device):
        table = torch.nn.Embedding.from_pretrained(noise(5, 8), freeze=False).to(device)
        weight, optimizer = noise(8, 8).to(device), torch.optim.Adam(table.parameters(), lr=0.1)
        for step in range(10):
            try:
                loss = deep(table(torch.tensor([1, 9 if step == 7 else 2]).to(device)), weight * 0.2)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                loss.item()
            except IndexError:
                assert step == 7
        return table.weight.detach().cpu(), optimizer.state[table.weight]["step"]

    torch.testing.assert_close(run(DEV), run("cpu"), rtol=1e-3, atol=1e-4)


def test_a_loop_that_starts_again_is_forecast_at_once():
    weight, early = noise(8, 8).to(DEV), []
    for _ in range(4):
        deep(noise(4, 8).to(DEV).exp(), weight).item()
        early = [executions_before_the_read(lambda: deep(noise(4, 8).to(DEV), weight))[0] for _ in range(6)]
    assert early == [1] * 6


@pytest.mark.parametrize("upset", [None, "overflow", "error"])
def test_an_update_behind_the_gradients_counts_only_if_they_do(upset, cold):
    def run(device):
        torch.manual_seed(0)
        model, losses = torch.nn.Linear(256, 128).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(8):
            is_odd = step == 6
            x, keep = noise(8192, 256, seed=step), torch.arange(8192) < (4000 if is_odd and upset == "overflow" else 99)
            column = torch.tensor([200 if is_odd and upset == "error" else 3])
            with counting() as counts, contextlib.suppress(IndexError):
                loss = model(x.to(device)[keep.to(device)])[:, column.to(device)].square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            if device == DEV and step == 6:
                assert counts["executions"] == 2 if upset is None else counts["executions"] > 2
        return losses, model.weight.detach().cpu()

    torch.testing.assert_close(run(DEV), run("cpu"), rtol=1e-4, atol=1e-5)
