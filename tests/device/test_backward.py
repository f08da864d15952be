"""A backward pass that repeats is a trace. Nothing but its speed may tell."""

import gc
import random
import signal
import threading
import weakref

import pytest
import torch
from support import DEV, counting, in_new_process, noise, refusals, replaying, strides, to_host
from torch import nn
from torch.nn import functional

import torch_limber
from torch_limber._src import tuning
from torch_limber._src.record.dispatch import handlers
from torch_limber._src.runtime import report
from torch_limber._src.torch_internals import describing, gathering


def compare(step, steps=4, refusal=""):
    """`step` takes two leaves and its number, and calls `backward`."""

    def run(device, i):
        leaves = [noise(3, 4, seed=2 * i + place).to(device).requires_grad_() for place in (0, 1)]
        seen = step(*leaves, i)
        grads = [leaf.grad for leaf in leaves]
        return to_host([seen, grads]), [None if grad is None else (grad.dtype, strides(grad)) for grad in grads]

    with replaying():
        for i in range(steps):
            (got, our_layouts), (want, layouts) = run(DEV, i), run("cpu", i)
            torch.testing.assert_close(got, want)
            assert our_layouts == layouts
    assert refusal in refusals() if refusal else not refusals(), refusals()
    assert report.log.totals["trace"] and not torch_limber.metrics().size_reads


def _layers(device):
    torch.manual_seed(0)
    return nn.Sequential(*[part for _ in range(4) for part in (nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4))]).to(device)


@pytest.mark.parametrize("selects", [False, True])
def test_a_loop_stops_dispatching_its_backward_pass_and_keeps_its_program(selects, monkeypatch):
    op, calls = torch.ops.aten.tanh_backward.default, []
    handler = handlers.of(op)
    monkeypatch.setitem(handlers, id(op), lambda *call: calls.append(1) or handler(*call))

    def step(model, device, length):
        model.zero_grad()
        x = model[:3](noise(length, 4, seed=length).to(device))
        model[3:](x[x[:, 0] < 9] if selects else x).sin().mean().backward()
        return to_host([weight.grad for weight in model.parameters()])

    ours, theirs = _layers(DEV), _layers("cpu")
    with torch.profiler.profile():  # under which the engine runs
        step(ours, DEV, 11), step(ours, DEV, 12)
    assert not report.log.totals["trace"]
    with counting() as counts:
        for length in (13, 10, 14, 9, 15):
            calls.clear()
            torch.testing.assert_close(step(ours, DEV, length), step(theirs, "cpu", length))
    assert not calls and counts["compiles"] == counts["size_reads"] == 0


