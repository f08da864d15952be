import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise
from torch.utils.flop_counter import FlopCounterMode


@pytest.mark.one_in(2)
@pytest.mark.usefixtures("plain_and_poison")
@pytest.mark.parametrize("sizes", [(5,), (3, 5), (2, 3, 5), (0, 5), (2, 0, 5)])
def test_it_matches_the_cpu_at_any_rank(sizes):
    assert_like_cpu(F.linear, noise(*sizes), noise(4, 5), noise(4), grad=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x.t(), w),
        lambda x, w: F.linear(x, w.t()),
        lambda x, w: F.linear(x[::2], w),
        lambda x, w: F.linear(x[:, 1], w, w[0]),
        lambda x, w: F.linear(x, w, w[:1]),
        lambda x, w: F.linear(x[x[:, 0] > 0], w, w[0]),
        lambda x, w: F.linear(x.expand(2, 5, 5).transpose(0, 1), w),
    ],
)
def test_unusual_arguments_keep_the_cpus_strides(function):
    assert_like_cpu(lambda x, w: function(x, w).sum(0), noise(5, 5), noise(5, 5, seed=1), grad=True)


@pytest.mark.parametrize("sizes", [(5,), (2, 3, 5)])
def test_it_has_second_and_forward_derivatives(sizes):
    def run(device):
        x, w = noise(*sizes).to(device).requires_grad_(), noise(4, 5).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(F.linear(x, w, w[:, 0]).tanh().sum(), x, create_graph=True)
        tangent = torch.func.jvp(F.linear, (x, w), (x, w))[1]
        return [t.cpu() for t in (*torch.autograd.grad(slope.square().sum(), (x, w)), tangent)]

    torch.testing.assert_close(run(DEV), run("cpu"))


def test_a_dispatch_mode_still_sees_the_products():
    def flops(device):
        with FlopCounterMode(display=False) as counter:
            torch.nn.Linear(5, 4).to(device)(noise(3, 5).to(device)).sum().backward()
        return counter.get_total_flops()

    assert flops(DEV) == flops("cpu") > 0


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(noise(3, 5).to(DEV), noise(4, 6).to(DEV))


@pytest.mark.usefixtures("plain_and_poison")
def test_a_few_rows_through_a_wide_layer():
    assert_like_cpu(F.linear, noise(3, 32), noise(40, 32, seed=1) / 8, noise(40), grad=True)
