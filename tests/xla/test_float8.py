"""The floats of 8 bits, bit for bit against the CPU."""

import copy
import io

import pytest
import torch
from support import DEV, assert_like_cpu, noise

from torch_limber._src.graph.form import FLOAT8

BYTES = torch.arange(256, dtype=torch.uint8)
#: Every bfloat16, among which are all ties, and the float32 next above each.
NUMBERS = torch.cat([torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16 | last for last in (0, 1)]).view(
    torch.float32
)


def as_bytes(*tensors):
    return [x.view(torch.uint8) for x in tensors]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_conversions_are_the_cpus(dtype):
    def convert(x, codes):
        made = x.to(dtype), codes.to(dtype), torch.full((2,), 0.3, dtype=dtype, device=x.device)
        made = *made, torch.empty(2, dtype=dtype, device=x.device).copy_(3.0)
        return as_bytes(*made), x.to(dtype).float(), codes.view(dtype).float()

    assert_like_cpu(convert, NUMBERS, BYTES, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_views_and_writes_keep_every_bit(dtype, poison):
    def move(codes):
        x = codes.view(dtype)
        before = x.view(16, 16).t().contiguous()
        x[8:200:3] = before.view(-1)[:64]
        numbers = x[:124]  # an operator that is not a view may give another NaN
        return as_bytes(codes, before, torch.cat([x[:8], x[1:5]]), numbers[torch.arange(124, device=x.device) < 8])

    assert_like_cpu(move, BYTES)


def test_a_tensor_is_read_copied_and_saved():
    host = noise(3, 4).to(torch.float8_e4m3fn)
    x, file = host.to(DEV).t(), io.BytesIO()
    torch.save(x, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.device, loaded.dtype, loaded.stride()) == (x.device, x.dtype, x.stride())
    assert loaded.tolist() == copy.deepcopy(x).tolist() == x.clone().cpu().tolist() == host.t().tolist()
    assert x[1, 2].clone().item() == host[2, 1].item()
    assert repr(x).startswith(repr(host.t()).partition("]]")[0])


def test_gradients_pass_through_a_rounding():
    assert_like_cpu(lambda x: x.to(torch.float8_e5m2).float() * 2, noise(5, 3), dynamic=0, grad=True)


def test_arithmetic_that_the_cpu_lacks_is_refused():
    with pytest.raises(NotImplementedError, match="Float8_e5m2"):
        noise(3).to(DEV, torch.float8_e5m2).exp()


def test_scaled_product():
    def product(a, b, scale):
        a, b = (x.to(torch.float8_e4m3fn) for x in (a, b))
        return torch._scaled_mm(a, b.t(), scale, scale + 1, out_dtype=torch.float32)

    assert_like_cpu(product, noise(16, 32), noise(16, 32, seed=1), torch.tensor(0.5))
