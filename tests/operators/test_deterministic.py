"""`torch.use_deterministic_algorithms(True)`, where it is turned on after the same calls have been cached."""

import io

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, counting, noise, replaying, to_host

import torch_limber

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.uint64, torch.bfloat16, torch.complex64]


def unwritten(x):
    return (
        [x.new_empty(3, dtype=dtype) for dtype in DTYPES],
        x.new_empty(3, dtype=torch.float8_e4m3fn).float(),
        torch.empty_like(x.t()),
        torch.empty_strided((2, 2), (0, 3), device=x.device),
        torch.empty(5, out=x[0].clone()),
        x.clone().resize_(4, 4),
        x.clone()[1:].resize_as_(x),
        x.clone().resize_(2).resize_(3, 3),
        x.gt(0).flatten()[:8].view(torch.int16).resize_(7),
    )


def test_new_memory_is_filled_as_on_the_cpu(deterministic):
    unwritten(noise(3, 3).to(DEV))
    deterministic()
    assert_like_cpu(unwritten, noise(3, 3))


def test_new_memory_of_a_size_from_data_is_filled(deterministic, poison):
    deterministic()
    assert_like_cpu(lambda x: (torch.empty_like(x), x.clone().resize_(x.shape[0] + 2, 3)), noise(4, 3), dynamic=0)


def test_filling_can_be_turned_off(deterministic):
    deterministic(fills=False)
    assert torch.empty(2, device=DEV).resize_(3).tolist() == [0, 0, 0]


def test_a_compiled_function_notices_each_switch(deterministic):
    compiled, x = torch.compile(lambda x: torch.empty_like(x).isnan() & (x == x)), noise(3).to(DEV)
    seen = []
    for switch in (lambda: None, deterministic, lambda: deterministic(fills=False)):
        switch()
        seen += [compiled(x).all().item() for _ in range(3)]
    assert seen == [False] * 3 + [True] * 3 + [False] * 3


def test_a_replayed_backward_pass_notices_the_mode(deterministic):
    def step(device):
        x, source = (noise(n).to(device).requires_grad_() for n in (4, 2))
        loss = x.put(torch.tensor([0, 2]).to(device), source).square().sum()
        return lambda: loss.backward()  # the derivative is another `put`

    with replaying():
        for _ in range(3):
            step(DEV)()
        passes = [step(device) for device in ("cpu", DEV)]
        deterministic()
        for backward in passes:
            with pytest.raises(RuntimeError, match="deterministic"):
                backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: x.put(index, x),
        lambda x, index: x.put_(index, x + 1),
        lambda x, index: F.max_unpool1d(x[0, 0], index[0, 0], 1),
        lambda x, index: F.max_unpool3d(x, index, 1),
    ],
    ids=["put", "put_", "max_unpool1d", "max_unpool3d"],
)
@pytest.mark.parametrize("device", ["cpu", DEV])
def test_what_may_write_an_element_twice_is_refused_or_warned_of(call, device, deterministic):
    x, index = noise(1, 1, 1, 2).to(device), torch.tensor([[[[1, 0]]]]).to(device)
    call(x, index)
    deterministic()
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        call(x, index)
    deterministic(warn_only=True)
    with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
        call(x, index)


def test_a_loop_with_uploads_of_changing_length_keeps_its_programs(deterministic):
    def steps(lengths):
        for length in lengths:
            optimizer.zero_grad()
            F.dropout(model(noise(length, 3).to(DEV))).sum().backward()
            optimizer.step()
        torch_limber.sync()

    deterministic()
    model = torch.nn.Linear(3, 2).to(DEV)
    optimizer = torch.optim.SGD(model.parameters())
    steps([30, 27, 31, 29])
    with counting() as counts:
        steps([26, 28, 25])
    assert counts["compiles"] == 0


def test_a_file_loads_with_its_values(deterministic):
    deterministic()
    torch.save(want := [noise(3, 2).t(), torch.arange(4)[1:]], file := io.BytesIO())
    torch.testing.assert_close(to_host(torch.load(io.BytesIO(file.getvalue()), map_location=DEV)), want)
