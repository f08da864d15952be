import contextlib
import weakref

import pytest
import torch
from support import DEV, counting
from torch.utils.checkpoint import checkpoint

import torch_limber

LARGE = 1 << 19


def state():
    tensor = torch.ones(LARGE, device=DEV)
    torch_limber.sync()
    return tensor


def address(tensor):
    torch_limber.sync()
    return tensor._storage.value.data.unsafe_buffer_pointer()


def test_an_update_reuses_its_buffer():
    x = state()
    before = address(x)
    x.mul_(0.5).add_(2)
    assert address(x) == before and x[-1].item() == 2.5


def test_a_copy_that_was_taken_earlier_keeps_its_values():
    x, snapshots = state(), []
    for _ in range(3):
        snapshots.append(x.clone())
        x.add_(1)
        torch_limber.sync()
    assert [snapshot[0].item() for snapshot in (*snapshots, x)] == [1, 2, 3, 4]


def test_a_program_that_consumes_a_buffer_spares_it_when_it_is_still_needed():
    x = state()
    x.add_(1)
    torch_limber.sync()
    with counting() as counts:
        y = x + 1
        torch_limber.sync()
    assert counts["executions"] == 1 and (y[0].item(), x[0].item()) == (3, 2)


def test_a_failed_run_hands_the_old_state_back():
    x, table = state(), torch.arange(3.0).to(DEV)

    def step(index):
        x.add_(1)
        x.add_(table[torch.tensor([index]).to(DEV)])
        torch_limber.sync()

    step(2)
    with pytest.raises(IndexError):
        step(3)
    assert x[0].item() == 5
    step(1)
    assert x[0].item() == 7


def test_an_overflow_updates_the_state_once():
    x, ramp = state(), torch.arange(1 << 21).to(DEV)
    for count in (3, 3, 1 << 20):
        x.add_(ramp[ramp < torch.tensor(count).to(DEV)].sum().sign())
        torch_limber.sync()
    assert x[0].item() == 4


@pytest.mark.unit("program")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_its_activations_out_of_memory(reentrant):
    def most_memory(run):
        def block(x):
            for _ in range(4):
                x = (x @ weight).tanh()
            return x

        weight, x = torch.eye(16).to(DEV).requires_grad_(), torch.ones(1 << 12, 16).to(DEV).requires_grad_()
        torch_limber.reset_metrics()
        for _ in range(6):
            x = run(block, x)
        x.sum().backward()
        gradient = weight.grad.cpu()
        stats = [program.executable.get_compiled_memory_stats() for program in torch_limber.explain()._programs]
        return gradient, max(s.temp_size_in_bytes + s.output_size_in_bytes + s.argument_size_in_bytes for s in stats)

    want, plain = most_memory(lambda block, x: block(x))
    got, saved = most_memory(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(got, want)
    assert saved < 0.5 * plain


def test_a_run_lets_go_of_its_inputs():
    x = state()
    y, value = x + 1, weakref.ref(x._storage.value)
    del x
    assert y[:2].sum().item() == 4 and value() is None


@pytest.mark.unit("program")
def test_an_update_of_many_small_tensors_reuses_their_buffers_and_loses_nothing():
    def train(device):
        weights = [torch.full((3,), i / 7).to(device).requires_grad_() for i in range(70)]
        optimizer, kept = torch.optim.Adam(weights, lr=0.1), []
        for index in (0, 1, 2, 1, 7, 0, 2):
            optimizer.zero_grad()
            with contextlib.suppress(IndexError):
                sum(weight * weight for weight in weights)[torch.tensor([index]).to(device)].sum().backward()
                optimizer.step()
            kept += weights[5].detach().clone(), weights[6].detach().cpu().clone()
        return [x.detach().cpu() for x in (*kept, *weights)], optimizer, weights[9]

    got, optimizer, weight = train(DEV)
    torch.testing.assert_close(got, train("cpu")[0])
    mean = optimizer.state[weight]["exp_avg"]
    before = address(mean)
    optimizer.step()
    assert address(mean) == before
