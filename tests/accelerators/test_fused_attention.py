"""JAX's attention kernels: run by Pallas's interpreter, and lowered for their platforms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerators import crossing
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.gpu import attention as triton
from support import DEV, noise

from torch_limber._src.xla import backend
from torch_limber._src.xla.padded import Padded
from torch_limber._src.xla.rules import fused_attention


@pytest.mark.long
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(("platform", "keys"), [("cuda", 130), ("tpu", 70)])
def test_a_kernel_gives_the_cpus_answers_beside_padding(monkeypatch, platform, keys, is_causal):
    def padded(x):
        array = jnp.asarray(F.pad(x.detach(), (0, 0, 0, 9), value=torch.nan).numpy(), jnp.bfloat16)
        return Padded(array, x.shape)

    sizes = (2, 130), (2, 130), (1, keys), (1, keys)
    grad, *inputs = (noise(1, *s, 64, seed=i).bfloat16().float().requires_grad_() for i, s in enumerate(sizes))
    result = F.scaled_dot_product_attention(*inputs, is_causal=is_causal, enable_gqa=True)
    monkeypatch.setitem(backend._TARGETS, "cpu", crossing.PLATFORMS[platform])
    monkeypatch.setattr(triton, "mha", functools.partial(triton.mha, interpret=True))

    def both():
        g, *qkv = map(padded, (grad, *inputs))
        kernel = fused_attention.kernel_for(*qkv[:2], is_causal, None)
        return fused_attention.result(kernel, *qkv), *fused_attention.gradients(kernel, g, *qkv)

    with backend.tracing(), tpu.force_tpu_interpret_mode(True if platform == "tpu" else None):
        found = jax.jit(both)()
    for got, want in zip(found, (result, *torch.autograd.grad(result, inputs, grad)), strict=True):
        got = torch.from_numpy(np.array(got, np.float32))[:, :, : want.size(2)]
        torch.testing.assert_close(got, want.detach(), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(("platform", "call"), [("cuda", "triton"), ("tpu", "tpu_custom_call")])
def test_a_long_bfloat16_step_lowers_to_the_kernel(platform, call):
    def step():
        x = torch.randn(2100, 2, 2, 64, device=DEV, dtype=torch.bfloat16, requires_grad=True)
        kept = x[x[:, 0, 0, 0] > 0].permute(1, 2, 0, 3)
        return torch.autograd.grad(F.scaled_dot_product_attention(kept, kept, kept, is_causal=True).square().sum(), x)

    [plan] = crossing.plans_of(step)
    assert len(re.findall(rf"custom_call @\S*{call}", crossing.text(plan, platform))) >= 3
