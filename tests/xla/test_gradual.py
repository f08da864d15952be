"""A tiny epsilon is no zero: the calls that follow from one give the CPU's denormal numbers."""

import math

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuzz.ways import running
from support import DEV, assert_like_cpu, counting, noise, to_host

from torch_limber import to_jax
from torch_limber._src.graph import underflow

P = torch.tensor([[0.75, 0.0, 0.25, 0.0], [0.0, 0.0, 0.0, 0.0]])
EPSILONS = [(torch.float32, 1e-45), (torch.float32, 1e-38), (torch.bfloat16, 1e-39), (torch.float64, 1e-320)]


def uses(p, eps):
    zeros = p[1:]
    smoothed = (p + eps) / (p + eps).sum(1, keepdim=True)
    return {
        "entropy": [p * p.clamp_min(eps).log(), (p + eps).log2(), torch.xlogy(p, p + eps), smoothed.log()],
        "chosen": [p.where(p > 0, eps).log(), p.masked_fill(p == 0, eps).log10(), p.clamp(eps, 1).sqrt()],
        "made": [p + torch.full_like(p, eps), p.maximum(p.new_tensor(eps)).log(), p.new_ones(()) * eps * 2**20],
        "divisors": [p / (p + eps), F.normalize(p, eps=eps), (zeros + eps).rsqrt(), (p + eps) ** -0.25],
        "norms": [F.layer_norm(zeros, [4], eps=eps), F.rms_norm(zeros, [4], eps=eps), F.group_norm(zeros, 1, eps=eps)],
        "compared": [p + eps > 0, p < eps, p == eps, (p + eps).bool(), (p - eps).sign(), (zeros + eps).amax().log()],
        "others": [F.cosine_similarity(p, p, eps=eps), p.logit(eps), (p + eps).double(), (p + eps).cumsum(1).log()],
    }


def tolerance(dtype):
    return {"rtol": 2e-2 if dtype == torch.bfloat16 else 1e-5, "atol": 0}


@pytest.mark.parametrize(("dtype", "eps"), EPSILONS)
def test_an_epsilon_has_the_cpus_effect(dtype, eps):
    assert_like_cpu(lambda p: uses(p, eps), P.to(dtype), **tolerance(dtype))


@pytest.mark.parametrize("ways", [["optimised"], ["poison"], pytest.param(["pieces"], marks=pytest.mark.long)])
def test_it_has_that_effect_in_each_way_to_run(ways):
    with running(*ways):
        assert_like_cpu(lambda p: uses(p, 1e-40), P, **tolerance(torch.float32))


@pytest.mark.parametrize("way", ["draft", "optimised"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_near_zero_is_the_cpus(dtype, way):
    info = torch.finfo(dtype)
    least = info.tiny * info.eps
    sizes = [0, least, 3 * least, info.tiny / 3, info.tiny, 1.5 * info.tiny, info.tiny**0.5, 0.5, 3, info.max, math.inf]
    x = torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)

    def function(a):
        b = a[:, None]
        pairs = [a + b, a - b, a * b, a.maximum(b), a.minimum(b), a < b, a >= b, a != b, a / b.where(b.abs() < 9, 2)]
        return pairs, a.log(), a.sqrt(), a.rsqrt(), a.reciprocal()[:9], a.expm1()[:6], a.float(), a.float().bfloat16()

    with running(way):
        assert_like_cpu(function, x, rtol=4 * info.eps, atol=0)


def test_an_epsilon_that_changes_is_kept_and_costs_one_program():
    def logarithms(device, epsilons):
        return [(P.to(device) + eps).log().cpu() for eps in epsilons]

    torch.testing.assert_close(
        logarithms(DEV, [1e-3, 1e-9, 1e-40, 1e-41]), logarithms("cpu", [1e-3, 1e-9, 1e-40, 1e-41])
    )
    with counting() as counts:
        torch.testing.assert_close(logarithms(DEV, [1e-43, 0.0, 1e-45]), logarithms("cpu", [1e-43, 0.0, 1e-45]))
    assert counts["compiles"] == 0


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile], ids=["plain", "compiled"])
def test_an_epsilon_is_still_there_for_a_backward_pass_after_a_read(wrap):
    def entropy(p):
        return -(p * (p + 1e-38).log()).sum()

    def steps(function, device):
        p = P.clone().to(device).requires_grad_()
        losses = (function(p) for _ in range(3))
        return [(loss.item(), torch.autograd.grad(loss, p)) for loss in losses]

    torch.testing.assert_close(to_host(steps(wrap(entropy), DEV)), steps(entropy, "cpu"))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_an_optimizer_leaves_a_weight_without_a_gradient_alone(kind):
    def trained(p):
        weight = torch.ones_like(p).requires_grad_()
        optimizer = kind([weight], lr=0.1, eps=1e-42)
        for _ in range(3):
            optimizer.zero_grad()
            (weight * p).sum().backward()
            optimizer.step()
        return weight

    assert_like_cpu(trained, P)


def test_the_least_normal_number_may_be_divided():
    assert_like_cpu(lambda p: (p.clamp_min(torch.finfo().tiny) / 1000).log(), P)


def test_an_epsilon_is_kept_under_jax():
    buffer = torch.tensor(1e-45)

    def function(p):
        return (p * (p + 1e-38).log()).sum() + (p + buffer).log().sum().detach()

    got = jax.jit(jax.value_and_grad(to_jax(function)))(P.numpy())
    p = P.clone().requires_grad_()
    np.testing.assert_allclose(got[0], function(p).item(), rtol=1e-5)
    np.testing.assert_allclose(got[1], torch.autograd.grad(function(p), p)[0], rtol=1e-5)


def test_a_marked_call_is_still_checked():
    with pytest.raises(IndexError):
        (P.to(DEV) + 1e-45)[torch.tensor([2], device=DEV)].cpu()


def test_the_slower_arithmetic_ends():
    x = noise(4).to(DEV) + 1e-45
    for _ in range(underflow.REACH):
        x = x.sin()
    x.cpu()
    assert x._storage.value not in underflow._reaches
