"""Attention block by block. The blocks are made tiny, so that short sequences have several."""

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_limber
from torch_limber._src.operators.decompositions import attention as choice
from torch_limber._src.xla.rules import attention, scores

attend = F.scaled_dot_product_attention


@pytest.fixture
def tiny_blocks(monkeypatch, poison, cold):
    for module in (attention, choice):
        monkeypatch.setattr(module, "MOST_PAIRS", 4)
    monkeypatch.setattr(scores, "_BLOCK", 4)
    monkeypatch.setattr(scores, "_TILE", 1)


def tensors(queries=11, keys=14, heads=4, key_heads=4, width=3):
    return noise(2, heads, queries, 3), noise(2, key_heads, keys, 3, seed=1), noise(2, key_heads, keys, width, seed=2)


def hiding_a_row(value):
    mask = noise(11, 14, seed=3)
    mask[2], mask[5, :9] = value, value
    return mask


@pytest.mark.parametrize(("queries", "keys"), [(11, 14), (14, 5), (1, 9)])
def test_causal_with_grouped_heads(tiny_blocks, queries, keys):
    inputs = tensors(queries, keys, key_heads=2)
    assert_like_cpu(lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True), *inputs, grad=True)


def test_a_row_that_sees_nothing_gives_zeros(tiny_blocks):
    assert_like_cpu(attend, *tensors(), hiding_a_row(-torch.inf) > -1, grad=True)


@pytest.mark.parametrize(
    "mask", [hiding_a_row(torch.finfo().min), noise(4, 11, 14), noise(2, 1, 1, 14)], ids=["lowest", "heads", "keys"]
)
def test_a_mask_that_learns_and_values_of_another_width(tiny_blocks, mask):
    assert_like_cpu(lambda *inputs: attend(*inputs, scale=0.4), *tensors(width=5), mask, grad=True)


def test_lengths_that_only_the_device_knows(tiny_blocks):
    assert_like_cpu(attend, *(x[0] for x in tensors()), dynamic=1, grad=True)


@pytest.mark.long
def test_bfloat16(tiny_blocks):
    assert_like_cpu(attend, *(x.bfloat16() for x in tensors()), grad=True, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_drops_what_the_formula_drops(tiny_blocks, p):
    def step():
        torch.manual_seed(0)
        inputs = [x.to(DEV).requires_grad_() for x in tensors(key_heads=2)]
        result = attend(*inputs, dropout_p=p, is_causal=True, enable_gqa=True)
        return result.grad_fn.name(), [t.cpu() for t in (result, *torch.autograd.grad(result.sin().sum(), inputs))]

    with sdpa_kernel(SDPBackend.MATH):
        formula, want = step()
    operator, got = step()
    assert operator != formula
    torch.testing.assert_close(got, want)


@pytest.mark.long
def test_a_replay_draws_a_new_mask():
    def steps(function):
        torch.manual_seed(0)
        x = noise(1, 1, 1100, 2).to(DEV).requires_grad_()
        return [torch.autograd.grad(function(x), x)[0].cpu() for _ in range(3)]

    def loss(x):
        return attend(x, x, x, dropout_p=0.5).sin().sum()

    got = steps(torch.compile(loss))
    torch.testing.assert_close(got, steps(loss))
    assert not torch.allclose(got[1], got[2])


def test_a_bad_probability_is_refused(tiny_blocks):
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        attend(*(x.to(DEV) for x in tensors()), dropout_p=1.5)


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_no_program_holds_all_the_scores(p):
    x = noise(1, 1, 1100, 2).to(DEV).requires_grad_()
    torch_limber.reset_metrics()
    attend(x, x, x, dropout_p=p).sum().backward()
    assert x.grad.isfinite().all()
    assert "1100,1100]" not in "".join(torch_limber.explain().hlo())
