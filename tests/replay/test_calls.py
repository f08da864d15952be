"""A call that has come before skips PyTorch's dispatcher, but only where nothing could tell."""

import contextlib

import pytest
import torch
from support import DEV, assert_like_cpu, noise, to_host
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torch_limber._src.record.tensor import LimberTensor

#: A call is noted, then watched, and then replayed.
ROUNDS = 3


@pytest.fixture
def dispatched(monkeypatch):
    """The operators that have come through PyTorch's dispatcher."""
    seen, usual = [], LimberTensor.__torch_dispatch__
    spy = staticmethod(lambda op, *rest, **keywords: seen.append(op) or usual(op, *rest, **keywords))
    monkeypatch.setattr(LimberTensor, "__torch_dispatch__", spy)
    return seen


def arithmetic(x, y):
    return x + y, x - 0.5, x.t() * y.t(), x / y, x.long() / 2.0, x.long() * 0.5, torch.tensor(2.0) - x


@pytest.mark.parametrize("grad", [False, True])
def test_results_are_the_cpus(grad):
    for seed in range(ROUNDS):
        assert_like_cpu(arithmetic, noise(3, 4, seed=seed), noise(3, 4, seed=seed + 1), grad=grad)


def methods(x, w):
    y = (x * 2 + x).softmax(-1) @ w
    y += 1
    return y, y.sum(0), (y > 1).logical_not()


@pytest.mark.parametrize("mode", ["none", "a size is held", "a default device"])
def test_methods_of_a_selection_are_replayed_whatever_its_count(mode, dispatched):
    x, w = noise(6, 2, 4), noise(4, 4, seed=1)
    for count in (3, 4, 5, 0, 1, 6):
        mask = torch.arange(6) < count
        kept, weight = x.to(DEV)[mask.to(DEV)], w.to(DEV)
        held = kept.shape if mode == "a size is held" else None
        with torch.device(DEV) if mode == "a default device" else contextlib.nullcontext():
            dispatched.clear()
            got = methods(kept, weight)
            assert bool(dispatched) == (count in (3, 4))
        torch.testing.assert_close(to_host(got), methods(x[mask], w))
        assert got[0]._version == 1 and (held is None or held[0] == count)


def test_selections_of_other_counts_are_told_from_those_of_the_same():
    x = noise(6).to(DEV)
    for _ in range(ROUNDS):
        (x[x > 0] + x[x > 0]).cpu()
    with pytest.raises(RuntimeError, match="size"):
        (x[x > -9] + x[torch.arange(6, device=DEV) < 2]).cpu()


def test_a_write_counts_up_the_version_of_its_own_target():
    def versions(device):
        found = []
        for _ in range(ROUNDS):
            x = noise(2, 3).to(device)
            x[0].add_(x[1])
        for write in (lambda x: x[0].add_(x.data[1]), lambda x: x.data[0].add_(x[1])):
            write(x := noise(2, 3).to(device))
            found.append(x._version)
        return found

    assert versions(DEV) == versions("cpu") == [1, 0]


def test_a_conjugate_is_resolved():
    assert_like_cpu(lambda z: (z.conj() * z, z - z.conj(), z.conj().imag + 1.0), torch.complex(noise(3), noise(3) + 1))


@pytest.mark.parametrize("base, hook", [(TorchFunctionMode, "function"), (TorchDispatchMode, "dispatch")])
def test_a_mode_sees_it(base, hook):
    seen, x = [], noise(3).to(DEV)

    def watch(self, func, types, args=(), kwargs=None):
        seen.append(func.__name__)
        return func(*args, **kwargs or {})

    for _ in range(ROUNDS):
        x * x
    with type("Watcher", (base,), {f"__torch_{hook}__": watch})():
        x * x
    assert [name.partition(".")[0] for name in seen] == ["mul"]


def test_the_profiler_sees_it():
    x = noise(3).to(DEV)
    for _ in range(ROUNDS):
        x * x
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x * x
    assert "aten::mul" in {event.name for event in profile.events()}


def test_a_tangent_goes_through():
    x = noise(3)
    for _ in range(ROUNDS):
        x.to(DEV) * x.to(DEV)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.to(DEV), torch.ones(3).to(DEV))
        torch.testing.assert_close(forward_ad.unpack_dual(dual * dual).tangent.cpu(), 2 * x)
