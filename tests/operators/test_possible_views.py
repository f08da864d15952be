"""Whether a reshape of a selection is a view depends on its size, and a write shows the CPU's answer."""

import pytest
import torch
from support import DEV, assert_like_cpu, noise, nothing_runs

CALLS = {
    "reshape": lambda x: x.transpose(0, 1).reshape(-1),
    "flatten": lambda x: torch.flatten(x.transpose(0, 1), 0, 1),
    "contiguous": lambda x: x.transpose(0, 1).contiguous(),
    "a column": lambda x: x[:, 1].ravel(),
    "never a view": lambda x: x.transpose(1, 2).contiguous(),
}


@pytest.mark.parametrize("kept", [0, 1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_a_write_to_either_reaches_the_other_if_the_cpu_gives_a_view(name, kept):
    def program(x, mask):
        rows = x[mask]
        other = CALLS[name](rows)
        other[..., 1:].mul_(2)
        seen = rows.clone()
        rows += 1
        return [tensor.cpu().flatten() for tensor in (seen, rows, other)]

    assert_like_cpu(program, noise(3, 2, 4), torch.arange(3) < kept, reads=1)


def test_a_write_reads_nothing_once_the_other_tensor_is_gone():
    x = noise(3, 2, 4).to(DEV)
    with nothing_runs():
        x[x[:, 0, 0] > 0].transpose(0, 1).contiguous().relu_()


@pytest.mark.parametrize("device", ["cpu", DEV])
def test_autograd_notices_the_write(device):
    rows = noise(3, 2, 4).to(device).requires_grad_()[(torch.arange(3) < 1).to(device)]
    loss = rows.square().sum()
    rows.transpose(0, 1).reshape(-1).zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
