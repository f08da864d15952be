"""JAX's attention kernels: lowered for their platforms, and the TPU's run by Pallas's interpreter."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerators import crossing
from jax.experimental.pallas import tpu
from support import DEV, noise

from torch_limber._src.xla import backend
from torch_limber._src.xla.padded import Padded
from torch_limber._src.xla.rules.fused_attention import Fused


@pytest.mark.one_in(2)
@pytest.mark.parametrize("is_causal", [True, False])
def test_the_tpus_kernel_gives_the_cpus_answers_beside_padding(is_causal):
    def padded(x):
        array = jnp.asarray(F.pad(x.detach(), (0, 0, 0, 9), value=torch.nan).numpy(), jnp.bfloat16)
        return Padded(array, x.shape)

    sizes = (2, 130), (2, 130), (1, 125), (1, 125)
    grad, *inputs = (noise(1, *s, 64, seed=i).bfloat16().float().requires_grad_() for i, s in enumerate(sizes))
    result = F.scaled_dot_product_attention(*inputs, is_causal=is_causal, scale=0.1, enable_gqa=True)

    def both(scale):
        g, *qkv = map(padded, (grad, *inputs))
        fused = Fused.of(*qkv, None, is_causal, scale)
        mixed, log_total = (x[:, :, :139] for x in fused.result())
        return mixed, *fused.gradients(g, mixed, log_total)

    with backend.tracing(crossing.PLATFORMS["tpu"]), tpu.force_tpu_interpret_mode():
        found = jax.jit(both)(0.1)
    for got, want in zip(found, (result, *torch.autograd.grad(result, inputs, grad)), strict=True):
        got = torch.from_numpy(np.array(got, np.float32))[:, :, : want.size(2)]
        torch.testing.assert_close(got, want.detach(), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(("platform", "call", "count"), [("cuda", "cudnn", 2), ("tpu", "tpu_custom_call", 3)])
def test_a_bfloat16_step_runs_the_kernel_once_forward_and_once_backward(platform, call, count):
    def step():
        x = torch.randn(2100, 2, 2, 64, device=DEV, dtype=torch.bfloat16, requires_grad=True)
        kept = x[x[:, 0, 0, 0] > 0].permute(1, 2, 0, 3)
        return torch.autograd.grad(F.scaled_dot_product_attention(kept, kept, kept, is_causal=True).square().sum(), x)

    [plan] = crossing.plans_of(step)
    module = crossing.text(plan, platform)
    assert len(re.findall(rf"custom_call @\S*{call}", module)) == count and "stablehlo.while" not in module
