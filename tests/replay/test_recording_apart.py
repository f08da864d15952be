"""While one thread records a function, no other thread can tell."""

import concurrent.futures

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from support import DEV, noise
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_limber
from torch_limber._src.replay import Traced
from torch_limber._src.runtime import report


def elsewhere(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


RECORDERS = {
    "a trace": lambda function: Traced(lambda x: [function(x)])(noise(3).to(DEV)),
    "to_jax": lambda function: torch_limber.to_jax(function)(jnp.ones(3)),
}


@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
def test_other_threads_keep_their_generators_and_switches(record):
    def meanwhile():
        torch.backends.cuda.enable_flash_sdp(False)
        seen.append((torch.rand(()).item(), torch.limber.get_rng_state().tolist()))

    def function(x):
        elsewhere(meanwhile)
        return x + 1

    seen, state = [], torch.limber.get_rng_state().tolist()
    try:
        record(function)
        assert not torch.backends.cuda.flash_sdp_enabled()
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
    drawn = [*(number for number, _ in seen), torch.rand(()).item()]
    assert len(set(drawn)) == len(drawn) > 1
    assert all(theirs == state for _, theirs in seen)


def test_another_threads_draws_do_not_spoil_a_trace():
    call = Traced(lambda x: [elsewhere(lambda: torch.rand(3)), x + 1][1:])
    torch_limber.reset_metrics()
    call(noise(3).to(DEV))
    assert (report.log.totals["trace"], report.log.totals["untraced"]) == (1, 0)


DRAWS = {
    "rand": lambda _: torch.rand(3),
    "randperm": lambda _: torch.randperm(3),
    "dropout": lambda _: F.dropout(torch.ones(3)),
    "a generator": lambda generator: torch.randn(3, generator=generator),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_function_that_draws_on_the_cpu_draws_once_for_each_call(draw):
    def run(device, prepare):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1)
        call = prepare(lambda x: [x + draw(generator).to(device)])
        return [call(noise(3).to(device))[0].cpu() for _ in range(3)]

    torch.testing.assert_close(run(DEV, Traced), run("cpu", lambda function: function))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_pass_does_not_switch_back_to_the_forward_passes_settings(create_graph):
    def function(x):
        seen.append(elsewhere(switches))
        return [F.scaled_dot_product_attention(x, x, x @ x)]

    def switches():
        return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.matmul.fp32_precision

    seen, usual, x = [], switches(), noise(1, 1, 2, 2).to(DEV).requires_grad_()
    torch_limber.reset_metrics()
    try:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with sdpa_kernel(SDPBackend.MATH):
            [y] = Traced(function)(x)
    finally:
        torch.backends.cuda.matmul.fp32_precision = usual[1]
    torch.autograd.grad(y.sum(), x, create_graph=create_graph)
    assert seen[1:] == [usual]
    assert report.log.totals["untraced"] == create_graph
