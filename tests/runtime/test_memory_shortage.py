"""After memory has run out, a smaller batch fits, and so does one for which only the padding was too much."""

import jax
import pytest
import torch
from support import DEV, noise
from torch import nn

from torch_limber._src import debug
from torch_limber._src.xla.program import Program


@pytest.fixture(params=["program", "pieces"])
def limit(request, cold, monkeypatch):
    """Gives the device room for no result with more than so many rows."""
    monkeypatch.setattr(debug, "unit", request.param)
    start, most = Program.start, [float("inf")]

    def starting(program, arguments):
        if any(program.plan.output(slot).shape[:1] > (most[0],) for slot in program.plan.outputs):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return start(program, arguments)

    monkeypatch.setattr(Program, "start", starting)
    return lambda rows: most.__setitem__(0, rows)


@pytest.mark.parametrize("unit", ["program", "pieces"])
def test_a_batch_is_halved_until_it_fits(unit, cold, monkeypatch):
    monkeypatch.setattr(debug, "unit", unit)
    weight, fitted = torch.ones(3, device=DEV), []
    for rows in (2**43, 2**42, 4, 5):
        try:
            weight += torch.rand(rows, device=DEV).sort().values[:3].lt(2)
            fitted.append((rows, weight.sum().item()))
        except torch.OutOfMemoryError as error:
            assert "out of memory" in str(error)
    assert fitted == [(4, 6), (5, 9)]


def test_a_size_whose_padding_does_not_fit_runs_without(limit):
    limit(70)
    for rows in (60, 67, 70, 69, 12):
        assert torch.equal((noise(rows).to(DEV) * 2).cpu(), noise(rows) * 2)
    with pytest.raises(torch.OutOfMemoryError):
        (noise(71).to(DEV) * 2).cpu()
    for rows in (70, 68, 66, 65):
        assert torch.equal((noise(rows).to(DEV) * 2).cpu(), noise(rows) * 2)
    limit(1000)
    assert torch.equal((noise(300).to(DEV) * 2).cpu(), noise(300) * 2)


def test_a_count_whose_padding_does_not_fit_runs_without(limit):
    limit(50)
    x = noise(100)

    def select(count):
        return x.to(DEV)[(torch.arange(100) < count).to(DEV)].cpu()

    assert torch.equal(select(48), x[:48])
    with pytest.raises(torch.OutOfMemoryError):
        select(90)
    for count in (3, 50, 49):
        assert torch.equal(select(count), x[:count])


def test_an_update_that_does_not_fit_is_taken_back_whole(limit):
    def train(device, shortages):
        weights = [nn.Parameter(noise(rows).to(device)) for rows in (4, 64)]
        optimizer = torch.optim.NAdam(weights, foreach=False)
        for weight in weights:
            weight.grad = noise(len(weight), seed=1).to(device)
        for _ in range(shortages):
            limit(32)
            with pytest.raises(torch.OutOfMemoryError, match="took back 1 optimizer step "):
                optimizer.step()
            limit(64)
        optimizer.step()
        return [weight.detach().cpu() for weight in weights]

    torch.testing.assert_close(train(DEV, 1), train("cpu", 0))
