"""A traced function gives what the function gives, and its Python runs only when it is recorded."""

import pytest
import torch
from support import DEV, counting, noise, strides, to_host
from torch.nn import functional

import torch_limber
from torch_limber._src.replay import Traced


class Counted(Traced):
    def __init__(self, function):
        def counted(*args):
            self.runs += 1
            return function(*args)

        super().__init__(counted)
        self.runs = 0


def compare(function, cases, grad=False, between=lambda results: None):
    """Calls a function with each case's arguments on both devices. Gives how often its Python ran on this one."""
    traced = Counted(function)

    def run(call, device, case):
        args = case(device) if callable(case) else [a.clone().to(device) if torch.is_tensor(a) else a for a in case]
        leaves = [a.requires_grad_() for a in args if grad and torch.is_tensor(a) and a.is_floating_point()]
        results = list(call(*args))
        between(results)
        if grad:
            loss = sum(r.sin().sum() for r in results if torch.is_tensor(r) and r.requires_grad)
            results += torch.autograd.grad(loss, leaves, allow_unused=True)
        return [*results, *args]

    for case in cases:
        got, want = run(traced, DEV, case), run(function, "cpu", case)
        torch.testing.assert_close(to_host(got), to_host(want), rtol=1e-4, atol=1e-5)
        pairs = [(a, b) for a, b in zip(got, want) if torch.is_tensor(b)]
        assert [(strides(a), a.requires_grad) for a, _ in pairs] == [(strides(b), b.requires_grad) for _, b in pairs]
    return traced.runs


def attend(x, weight, table):
    x = x + table[: x.shape[1]]
    heads = functional.linear(x, weight).view(len(x), -1, 2, 2).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)[:, -1] / x.shape[1] ** 0.5, x.shape[1] + 1


@pytest.mark.parametrize(("grad", "runs"), [(False, 2), (True, 4)])
def test_one_trace_serves_every_length(grad, runs):
    cases = [(noise(2, n, 4, seed=n), noise(4, 4), noise(20, 4)) for n in (5, 7, 4, 2, 16, 9)]
    assert compare(attend, cases, grad) == runs


def test_lengths_may_meet_and_be_zero_or_one():
    def function(x, y):
        scores = (x @ y.t()).softmax(-1)
        return [scores.sum(0) / (x.shape[0] + 1) if x.shape[0] > 6 else scores.flatten()[::2], scores[1:, :3].squeeze()]

    lengths = [(4, 4), (5, 5), (3, 7), (9, 4), (1, 2), (0, 3), (8, 8), (2, 2), (7, 2), (2, 7)]
    compare(function, [(noise(n, 4), noise(m, 4, seed=1)) for n, m in lengths])


def test_a_size_that_follows_from_another_is_found_out():
    def function(old, new, mask):
        return [torch.cat([old, new]) * mask]

    assert compare(function, [(noise(n), noise(1), noise(n + 1)) for n in (3, 4, 5, 8)]) == 2
    with pytest.raises(RuntimeError, match="must match"):
        compare(function, [(noise(n), noise(1), noise(m)) for n, m in ((3, 4), (4, 5), (5, 7))])


def test_floats_and_ints_that_change_are_parameters():
    def update(rate, step, weight, gradient):
        weight.mul_(1 - rate * 0.1).add_(gradient, alpha=-rate / (1 - 0.9**step))
        return [gradient * step, rate * 2]

    assert compare(update, [(0.1 / i, i, noise(3), noise(3, seed=i)) for i in range(2, 8)]) == 2


def test_a_scalar_that_changes_keeps_the_key_of_plain_code():
    def function(x, rate, n):
        return [x * (rate / 3) + n * 2]

    x, traced = noise(3).to(DEV), Traced(function)
    for rate, n in [(0.3, 3), (0.7, 5)]:
        function(x, rate, n)[0].cpu()
    with counting() as counts:
        for rate, n in [(0.9, 6), (1.1, 7), (1.3, 9)]:
            torch.testing.assert_close(traced(x, rate, n)[0].cpu(), function(noise(3), rate, n)[0])
    assert counts["compiles"] == 0


def test_an_int_that_outgrows_64_bits_is_left_to_the_function():
    compare(lambda x, n: [x * (n * n)], [(noise(2), n) for n in (3, 4, 5, 3_500_000_000, 6)])


