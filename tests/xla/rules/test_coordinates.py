"""The positions that a mask keeps are not checked again as an index, unless they can be out of range."""

import pytest
import torch
from support import DEV, assert_like_cpu, noise

import torch_limber


def routed(x):
    rows, columns = torch.where(x[:, :2] > 0)
    return x.index_add(0, rows, x[rows] * x[rows, columns, None])


USES = [routed, lambda x: x[x[:, 0] > 0], lambda x: x.index_select(0, (x[:, 0] > 0).nonzero().squeeze(1))]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dynamic", [None, 0])
def test_they_index_as_on_the_cpu(plain_and_poison, use, dynamic):
    assert_like_cpu(use, noise(7, 3), dynamic=dynamic, grad=True)


@pytest.mark.parametrize("use", USES)
def test_the_program_has_no_check(use, unit):
    unit("program")
    torch_limber.reset_metrics()
    x = noise(7, 3).to(DEV).requires_grad_()
    use(x).sum().backward()
    torch_limber.sync()
    assert [program.interface.checks for program in torch_limber.explain()._programs] == [[]]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x, rows, columns: x[columns, rows],
        lambda x, rows, columns: x[:6][rows],
        lambda x, rows, columns: x[1:].index_select(0, rows),
        lambda x, rows, columns: x[rows.add_(1)],
        lambda x, rows, columns: x[:, x.nonzero()],
        lambda x, rows, columns: x[:, x.nonzero().T[:1]],
        lambda x, rows, columns: x[:, x.nonzero()[-1]],
        lambda x, rows, columns: x[x[:, 0] > 5][rows],
        lambda x, rows, columns: x[x[:, 0].nonzero_static(size=9, fill_value=7)],
    ],
)
def test_those_that_do_not_fit_are_refused(misuse):
    for device in ("cpu", DEV):
        x = torch.arange(1.0, 22).view(7, 3).to(device)
        with pytest.raises(IndexError):
            misuse(x, *torch.where(x > 0)).cpu()
