"""Arithmetic skips PyTorch's dispatcher only where nothing could tell."""

import pytest
import torch
from support import DEV, assert_like_cpu, noise
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


def arithmetic(x, y):
    return x + y, x - 0.5, x.t() * y.t(), x / y, x.long() / 2.0, x.long() * 0.5, torch.tensor(2.0) - x


@pytest.mark.parametrize("grad", [False, True])
def test_results_are_the_cpus(grad):
    assert_like_cpu(arithmetic, noise(3, 4), noise(3, 4, seed=1), grad=grad)


def test_a_conjugate_is_resolved():
    assert_like_cpu(lambda z: (z.conj() * z, z - z.conj(), z.conj().imag + 1.0), torch.complex(noise(3), noise(3) + 1))


@pytest.mark.parametrize("base, hook", [(TorchFunctionMode, "function"), (TorchDispatchMode, "dispatch")])
def test_a_mode_sees_it(base, hook):
    seen, x = [], noise(3).to(DEV)

    def watch(self, func, types, args=(), kwargs=None):
        seen.append(func.__name__)
        return func(*args, **kwargs or {})

    with type("Watcher", (base,), {f"__torch_{hook}__": watch})():
        x * x
    assert [name.partition(".")[0] for name in seen] == ["mul"]


def test_the_profiler_sees_it():
    x = noise(3).to(DEV)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x * x
    assert "aten::mul" in {event.name for event in profile.events()}


def test_a_tangent_goes_through():
    x = noise(3)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.to(DEV), torch.ones(3).to(DEV))
        torch.testing.assert_close(forward_ad.unpack_dual(dual * dual).tangent.cpu(), 2 * x)