CHANGES = {
    "an operator": lambda x, y, i: (x * y).sin() if i % 2 else (x * y).cos(),
    "an edge": lambda x, y, i: x.sin() * y if i % 2 else y.sin() * x,
    "a detach": lambda x, y, i: x * y * (x if i % 2 else x.detach()),
    "which tensors are one": lambda x, y, i: x.detach().exp() * y + x * (y if i % 2 else x),
    "a constant": lambda x, y, i: functional.leaky_relu(x.add(y, alpha=i + 2), i / 8),
    "a dimension": lambda x, y, i: (x * y).softmax(i % 2),
    "a float": lambda x, y, i: x * (0.5 + i) + y / (2.0 - 3 * i),
    "a large float": lambda x, y, i: (x * (1e6 + 1e5 * i)) / 1e6 + y,
    "an int": lambda x, y, i: x * i + y / (i + 1),
    "a slice": lambda x, y, i: x[:, i % 3 :].sum() * y[i % 3],
    "sizes that were equal": lambda x, y, i: x[:2, : 2 + i // 2].sum(0) * y[0, 0],
    "what is broadcast": lambda x, y, i: x + y[: 1 if i % 2 else 3],
    "strides": lambda x, y, i: (x.t().contiguous().t() if i % 2 else x.t().clone().t()).exp() * y,
    "a copy": lambda x, y, i: x.exp().clone().copy_(y[i % 3]) * x,
    "a count": lambda x, y, i: (kept := x[y > 0]) * kept.mean() / (kept.shape[0] + 1),
    "a view as a mask": lambda x, y, i: x[(y > 0)[:, i]] * y[0],
    "a result that is unused": lambda x, y, i: (x * y).unbind()[i % 3],
    "how many are unbound": lambda x, y, i: (x * y)[:, : (3, 3, 4, 2)[i]].unbind(-1)[1],
    "how many are split off": lambda x, y, i: (x * y).flatten()[: (6, 5, 12, 2)[i]].split((2, 2, 3, 4)[i])[0],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_pass_that_differs_in_one_thing(change):
    compare(lambda *args: change(*args).sin().sum().backward())


@pytest.mark.long
@pytest.mark.parametrize(
    "split",
    [
        torch.unbind_copy,
        lambda x: x.chunk(4),
        lambda x: x.unsafe_chunk(4),
        lambda x: torch.split_copy(x, 2),
        lambda x: x.split([1] * len(x)),
        lambda x: x.tensor_split(len(x) - 1),
    ],
)
def test_each_way_to_split_gives_another_number_of_pieces(split):
    compare(lambda x, y, i: split((x * y).flatten()[: (5, 5, 8, 2)[i]].sin())[0].sum().backward())


def test_a_change_in_compiled_autograd_is_not_silent(monkeypatch):
    monkeypatch.setattr(describing.Describer, "begin_capture", lambda _: None)
    x = noise(3).to(DEV).requires_grad_()
    with replaying(), pytest.warns(UserWarning, match="cannot replay"):
        x.sin().sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_a_size_that_is_an_operators_own_number_is_not_read():
    def step(x, y, i):
        kept = x[y > 0]
        (kept.clamp(max=kept.shape[0]) if i % 2 else kept).sum().backward()

    compare(step, refusal="a size that only the device knows")


def test_counts_that_a_cut_has_found():
    def step(x, y, i):
        loss = x[y > 1.5 - i / 2].exp().sum()
        loss.item()
        loss.backward()

    compare(step, steps=6)


def test_several_roots_of_which_one_leads_to_another():
    def step(x, y, _):
        z = (x * y).sin()
        torch.autograd.backward([z, z.exp(), z, y], [x.detach()] * 4)

    compare(step)


def test_gradients_share_no_memory_with_each_other_or_with_the_roots():
    def step(x, y, _):
        given = torch.ones_like(x)
        (x + y).backward(given)
        x.grad.add_(1)
        (first, second), x.grad, y.grad = (x.grad, y.grad), None, None
        ((x + y) * 2).backward(given)
        y.grad.add_(1)
        return given, first, second

    compare(step)


def test_a_gradient_is_added_to_in_place():
    def step(x, y, _):
        old = x.grad = torch.ones_like(x)
        (y.exp() * x).sum().backward()
        return x.grad is old, old._version

    compare(step)


def test_a_gradient_has_the_strides_of_its_leaf():
    def step(x, y, i):
        leaf = (y.detach().t().contiguous().t() if i % 2 else y.detach()).requires_grad_()
        (x * leaf).sum().backward()
        return leaf.grad, strides(leaf.grad)

    compare(step)


def test_a_leaf_may_change_the_dtype_of_its_gradient():
    def step(x, y, i):
        leaf = y.detach().bfloat16().requires_grad_()
        leaf.grad_dtype = [torch.bfloat16, torch.float32, None, torch.float64][i]
        (x * leaf).sum().backward()
        return leaf.grad

    compare(step)


def test_a_leaf_with_two_nodes_gets_both_gradients():
    def step(x, y, i):
        z = x + y
        if i == 2:
            x.data = x.data.double()
            x.data = x.data.float()
        (z + x).exp().sum().backward()

    compare(step, refusal="between two of its uses")


def test_backward_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def step(x, y):
        torch.compiler.disable(lambda: (x * y).sin().sum())().backward()

    compare(lambda x, y, _: step(x, y), refusal="Dynamo captures none")


WATCHERS = {
    "retained": (lambda x, z: z.retain_grad(), "retains its gradient"),
    "before a node": (lambda x, z: z.grad_fn.register_prehook(lambda g: (2 * g[0],)), "has a hook"),
    "after a node": (lambda x, z: z.grad_fn.register_hook(lambda g, _: (2 * g[0], g[1])), "has a hook"),
    "a write to a view": (lambda x, z: [z[1].mul_(3), None][1], "view_fn"),
    "no formula": (lambda x, z: z + torch._C._functions.UndefinedGrad()(z.sin()), "has no formula"),
    "the CPU": (lambda x, z: z.cpu().sin().to(x.device), "another device"),
    "an index on the CPU": (lambda x, z: z[torch.tensor([2, 0])], "another device"),
    "a tensor for a number": (lambda x, z: z.sum() * torch.tensor(0.1, dtype=torch.float64), "another device"),
}


@pytest.mark.parametrize(("watch", "refusal"), WATCHERS.values(), ids=WATCHERS)
def test_what_a_trace_cannot_hold_is_left_to_the_engine(watch, refusal):
    def step(x, y, i):
        z = x * y
        other = watch(x, z) if i == 2 else None
        (other if torch.is_tensor(other) else z).exp().sum().backward()
        return z.grad if z.retains_grad else None

    compare(step, refusal=refusal)


def test_the_graph_is_freed_unless_it_is_kept():
    x = noise(3).to(DEV).requires_grad_()
    with replaying():
        for _ in range(2):
            x.grad, inner = None, x.exp()
            loss, storage = inner.sin().sum(), weakref.ref(inner._storage)
            del inner
            loss.backward(retain_graph=True)
            loss.backward()
            assert storage() is None
            with pytest.raises(RuntimeError, match="a second time"):
                loss.backward()
    torch.testing.assert_close(x.grad, (2 * x.exp().cos() * x.exp()).detach())


def test_a_write_to_a_saved_tensor_is_noticed():
    x = noise(3).to(DEV).requires_grad_()
    with replaying():
        x.exp().sum().backward()
        loss = (inner := x.exp()).sum()
        inner.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("part", [slice(None), 0])
def test_a_saved_gradient_that_the_pass_adds_to_is_noticed(part):
    x, y = (noise(3, seed=seed).to(DEV).requires_grad_() for seed in (0, 1))
    x.grad = torch.ones_like(x)
    with replaying(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ((y * x.grad[part]).sum() + x.sin().sum()).backward()


def test_a_pass_that_is_long_enough_to_be_cut_stays_with_the_engine(monkeypatch):
    monkeypatch.setattr(tuning, "SOFT_CALLS", 16)
    torch_limber.sync()
    x = noise(3).to(DEV).requires_grad_()
    for _ in range(4):
        y = x
        for _ in range(40):
            y = y.tanh()
        y.sum().backward()
        torch_limber.sync()
    assert not report.log.totals["trace"] and "too much was pending" in torch_limber.explain().details()


def test_a_late_error_takes_the_gradients_back_and_the_loop_goes_on():
    x = noise(3).to(DEV).requires_grad_()
    with replaying():
        for index in (0, 1, 7, 2):
            x.grad = None
            x[torch.tensor([index]).to(DEV)].exp().sum().backward()
            if index == 7:
                with pytest.raises(IndexError, match=r"test_backward\.py"):
                    torch_limber.sync()
                assert x.grad is None
    torch.testing.assert_close(x.grad.cpu(), noise(3).exp() * torch.tensor([0, 0, 1]))


def test_ctrl_c_while_a_graph_is_described_leaves_no_stand_in_in_it(monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    describe = describing.Describer.apply_functional
    monkeypatch.setattr(
        describing.Describer, "apply_functional", lambda *args: signal.raise_signal(signal.SIGINT) or describe(*args)
    )
    x = noise(3).to(DEV).requires_grad_()
    loss = functional.leaky_relu(x.sin(), 0.4321).sum()
    with replaying(), pytest.raises(KeyboardInterrupt):
        loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, (x.cos() * torch.where(x.sin() > 0, 1, 0.4321)).detach())


def test_a_loop_whose_graph_keeps_changing_is_seldom_recorded():
    choice, x = random.Random(0), noise(3).to(DEV).requires_grad_()
    for _ in range(60):
        y = x
        for _ in range(10):
            y = choice.choice([torch.sin, torch.cos, torch.tanh])(y)
        y.sum().backward()
    assert 0 < report.log.totals["trace"] < 10


def test_old_graphs_are_forgotten(monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_GRAPHS", 2)
    compare(lambda x, y, _: (x * y).sum().backward(), steps=1)
    first = weakref.ref(gathering._switch.graphs[0])
    compare(lambda x, y, i: x.add(y, alpha=i + 2).sum().backward())
    gc.collect()
    assert first() is None


def test_other_threads_keep_their_engine():
    stop, errors = threading.Event(), []

    def on_cpu():
        try:
            while not stop.wait(0.0005):
                x = torch.ones(2, requires_grad=True)
                (x * 3).sum().backward()
                assert x.grad.tolist() == [3, 3]
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=on_cpu)
    thread.start()
    try:
        compare(lambda x, y, _: (x * y).sin().sum().backward(), steps=100)
    finally:
        stop.set()
        thread.join()
    assert not errors


def test_the_users_own_compiled_autograd_still_works():
    program = """
    from torch._dynamo import compiled_autograd

    def step(device):
        x = torch.zeros(3, device=device, requires_grad=True)
        sum(x.sin() * 2 for _ in range(4)).sum().backward()
        print(x.grad.sum().item())

    for _ in range(3):
        step(DEV)
    assert "new arguments" in torch_limber.explain().details()
    with compiled_autograd._enable(lambda graph: graph):
        step("cpu"), step(DEV)
    step(DEV)
    """
    assert in_new_process(program).split() == ["24.0"] * 6