@pytest.mark.parametrize(
    ("function", "dtype", "bad"),
    [
        (lambda x, n: x.clone().fill_(n), torch.int8, 128),
        (lambda x, n: torch.full_like(x, n), torch.int8, 128.5),
        (lambda x, n: x.masked_fill(x > 1, n), torch.uint8, 256),
        (lambda x, n: x.masked_fill(x > 1, n * n), torch.int32, 50_000),
        (lambda x, n: x.masked_fill(x > 1, n * 1000), torch.half, 66.0),
        (lambda x, n: x ** (9 - n), torch.int64, 10),
        (lambda x, n: torch.celu(x, 9 - n), torch.float, 9.0),
    ],
)
def test_a_scalar_that_the_cpu_refuses_is_refused_after_good_ones(function, dtype, bad):
    x, traced = torch.tensor([1, 2], dtype=dtype), Counted(lambda x, n: [function(x, n)])
    for call in (lambda n: function(x.to(DEV), n), lambda n: traced(x.to(DEV), n)[0]):
        for n in map(type(bad), (3, 4, 5, 6)):
            torch.testing.assert_close(call(n).cpu(), function(x, n))
        assert traced.runs <= 2
        for refusing in (call, lambda n: function(x, n)):
            with pytest.raises(RuntimeError):
                refusing(bad)
        torch.testing.assert_close(call(type(bad)(7)).cpu(), function(x, type(bad)(7)))


def test_a_scalar_that_no_kernel_refuses_needs_one_trace_for_every_sign_and_size():
    rates = 0.5, 0.25, -3.0, 0.0, 200.0, -4e4
    assert compare(lambda x, rate: [x.masked_fill(x > 0, rate) * rate], [(noise(3), rate) for rate in rates]) == 2


def test_a_float_that_is_compared_is_guarded():
    compare(lambda x, gain: [x * gain if gain > 0 else x], [(noise(3), gain) for gain in (1.0, 2.0, -1.0, -0.0, 3.0)])


def test_lists_are_traced():
    def update(rate, *tensors):
        torch._foreach_add_(list(tensors[:2]), list(tensors[2:]), alpha=rate)
        return torch._foreach_norm(list(tensors[:2]))

    assert compare(update, [(0.1 * n, noise(n), noise(2, 3), noise(n), noise(2, 3)) for n in range(2, 6)]) == 2


def test_writes_reach_aliases_and_results_stay_views():
    def function(a, b):
        a.add_(1)
        both = torch.cat([a, b])
        return a * b, a[1:].t(), b, both[:2], both[1:], b.detach()

    def case(pick):
        return lambda device: pick(noise(4, 3).to(device))

    def write(results):
        for result in results[1:]:
            result.mul_(2)

    picks = (lambda x: (x[:3], x[:3].clone()), lambda x: (x[:3], x[1:]), lambda x: (x[1:].t(), x[:3]), lambda x: (x, x))
    assert compare(function, [case(pick) for pick in picks] * 2, between=write) == 4


def test_a_view_that_is_given_another_storage_is_not_taken_for_one_of_its_base():
    def function(a, b):
        return [a[0].set_(b)]

    compare(function, [(noise(4, 3), noise(2, 3) + n) for n in range(2)])


def test_a_write_is_seen_by_autograd():
    double, x = Traced(lambda x: [x.mul_(2)]), noise(3).to(DEV)
    loss = (noise(3).to(DEV).requires_grad_() * x).sum()
    double(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_replays_draw_what_the_function_draws():
    def function(x):
        return [functional.dropout(x, 0.5) + torch.rand_like(x)]

    def draws(call):
        torch.manual_seed(1)
        leaves = [torch.ones(n, device=DEV, requires_grad=True) for n in (40, 40, 50, 60)]
        results = [call(x)[0] for x in leaves]
        slopes = torch.autograd.grad(sum(map(torch.sum, results[:2])), leaves[:2])
        again = torch.autograd.grad(sum(map(torch.sum, results[2:])), leaves[2:], create_graph=True)
        return to_host([results, slopes, again, torch.rand(3, device=DEV)])

    torch.testing.assert_close(draws(Traced(function)), draws(function), rtol=0, atol=0)


@pytest.mark.parametrize("is_cut", [False, True])
def test_sizes_that_the_device_finds_cross_the_edges_unread(is_cut):
    def function(x, weight):
        hidden = x @ weight
        return [hidden[hidden[:, 0] > 0].tanh()]

    def case(rows, least):
        def arguments(device):
            x = noise(rows, 3, seed=rows).to(device)
            return x[x[:, 1] > least], noise(3, 2).to(device)

        return arguments

    with counting() as counts:
        cases = [case(20, 0), case(24, -1), case(22, 9), case(21, 0.5), case(23, 0)]
        runs = compare(function, cases, grad=True, between=lambda _: is_cut and torch_limber.sync())
    assert runs <= 6 and counts["size_reads"] == 0


def test_a_mask_gives_one_size_inside_and_outside():
    select = Traced(lambda x, mask: [x[mask], (own := x > 0), x[own]])
    with counting() as counts:
        for n in (6, 7, 8):
            x = noise(n, seed=n)
            moved, first, second = x.to(DEV), (x < 1).to(DEV), (x < 1).to(DEV)
            before = moved[first]
            kept, own, positive = select(moved, first)
            totals = kept + before, select(moved, second)[0] + moved[second], positive + moved[own]
            torch.testing.assert_close(to_host(totals), (2 * x[x < 1], 2 * x[x < 1], 2 * x[x > 0]))
    assert counts["size_reads"] == 0


def test_an_error_names_its_line_and_keeps_the_writes_before_it():
    def function(ids, table, before, after):
        before.add_(1)
        rows = functional.embedding(ids, table)
        return [after.add_(rows.sum())]

    traced, table = Traced(function), torch.ones(5, 1, device=DEV)
    before, after = torch.zeros(1, device=DEV), torch.zeros(1, device=DEV)
    traced(torch.tensor([1]).to(DEV), table, before, after)
    with pytest.raises(IndexError, match=f"test_traces.py:{function.__code__.co_firstlineno + 2}"):
        traced(torch.tensor([7]).to(DEV), table, before, after)[0].cpu()
    assert (before.item(), after.item()) == (2, 1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: [x * x.sum().item()], "a value was read"),
        (lambda x: [x * len(x[x > 0])], "reads a size"),
        (lambda x: [x.unsqueeze_(0)], "changes the layout"),
        (lambda x: [x + 1, torch.ones(2)], "another device"),
        (lambda x: [x + torch.rand(()) * 0], "random numbers on the CPU"),
    ],
)
def test_what_cannot_be_traced_runs_as_usual_and_explain_says_why(function, reason):
    torch_limber.reset_metrics()
    assert compare(function, [[noise(5, seed=seed)] for seed in range(3)]) == 4
    assert reason in torch_limber.explain().details()


