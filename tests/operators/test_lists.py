"""A `foreach` or fused operator is one call on the tape."""

import random

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise, to_host

import torch_limber
from torch_limber._src import tuning
from torch_limber._src.runtime import pending

SHAPES = [(3, 4), (5,), (), (2, 1, 3)]


def _tensors(seed, shapes=SHAPES):
    return [noise(*shape, seed=seed + i) for i, shape in enumerate(shapes)]


def _calls():
    return pending.current().tape.calls


OPERATORS = {
    "number": lambda a, b, c: torch._foreach_mul(a, 2.5),
    "numbers": lambda a, b, c: torch._foreach_div_(a, [1.5, 2, -3.0, 4]),
    "tensor": lambda a, b, c: torch._foreach_mul_(a, b[2]),
    "alpha": lambda a, b, c: torch._foreach_add_(a, b, alpha=0.5),
    "itself": lambda a, b, c: torch._foreach_mul_(a, a),
    "read twice": lambda a, b, c: torch._foreach_addcmul_(a, b, b, 0.1),
    "values": lambda a, b, c: torch._foreach_addcdiv(a, b, c, [1.0, 2.0, 3.0, 4.0]),
    "packed values": lambda a, b, c: torch._foreach_addcdiv_(a, b, c, torch.tensor([1.0, 2.0, 3.0, 4.0])),
    "norm": lambda a, b, c: torch._foreach_norm(a, 2),
    "zero": lambda a, b, c: torch._foreach_zero_(a),
    "copy": lambda a, b, c: torch._foreach_copy_(a, b),
    "lerp": lambda a, b, c: torch._foreach_lerp_(a, b, 0.25),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_list_is_one_call(name):
    def run(device):
        a, b, c = ([x.to(device) for x in _tensors(seed)] for seed in (0, 10, 20))
        return OPERATORS[name](a, b, c), a, [x._version for x in a]

    got = run(DEV)
    assert len(_calls()) == 1
    torch.testing.assert_close(to_host(got), run("cpu"))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD], ids=lambda kind: kind.__name__)
def test_a_fused_step_does_not_grow_with_its_list(kind):
    def run(device, options={"momentum": 0.9} if kind is torch.optim.SGD else {}):
        weights, lengths = [x.to(device).requires_grad_() for x in _tensors(0)], []
        optimizer = kind(weights, lr=0.1, fused=True, **options)
        optimizer.register_step_post_hook(lambda *_: lengths.append(len(_calls())))
        for step in range(3):
            for weight, grad in zip(weights, _tensors(10 * step)):
                weight.grad = grad.to(device)
            optimizer.step()
        return weights, lengths[-1]

    got, length = run(DEV)
    assert length == (1 if kind is torch.optim.SGD else 2)  # Adam counts its steps first
    torch.testing.assert_close(to_host(got), to_host(run("cpu")[0]))


def _in_one_buffer(x):
    parts = list(x.clone().split(2))
    torch._foreach_add_(parts, parts[::-1])
    return parts


def _written_twice(x):
    y = x.clone()
    torch._foreach_mul_([y, y], [2.0, 3.0])
    return y


def _read_after_its_write(x):
    y, z = x.clone(), x + 1
    torch._foreach_add_([y, z], [z, y])
    return y, z


def _scaled_by_a_member(x):
    rows = [row.clone() for row in x[:, 0]]
    torch._foreach_mul_(rows, rows[1])
    return rows


def _views_of_their_own(x):
    wholes = [x.clone(), x * 2]
    torch._foreach_add_([wholes[0][1:3], wholes[1].T], [x[:2], x.T])
    copies = torch.ops.aten._foreach_copy([wholes[0][1:3]], [x[:2]])
    return wholes, copies, torch._foreach_add([x, x.long()], [True, 2])


@pytest.mark.parametrize(
    "function", [_in_one_buffer, _written_twice, _read_after_its_write, _scaled_by_a_member, _views_of_their_own]
)
def test_rows_that_share_memory_run_in_order(function):
    assert_like_cpu(function, noise(6, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("largest", [1000.0, torch.inf, torch.nan])
def test_unscaling_does_not_grow_with_its_list(dtype, largest):
    def run(device):
        grads = [(x * 1000).to(device, dtype) for x in (*_tensors(0), torch.tensor([largest / 1000]), noise(0))]
        found_inf, inv_scale = torch.zeros(1).to(device), torch.tensor([2.0**-26]).to(device)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, inv_scale)
        return grads, found_inf

    got = run(DEV)
    assert len(_calls()) == 5
    torch.testing.assert_close(to_host(got), run("cpu"), equal_nan=True, rtol=0, atol=0)


def test_rows_may_have_sizes_that_only_the_device_knows(plain_and_poison):
    def function(x):
        kept = [x[x[:, i] > 0] for i in (2, 0, 1)]
        before = len(_calls())
        torch._foreach_add_(kept, [1.0, 2.0, 3.0])
        results = torch._foreach_norm(kept[::-1]), torch._foreach_mul(kept, kept)
        assert x.is_cpu or len(_calls()) == before + 3
        return results

    assert_like_cpu(function, noise(9, 3))


def test_lists_of_other_sizes_share_a_trace_and_stop_compiling():
    traces = set()
    for length in range(20, 32):
        hosts = _tensors(0, [(length, 2), (length + 1,)])
        with counting() as counts:
            results = torch._foreach_exp([x.to(DEV) for x in hosts])
            traces.add(_calls()[-1].fragment.block)
            torch.testing.assert_close(to_host(results), torch._foreach_exp(hosts))
    assert len(traces) == 1
    assert counts["compiles"] == 0


def test_a_list_may_have_other_members_each_time():
    def run(device):
        generator, tensors = random.Random(0), [x.to(device) for x in _tensors(0)]
        for step in range(8):
            chosen = generator.sample(tensors, generator.randint(1, 4))
            torch._foreach_add_(chosen, [float(step + i) for i in range(len(chosen))])
        return tensors

    torch.testing.assert_close(to_host(run(DEV)), run("cpu"))


def test_a_late_error_takes_back_a_list_that_came_after_it():
    before, after = ([x.to(DEV) for x in _tensors(0)] for _ in range(2))
    torch._foreach_add_(before, 1.0)
    before[1][torch.tensor([7]).to(DEV)]
    torch._foreach_add_(after, 1.0)
    with pytest.raises(IndexError):
        torch_limber.sync()
    torch.testing.assert_close(to_host((before, after)), (torch._foreach_add(_tensors(0), 1.0), _tensors(0)))


def test_a_loop_of_lists_that_nobody_reads_is_cut_by_its_rows(monkeypatch):
    monkeypatch.setattr(tuning, "SOFT_CALLS", 16)
    torch_limber.sync()
    tensors = [x.to(DEV) for x in _tensors(0)]
    for _ in range(30):
        torch._foreach_add_(tensors, 1.0)
        assert len(_calls()) < 16 // len(tensors)
    torch.testing.assert_close(to_host(tensors), torch._foreach_add(_tensors(0), 30.0))
