"""Printing, conversions, grad modes, and what the device refuses to hold."""

import numpy as np
import pytest
import torch
from support import DEV, assert_like_cpu, noise, to_host
from torch import nn


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda x: x, "tensor([1., 2.], device='limber:0')"),
        (lambda x: x[x > 1].int(), "tensor([2], device='limber:0', dtype=torch.int32)"),
        (lambda x: x.long()[:0, None], "tensor([], device='limber:0', size=(0, 1), dtype=torch.int64)"),
        (lambda x: x.requires_grad_().sum(), "tensor(3., device='limber:0', grad_fn=<SumBackward0>)"),
        (nn.Parameter, "Parameter containing:\ntensor([1., 2.], device='limber:0', requires_grad=True)"),
    ],
)
def test_a_tensor_prints_as_an_accelerators_does(make, text):
    assert repr(make(torch.tensor([1.0, 2.0], device=DEV))) == text


def test_a_tensor_converts_to_python_numbers():
    x = torch.tensor([2.5, 0], device=DEV)
    assert (float(x[0]), int(x[0]), bool(x[1]), f"{x[0]:.2f}", "ab"[x[1].long()]) == (2.5, 2, False, "2.50", "a")
    assert [row.item() for row in x] == x.tolist() == x.numpy(force=True).tolist() and 2.5 in x


def test_memory_is_never_handed_out():
    x = torch.ones(2, device=DEV)
    for share in (torch.Tensor.numpy, lambda t: t.numpy(), np.asarray):
        with pytest.raises((TypeError, RuntimeError), match=r"cpu\(\)|subclasses"):
            share(x)
    for share in (torch.from_dlpack, np.from_dlpack):
        with pytest.raises(BufferError, match=r"cpu\(\)"):
            share(x)


def test_the_host_and_the_device_never_see_each_others_writes():
    host = torch.ones(3)
    x = host.to(DEV)
    host.add_(1)
    x.cpu().add_(5)
    x.numpy(force=True)[0] = 9
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.new_tensor([1, 2]),
        lambda x: x.new([1, 2]),
        lambda x: x.new(2, 3).zero_(),
        lambda x: x.new(),
        lambda x: x.type(torch.int16),
        lambda x: x.type(x.long().type()),
        lambda x: torch.ones(2, dtype=torch.int8).type_as(x),
        lambda x: torch.as_tensor(np.arange(3), device=x.device),
        lambda x: torch.tensor([x[0, 0], x[1, 1]], device=x.device),
        lambda x: torch.asarray(x, dtype=torch.float64, copy=True),
        lambda x: torch.zeros(2, 2, 3).copy_(x),
        lambda x: torch.linspace(x[0, 0], x[1, 1], 4, device="cpu"),
        lambda x: torch.ones_like(x.t(), device="cpu"),
        lambda x: torch.tensor([x.bfloat16().sum().item(), (x > 0).any().item(), (x * 1j).conj()[0, 1].item()]),
        lambda x: (x * 1j).conj().cpu().resolve_conj(),
        lambda x: x.new_zeros(2, 3, dtype=torch.cfloat).copy_((x.cpu() * 1j).conj()),
        lambda x: x.t().to("cpu", torch.int32, non_blocking=True),
        lambda x: x.new_zeros(2, 2, 3).copy_(torch.arange(3)),
    ],
)
def test_conversions_and_older_constructors(convert):
    assert_like_cpu(convert, noise(2, 3) * 5)


def test_inference_mode_marks_what_the_cpu_marks():
    def run(device):
        x = noise(4, 2).to(device)
        with torch.inference_mode():
            fresh, view = x * 2, x[1:]
            view.add_(1)
            made = [fresh, view, fresh.t(), x.detach(), x[x > 0], torch.ones(2).to(device), fresh.clone().resize_(3)]
            made += [x.unfold(0, 2, 1), x.clone().t_(), x.data]
        made += [fresh[0], fresh + 1]
        return to_host(made), [tensor.is_inference() for tensor in made], x._version

    torch.testing.assert_close(run(DEV), run("cpu"))


def test_autograd_notices_a_write_to_a_saved_tensor():
    x = torch.ones(3, device=DEV, requires_grad=True)
    y = x.exp()
    y[1:].detach().zero_()
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


def test_autocast_picks_the_cpus_dtypes():
    def run(device):
        x = noise(3, 3).to(device).requires_grad_()
        with torch.autocast(device, dtype=torch.bfloat16):
            low = x @ x
            made = [low, low + x, torch.cat([low, x]), torch.cat([low, low]), nn.functional.mse_loss(low, x), low.sum()]
            made.append(x.double() @ x.double())
        return [tensor.dtype for tensor in (*made, *torch.autograd.grad(made[4], x))]

    assert run(DEV) == run("cpu")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).to(DEV), "float4_e2m1fn_x2"),
        (lambda: torch.ones(2, device=DEV).to(torch.complex32), "complex32"),
        (lambda: torch.zeros(2, dtype=torch.complex32, device=DEV), "complex32"),
        (lambda: torch.ones(2, dtype=torch.half, device=DEV) == 1j, "complex32"),
        (lambda: torch.ones(4, dtype=torch.uint8, device=DEV).view(torch.bits8), "bits8"),
        (lambda: torch.empty(2, dtype=torch.qint8, device=DEV), "(?i)qint8|quantized"),
        (lambda: torch.ones(2, 2, device=DEV).copy_(torch.eye(2).to_sparse()), "(?i)sparse"),
        (lambda: torch.zeros_like(torch.ones(2, device=DEV), layout=torch.sparse_coo), "(?i)sparse"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_the_device_cannot_hold_is_refused_by_name(make, name):
    with pytest.raises((TypeError, RuntimeError), match=name):
        make()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
def test_one_element_of_a_view_is_read_from_its_place(dtype):
    def elements(x):
        padded = x[x[:, 0].real.float() > -9]
        views = x, x.t(), x[1:, ::2], padded, x.t().contiguous().t(), x.conj(), x.view(torch.uint8)
        return [view[i, j].item() for view in views for i in (0, -1) for j in (1, -1)]

    host = (noise(5, 3) * 3 + (1j * noise(5, 3, seed=1) if dtype.is_complex else 0)).to(dtype)
    assert elements(host.to(DEV)) == elements(host)