def test_a_tensor_that_is_not_given_is_not_frozen():
    hidden = torch.zeros(2, device=DEV)
    traced = Traced(lambda x: [x + hidden.add_(1)])
    assert [traced(torch.zeros(2, device=DEV))[0].tolist() for _ in range(2)] == [[1, 1], [2, 2]]


def test_a_constant_is_new_on_each_call():
    traced = Traced(lambda: [torch.tensor([1.0, 2.0], device=DEV), torch.empty(2, device=DEV)])
    assert [traced()[0].add_(1).tolist() for _ in range(3)] == [[2, 3]] * 3


class TestBackward:
    def test_a_result_without_a_gradient_gives_none(self):
        traced, x, y = Traced(lambda x, y: [x.sin(), y.sqrt()]), *(torch.zeros(2, device=DEV) for _ in range(2))
        first, second = traced(x.requires_grad_(), y.requires_grad_())
        first.sum().backward()
        assert x.grad.tolist() == [1, 1] and y.grad is None
        second.sum().backward()
        assert y.grad.isinf().all()
        with pytest.raises(RuntimeError, match="a second time"):
            first.sum().backward()

    @pytest.mark.parametrize("written", [0, 1])
    def test_a_saved_tensor_may_not_be_written_to(self, written):
        x = noise(3).to(DEV).requires_grad_() * 1
        [y] = Traced(lambda x: [x.sin().tanh()])(x)
        (x, y)[written].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    def test_a_second_derivative_sees_the_buffers_as_they_were(self):
        def function(x, scale):
            scale.add_(1)
            return [x.pow(3) * scale.clone()]

        def run(call, device):
            x, scale = noise(3).to(device).requires_grad_(), torch.ones(3, device=device)
            total = sum(call(x, scale)[0].sum() for _ in range(2))
            total.item()
            [slope] = torch.autograd.grad(total, x, create_graph=True)
            return to_host([torch.autograd.grad(slope.square().sum(), x), scale])

        torch.testing.assert_close(run(Traced(function), DEV), run(function, "cpu"))

    def test_a_custom_gradient_of_a_view_is_kept(self):
        class Reverse(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.view_as(x))
            backward = staticmethod(lambda ctx, gradient: -gradient)

        compare(lambda x: [Reverse.apply(x)], [[noise(3)]] * 2, grad=True)

    def test_views_of_one_result_share_their_history(self):
        def write(results):
            results[0].mul_(3)

        function = lambda x: ((y := x * 2)[1:], y[:2], x[0])  # noqa: E731
        assert compare(function, [[noise(n, 2)] for n in (3, 4, 5)], grad=True, between=write) == 4

    @pytest.mark.parametrize("way", ["hook", "retain_grad", "grad", "inputs"])
    def test_a_result_sees_the_gradient_that_comes_by_way_of_another(self, way):
        def run(call, device):
            x, seen = noise(3).to(device).requires_grad_(), []
            hidden, loss = call(x)
            total = loss + hidden.sum()
            if way == "hook":
                hidden.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
            if way == "retain_grad":
                hidden.retain_grad()
            if way == "grad":
                return to_host(torch.autograd.grad(total, [hidden, x]))
            total.backward(inputs=[hidden, x] if way == "inputs" else None)
            return to_host([x.grad, seen or hidden.grad])

        function = lambda x: ((hidden := x.sin()), hidden.square().sum())  # noqa: E731
        torch.testing.assert_close(run(Traced(function), DEV), run(function, "cpu"))
