"""Operators without a rule: PyTorch's decompositions, held to the CPU, and the fallback."""

import pytest
import torch
from support import DEV, assert_like_cpu, noise, strides

import torch_limber


@torch.library.custom_op("limber_tests::shift", mutates_args=["total"], device_types="cpu")
def shift(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += x.sum()
    return x + x.stride(0)


def test_a_decomposition_gets_the_cpus_strides():
    assert_like_cpu(
        lambda x: (x.mT.diag_embed(), x.mT.rot90(), torch.addr(x[0].t(), x[0, 0], x[0, :, 0])), noise(2, 3, 4)
    )


def test_a_decomposition_refuses_what_the_cpu_refuses():
    flags = torch.ones(2, 2, dtype=torch.bool)
    with pytest.raises(NotImplementedError):
        torch.celu(flags)
    with pytest.raises(NotImplementedError):
        torch.celu(flags.to(DEV))


def test_an_error_names_the_real_sizes():
    x = noise(7, 5).to(DEV)
    with pytest.raises(RuntimeError, match="7x5 and 1x5"):
        x.mm(x[:1])


def test_a_dynamic_size_that_has_to_be_one_is_not_refused(poison):
    assert_like_cpu(lambda x: x.t().mm(torch.ones(1, 3, device=x.device)), noise(1, 4), dynamic=0)


def test_a_scatter_of_a_view_keeps_the_strides_and_leaves_the_input():
    def scattered(x):
        window = x[1:, ::2]
        result = window.select_scatter(x[0, :3], 0, 1)
        return result, result.storage_offset(), x

    assert_like_cpu(scattered, noise(4, 6))


def test_the_fallback_sees_real_strides_writes_back_and_is_counted():
    x, total = noise(4, 6), torch.ones(())
    ours, our_total = x.to(DEV), total.to(DEV)
    before = torch_limber.metrics().fallbacks.get("limber_tests.shift.default", 0)
    with pytest.warns(UserWarning, match="no rule for limber_tests.shift"):
        got = shift(ours[::2].t(), our_total)
    want = shift(x[::2].t(), total)
    torch.testing.assert_close((got.cpu(), our_total.cpu()), (want, total))
    assert strides(got) == strides(want)
    assert torch_limber.metrics().fallbacks["limber_tests.shift.default"] == before + 1
    with pytest.raises(RuntimeError, match="strict mode"), torch_limber.strict():
        shift(ours, our_total)
