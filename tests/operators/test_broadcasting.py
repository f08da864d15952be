"""Sizes that only the device can compare: those of two selections, or of a selection and a static tensor."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise, nothing_runs, strides, through_mask, to_host

import torch_limber

LENGTHS = [(4, 4), (1, 4), (4, 1), (1, 1), (0, 1), (1, 0), (0, 0)]


def selections(device, *lengths):
    """Each has the same bound and a mask of its own."""
    return [noise(6, 3, seed=i).to(device)[(torch.arange(6) < n).to(device)] for i, n in enumerate(lengths)]


def assert_lazily_like_cpu(function, *lengths):
    def run(device):
        leaves = [x.requires_grad_() for x in selections(device, *lengths)]
        results = function(*leaves)
        total = sum(y.sin().sum() for y in results if y.requires_grad)
        return results, torch.autograd.grad(total, leaves, allow_unused=True)

    with torch_limber.strict():
        got = run(DEV)
    want = run("cpu")
    torch.testing.assert_close(to_host(got), to_host(want), equal_nan=True)
    return got[0], want[0]


def elementwise(a, b):
    return (a - b) * a / b.exp(), torch.where(a > b, a, b), a.clamp(min=b), torch.max(b, a), 2 / a + (b % 2)


def products(a, b):
    weight = noise(3, 3).to(a.device)
    return a[:, None] @ b[..., None], torch.einsum("ni,ni->n", a, b), F.cosine_similarity(a, b), (a + b) @ weight


@pytest.mark.parametrize("function", [elementwise, pytest.param(products, marks=pytest.mark.long)])
def test_two_selections_broadcast_whatever_their_lengths(poison, function):
    for lengths in LENGTHS:
        assert_lazily_like_cpu(function, *lengths)


def test_a_selection_broadcasts_against_a_static_tensor():
    def function(a):
        other = noise(4, 3).to(a.device)
        return a * other, other.clone().add_(a), torch.addmm(a, other, other[:3]), torch.empty_like(other).copy_(a)

    for length in (1, 4):
        assert_lazily_like_cpu(function, length)


def test_the_result_has_the_strides_of_its_operands():
    (got,), (want,) = assert_lazily_like_cpu(lambda a, b: [a.t() + b.t()], 4, 4)
    assert strides(got) == strides(want)


def test_the_same_selections_broadcast_to_the_same_size():
    a, b = selections(DEV, 4, 1)
    with nothing_runs():
        assert (a + b).shape == (b * a - a + b).shape


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (torch.add, (2, 4)),
        (torch.add, (0, 4)),
        (torch.Tensor.add_, (1, 4)),
        (lambda a, _: a * a.new_ones(5, 3), (4, 4)),
    ],
)
def test_lengths_that_do_not_broadcast_are_refused(function, lengths):
    with pytest.raises(RuntimeError, match="must be 1 or match"):
        function(*selections(DEV, *lengths)).cpu()


@pytest.mark.parametrize("length", [1, 4])
def test_a_selection_is_put_where_another_mask_says(length):
    def run(device):
        x = noise(6, 3).to(device)
        x[(torch.arange(6) >= 2).to(device)] = selections(device, length)[0]
        return x

    with torch_limber.strict():
        got = run(DEV)
    torch.testing.assert_close(got.cpu(), run("cpu"))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its C++ broadcast_tensors asks for plain sizes")
def test_a_loss_takes_a_target_from_another_selection():
    def losses(a, b):
        return F.mse_loss(a, b), F.binary_cross_entropy_with_logits(a, b.sigmoid(), pos_weight=a.new_full([3], 2))

    assert_lazily_like_cpu(losses, 4, 4)


def test_broadcast_tensors_gives_views():
    def write_through(x):
        torch.broadcast_tensors(x, x[:, :1])[0].mul_(2)
        return x

    assert_like_cpu(write_through, noise(5, 3), dynamic=0)


@pytest.mark.parametrize("factor", [0.5, 0.6, 1.7, 0.29, math.pi])
def test_a_size_times_a_float_rounds_down_as_in_python(factor):
    size = through_mask(noise(100), 0, DEV, {}).size(0)
    assert int(math.floor(size * factor)) == math.floor(100 * factor)  # noqa: RUF046


@pytest.mark.long
def test_two_selections_broadcast_in_a_jax_function():
    def spread(x):
        return (x[x > 0] - x[x == x.max()]).square().sum()

    x = noise(9)
    assert float(torch_limber.to_jax(spread)(x.numpy())) == pytest.approx(spread(x).item())
