"""What `torch.jit.trace` records on the device gives the CPU's answer for other inputs."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise
from torch import nn

if not hasattr(torch.jit, "trace"):
    pytest.skip("PyTorch 2.16 has no TorchScript", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore::torch.jit.TracerWarning")


class Selecting(nn.Module):
    def forward(self, x):
        kept = x[x[:, 0] > 0]
        return F.interpolate(kept.view(kept.size(0), 1, 4), scale_factor=2.0) * kept.numel()


MODULES = {
    "convolutions": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 3, 2), nn.ConvTranspose1d(3, 2, 2)),
    "selection": Selecting,
    "gru cell": lambda: nn.GRUCell(4, 3),
    "lstm cell": lambda: nn.LSTMCell(4, 3),
}


@pytest.mark.parametrize("name", [*list(MODULES)[:3], pytest.param("lstm cell", marks=pytest.mark.long)])
def test_a_trace_follows_new_inputs(name):
    module = MODULES[name]()
    traced = torch.jit.trace(copy.deepcopy(module).to(DEV), noise(5, 4).to(DEV), check_trace=False)
    assert_like_cpu(lambda x: (module if x.is_cpu else traced)(x), noise(9, 4, seed=1), grad=True)


def saved(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return io.BytesIO(file.getvalue())


def test_a_module_moves_between_devices_and_is_saved_from_the_cpu():
    x = noise(3, 4)
    traced = torch.jit.trace(nn.Sequential(nn.Linear(4, 2)), x)
    want = traced(x)
    for moved in (torch.jit.load(saved(traced), DEV), torch.jit.load(saved(traced)).to(DEV), traced.to(DEV)):
        torch.testing.assert_close(moved(x.to(DEV)).cpu(), want)
        with pytest.raises(RuntimeError, match="to the CPU"):
            saved(moved)
        torch.testing.assert_close(torch.jit.load(saved(moved.cpu()))(x), want)
