"""The operator database and the benchmarks' steps lower for CUDA and TPU."""

import pytest
import torch
import torch.nn.functional as F
from accelerators import crossing, gaps
from opinfo.comparing import OPERATORS
from sampling import long_unless
from support import DEV

from benchmarks.workloads import OWN

QUICK = {
    *("bmm", "cumsum", "index_add", "linalg.solve", "nonzero", "softmax", "sort", "fft.rfft"),
    *("nn.functional.conv2d", "nn.functional.layer_norm"),
}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=long_unless(name in QUICK)) for name in OPERATORS])
def test_an_operator_lowers(name, is_dynamic):
    found = crossing.of_operator(name, is_dynamic) or {}
    assert not {p: found[p] for p in crossing.PLATFORMS if p in found and name not in gaps.UNLOWERED[p]}


@pytest.mark.parametrize("name", [pytest.param(n, marks=long_unless(n in ("filtered_mlp", "moe"))) for n in OWN])
def test_a_benchmarks_step_lowers_and_holds_no_float64_array(name):
    def step():
        torch.manual_seed(0)
        workload = OWN[name]().to(DEV)
        return workload, workload.stepper(lambda step: step)(*(x.to(DEV) for x in workload.batch()))

    plans = crossing.plans_of(step)
    assert plans and not crossing.remarks(plans)


@pytest.mark.parametrize(("length", "dropout"), [(9, 0.0), (2000, 0.0), (2000, 0.1)])
def test_attention_lowers_and_holds_no_float64_array(length, dropout):
    def step():
        x = torch.randn(1, 2, length, 8, device=DEV, dtype=torch.bfloat16, requires_grad=True)
        result = F.scaled_dot_product_attention(x, x, x, x[0, :1, :, 0] > 0, dropout)
        return torch.autograd.grad(result.sum(), x)

    assert not crossing.remarks(crossing.plans_of(step))


def test_a_range_of_whole_numbers_holds_no_float64_array():
    assert not crossing.remarks(crossing.plans_of(lambda: torch.arange(0, 64, 2, dtype=torch.float32, device=DEV)))
    torch.testing.assert_close(torch.arange(0, 2e19, 10**18, device=DEV).cpu(), torch.arange(0, 2e19, 10**18))


def test_digamma_finds_its_poles_without_the_bits_of_a_float64():
    x = torch.tensor([0.0, -0.0, 1e-30, 2.5])
    assert "tpu" not in crossing.remarks(crossing.plans_of(lambda: x.to(DEV).digamma()))
    torch.testing.assert_close(x.to(DEV).digamma().cpu(), x.digamma())


def test_the_largest_are_found_among_integers_and_not_among_nans():
    [plan] = crossing.plans_of(lambda: torch.randn(2000, device=DEV).topk(8))
    [line] = [line for line in crossing.text(plan, "cuda").splitlines() if "top_k" in line or "topk" in line]
    assert "f32" not in line
