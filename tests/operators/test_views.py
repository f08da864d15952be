"""Every view operator, read and written, forward and backward."""

import copy

import pytest
import torch
from support import DEV, assert_like_cpu, noise, nothing_runs, through_mask

import torch_limber

#: Each takes a tensor of sizes [4, 3, 6], whose first may depend on data.
VIEWS = {
    "view": lambda x: x.view(-1, 9),
    "flatten": lambda x: x.flatten(0, 1),
    "permute": lambda x: x.permute(2, 0, 1),
    "unsqueeze": lambda x: x[:, None, :1].squeeze(2),
    "slice": lambda x: x[1:, :, 1::2],
    "slice from the end": lambda x: x[-3:-1],
    "select": lambda x: x.select(0, -1)[:, 2],
    "narrow": lambda x: x.narrow(2, 1, 4).transpose(0, 1),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "diagonal across the first": lambda x: x.diagonal(-1, 0, 2),
    "unfold with gaps": lambda x: x.unfold(2, 2, 3),
    "unfold the first": lambda x: x.unfold(0, 2, 2),
    "as_strided": lambda x: x.as_strided((3, 2), (7, 17), 5),
    "view_as_complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2))[:, 1]),
    "negative": lambda x: torch.view_as_complex(x.view(-1, 3, 2)).conj().imag,
}
SHARED = {
    "expand": lambda x: x[:, :1].expand(2, -1, 5, -1),
    "overlapping windows": lambda x: x.unfold(0, 3, 1),
    "overlapping strides": lambda x: x.as_strided((3, 4), (2, 1), 1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_read_written_and_differentiated(name, poison):
    def program(x):
        base = x * 1
        view = VIEWS[name](base)
        before = view.clone()
        view.mul_(3)
        base.add_(1)
        return before, view, base

    # PyTorch's C++ asks for sizes in the backward of a write to a view.
    assert_like_cpu(program, noise(4, 3, 6), dynamic=0, grad=True, reads=1)


@pytest.mark.parametrize("name", SHARED)
def test_a_view_whose_elements_share_memory_is_read_filled_and_differentiated(name, poison):
    def program(x):
        filled = x.detach().clone()
        SHARED[name](filled).fill_(2)
        return SHARED[name](x), filled

    assert_like_cpu(program, noise(4, 3, 6), grad=True)


NEGATIVE_READS = pytest.mark.xfail(reason="PyTorch's C++ asks for plain sizes when it writes to a negative view")


@pytest.mark.parametrize("name", [pytest.param(n, marks=NEGATIVE_READS) if n == "negative" else n for n in VIEWS])
def test_views_and_writes_of_a_dynamic_tensor_read_no_size(name):
    x, host = through_mask(noise(4, 3, 6), 0, DEV, {}), noise(4, 3, 6)
    with nothing_runs():
        VIEWS[name](x).add_(1)
    VIEWS[name](host).add_(1)
    torch.testing.assert_close(x.cpu(), host)


def test_a_slice_may_start_at_a_size_that_only_the_device_knows(poison):
    def program(x):
        n = (x[0, 0] > 0).nonzero().shape[0]
        doubled = x[:, :, n:] * 2
        doubled.transpose(1, 2)[1:].add_(x[1:, :, n:].transpose(1, 2))
        x[..., :n] = 0
        return doubled.permute(2, 0, 1) + 0, x

    host = noise(4, 3, 6)
    with torch_limber.strict():
        got = program(host.to(DEV))
    torch.testing.assert_close([tensor.cpu() for tensor in got], list(program(host)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float16, torch.int64, torch.complex64])
def test_bytes_can_be_read_and_written_as_another_dtype(dtype, poison):
    def program(x):
        other = x[1:, 2:].view(dtype)
        other[0] = other[1].clone()
        return other.view(torch.uint8), x

    assert_like_cpu(program, noise(3, 6))


def test_a_conjugate_view_is_written_through(poison):
    def program(x):
        view = x.conj()[1:]
        view.add_(2j)
        x.imag[0] = 5
        return view.resolve_conj(), x, x.mH @ x

    assert_like_cpu(program, noise(3, 2, dtype=torch.complex64))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.resize_(2, 2),
        lambda x: x[1:].resize_(2, 2, 2, 3, memory_format=torch.channels_last).fill_(1),
        lambda x: x.resize_as_(x.new_empty(5, 4).t(), memory_format=torch.preserve_format)[-1:, -1:].zero_(),
        lambda x: x.t_().unsqueeze_(1).squeeze_(1),
        lambda x: x.as_strided_((2, 2), (1, 3), 1).neg_(),
        lambda x: x.set_(),
    ],
)
def test_a_tensor_changes_shape_in_place_and_its_aliases_do_not(change, poison):
    def program(x):
        alias = x[:]
        return change(x), alias

    assert_like_cpu(program, noise(3, 4))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[:1].expand(3, 4).add_(1),
        lambda x: x[:1].expand(3, 4).copy_(torch.ones(3, 4)),
        lambda x: torch.neg(x, out=x[:1].clone().expand(3, 4)),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x.view(-1)[:9].view(3, 3).add_(x.view(-1)[:9].view(3, 3).t()),
        lambda x: x.t().view(-1),
        lambda x: x.view(5, -1),
        lambda x: x.as_strided((4, 4), (4, 1)),
        lambda x: x.as_strided((2,), (-1,)),
        lambda x: x.select(1, 4),
        lambda x: x.permute(0, 0),
        lambda x: x.transpose(0, 2),
        lambda x: x.expand(2, 4),
        lambda x: x.unfold(0, 4, 1),
        lambda x: x.diagonal(0, 1, -1),
        lambda x: x.split([1, 1]),
        lambda x: x[:, 1:].view(torch.float64),
        lambda x: x.t().view(torch.int16),
        lambda x: torch.view_as_complex(x[:, 1:3]),
        lambda x: x.resize_(-1),
        lambda x: x.set_(x.long()),
    ],
)
def test_what_the_cpu_refuses_is_refused_and_changes_nothing(mistake):
    with pytest.raises((RuntimeError, IndexError)) as wanted:
        mistake(noise(3, 4))
    x = noise(3, 4).to(DEV)
    with pytest.raises(wanted.type):
        mistake(x)
    assert torch.equal(x.cpu(), noise(3, 4))


def test_an_expanded_selection_may_be_written_to_only_if_it_turns_out_empty():
    x = torch.ones(3).to(DEV)
    assert x[x < 0].expand(2, -1).add_(1).tolist() == [[], []]
    with pytest.raises(RuntimeError, match="single memory location"):
        x[x > 0].expand(2, -1).add_(1).cpu()


def test_signs_are_kept_or_resolved_where_the_cpu_does_so():
    def handled(x):
        twin, rebound = copy.deepcopy([x.conj()[1:], x.conj().imag]), x.clone()
        rebound.data = x.conj()
        made = *twin, rebound, x.clone().conj().set_(x), x.new_empty(0).set_(x.conj())
        elements = torch.tensor([x.conj()[0, 1], x.conj().imag[1, 1]])
        return [(t + 0, t.is_conj(), t.is_neg()) for t in made], elements

    assert_like_cpu(handled, noise(3, 2, dtype=torch.complex64))


@pytest.mark.parametrize("length", [6, 7, 12])
def test_a_result_is_laid_out_as_on_the_cpu_where_two_strides_are_equal(length):
    def results(x):
        windows = x.unfold(0, 4, 1)
        return windows + 1, windows * windows, windows.t().exp(), windows.flip(0)

    assert [y.stride() for y in results(noise(length).to(DEV))] == [y.stride() for y in results(noise(length))]
