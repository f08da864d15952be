"""A backward pass is replayed between its hooks and custom functions, and for `autograd.grad`."""

import os
import random
import weakref
from unittest import mock

import pytest
import torch
from support import DEV, noise, refusals, replaying, strides, to_host
from torch.utils.checkpoint import checkpoint

from torch_limber._src import tuning
from torch_limber._src.runtime import report


def compare(step, refusal=""):
    """`step` takes two leaves, and a list for all that its hooks see."""

    def run(device, i):
        leaves = [noise(3 + i % 3, 4, seed=2 * i + place).to(device).requires_grad_() for place in (0, 1)]
        seen = []
        found = [step(*leaves, seen), seen, [leaf.grad for leaf in leaves]]
        return to_host(found), [leaf.grad is not None and strides(leaf.grad) for leaf in leaves]

    with replaying():
        for i in range(5):
            (got, our_layouts), (want, layouts) = run(DEV, i), run("cpu", i)
            torch.testing.assert_close(got, want)
            assert our_layouts == layouts
    if refusal is not None:
        assert refusal in refusals() if refusal else report.log.totals["trace"] and not refusals(), refusals()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, y):
        ctx.factor = factor
        ctx.save_for_backward(x, None, result := (x * y).tanh())
        return result, x + y

    @staticmethod
    def backward(ctx, first, second):
        x, nothing, result = ctx.saved_tensors
        assert nothing is None and ctx.needs_input_grad[:2] == (True, False) and not torch.is_grad_enabled()
        return ctx.factor * first * result + second, None, (x * first).double()


class Spending(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x.cos()) or x.sin())
    backward = staticmethod(lambda ctx, gradient: ctx.saved_tensors[0].mul_(gradient))


class Stopped(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: None)


class Telling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen, has_zeros):
        ctx.seen = seen
        ctx.set_materialize_grads(has_zeros)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen.append(gradient)
        return gradient, None, None


def _hooks(x, y, seen):
    z = x * y
    z.register_hook(lambda g: seen.append(g.clone()))
    z.register_hook(lambda g: 2 * g)
    x.register_hook(lambda g: seen.append(y.grad is None) or g + 1)
    y.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.neg_().clone()))
    y.register_post_accumulate_grad_hook(lambda leaf: seen.append(x.grad is None))
    return z.exp() + z * x


def _hook_sets_grad(x, y, seen):
    x.grad, z = torch.ones_like(x), (x * y).sin()
    z.register_hook(lambda g: setattr(x, "grad", None) or setattr(y, "grad", g.clone()))
    return z.exp()


def _hook_keeps_gradient(x, y, seen):
    (z := x + y).register_hook(seen.append)
    x.register_post_accumulate_grad_hook(lambda leaf: [leaf.grad.zero_(), None][1])
    return z.exp()


def _steps_in_backward(x, y, seen):
    for _ in range(2):
        x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.detach().sub_(leaf.grad).clone()))
    return Spending.apply(x.sin() * y)


def _several(x, y, seen):
    a, b, unused = x.sin(), (x * y).cos(), y.exp()
    torch.autograd.graph.register_multi_grad_hook((a, b, unused), lambda grads: seen.append(list(grads)))
    return a * b


def _callback(x, y, seen):
    engine = torch.autograd.Variable._execution_engine
    (z := x * y).register_hook(lambda _: engine.queue_callback(lambda: seen.append(x.grad.clone())))
    return z.exp()


def _saved_hooks(x, y, seen):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: seen.append(y.grad is None) or 2 * t):
        return x.sin().exp() * y.cos()


def _checkpoints(x, y, seen, use_reentrant=False):
    for _ in range(3):
        x = checkpoint(lambda x: seen.append(True) or (x * y).sin().exp() + x, x, use_reentrant=use_reentrant)
    return x


def _no_gradient(x, y, seen):
    (z := x * 2).register_hook(seen.append)
    x.register_post_accumulate_grad_hook(seen.append)
    return Stopped.apply(Telling.apply(z, seen, False)) + Stopped.apply(Telling.apply(y, seen, True))


def _hook_keeps_an_alias(x, y, seen):
    x.register_hook(lambda g: seen.append(g.detach()))
    y.register_hook(lambda g: seen.append(g[:1]))
    for leaf in (x, y):
        leaf.register_post_accumulate_grad_hook(lambda leaf: [leaf.grad.zero_(), None][1])
    return (x * y).exp()


def _hook_freezes_a_leaf(x, y, seen):
    (z := x * y).register_hook(lambda _: [x.requires_grad_(False), None][1])
    x.register_post_accumulate_grad_hook(lambda _: seen.append(1))
    return z.exp()


PAUSED = {
    "a hook keeps an alias": _hook_keeps_an_alias,
    "a hook freezes a leaf": _hook_freezes_a_leaf,
    "hooks": _hooks,
    "a hook sets .grad": _hook_sets_grad,
    "a hook keeps its gradient": _hook_keeps_gradient,
    "writes to what has been used": _steps_in_backward,
    "a hook on several": _several,
    "a callback": _callback,
    "saved tensors' hooks": _saved_hooks,
    "checkpoints": _checkpoints,
    "reentrant checkpoints": lambda *args: _checkpoints(*args, use_reentrant=True),
    "a function": lambda x, y, _: torch.mul(*Scaled.apply(x.sin(), 3.0, y)),
    "no gradient": _no_gradient,
    "a selection": lambda x, y, seen: Telling.apply(x[y > 0].sin(), seen, True).exp(),
}


@pytest.mark.parametrize("forward", PAUSED.values(), ids=PAUSED)
def test_python_inside_a_pass_sees_what_it_sees_on_the_cpu(forward):
    compare(lambda *args: forward(*args).sum().backward())


def test_a_pass_that_is_not_worth_a_trace_hands_its_gradients_over_too():
    @mock.patch.object(tuning, "LEAST_BETWEEN_PAUSES", 100)
    def step(*args):
        _hook_keeps_an_alias(*args).sum().backward()

    compare(step, refusal=None)


@pytest.mark.parametrize("is_tied", [False, True])
def test_sparse_gradients_accumulate(is_tied):
    def run(device):
        table, scale = (noise(6, 3, seed=seed).to(device).requires_grad_() for seed in (0, 1))
        for i in range(5):
            rows = torch.nn.functional.embedding(torch.tensor([0, i], device=device), table, sparse=True)
            ((table if is_tied else scale).cos().sum() * rows.sin()).sum().backward()
        return table.grad.layout, table.grad.to_dense().cpu()

    with replaying():
        (layout, got), (wanted, want) = run(DEV), run("cpu")
    assert layout == wanted
    torch.testing.assert_close(got, want)


def test_a_function_with_an_unused_result_is_left_to_the_engine():
    compare(lambda x, y, _: Scaled.apply(x, 3.0, y)[0].sum().backward(), refusal="has no gradient")


def test_a_reentrant_checkpoint_whose_inputs_are_packed_is_left_to_the_engine():
    def packed(x, y, seen):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            loss = _checkpoints(x.sin(), y, seen, use_reentrant=True).sum()
        loss.backward()

    compare(packed, refusal="saved tensors have hooks")


@pytest.mark.parametrize("seed", range(int(os.environ.get("PASS_SEEDS", 6))))
def test_random_graphs(seed):
    def step(x, y, seen):
        coin, made = random.Random(seed), [x.double(), y.double()]

        def hooked(a, _):
            a.register_hook(lambda g: seen.append(g.clone()) or g * 0.5)
            return a.sin()

        ways = [
            *(torch.mul, torch.add, hooked),
            lambda a, b: (a @ b.t()).softmax(0) @ b,
            lambda a, b: torch.stack([a, b]).tanh().unbind()[0],
            lambda a, b: a + b[b > 0].sum().tanh(),
            lambda a, b: Telling.apply(a, seen, True) - b[0],
            lambda a, b: Spending.apply(a * b),
            lambda a, b: checkpoint(lambda a: (a * b).sin() + a, a, use_reentrant=False),
            lambda a, b: checkpoint(lambda a, b: a.cos() * b, a, b, use_reentrant=True),
        ]
        for _ in range(10):
            made.append(coin.choice(ways)(*coin.choices(made[-4:], k=2)))
        if coin.random() < 0.5:
            x.grad = torch.ones_like(x)
        sum(coin.choices(made, k=2), made[-1]).sum().backward()

    compare(step, refusal=None)


def _with_other_dtype(x, y):
    x.grad_dtype = torch.float64
    return torch.autograd.grad((x * y.double()).sum(), [x, y])


ASKING = {
    "leaves": lambda x, y: torch.autograd.grad((x * y).sin().sum(), [y, x, y]),
    "one leaf": lambda x, y: torch.autograd.grad((x.exp() * y.cos()).sum(), x),
    "on the way": lambda x, y: torch.autograd.grad(((z := x * y).sin() * z).sum(), [z, x]),
    "a root": lambda x, y: torch.autograd.grad([z := x * y, z.sin()], [z, y], [x.detach(), y.detach()]),
    "unused": lambda x, y: torch.autograd.grad(x.sin().sum(), [x, y, y * 2], allow_unused=True),
    "dtypes": _with_other_dtype,
    "inputs": lambda x, y: (x.exp() * y).sum().backward(inputs=[y]),
}


@pytest.mark.parametrize("ask", ASKING.values(), ids=ASKING)
def test_a_pass_for_some_tensors(ask):
    compare(lambda x, y, _: ask(x, y))


def test_passes_that_differ_only_in_what_is_asked_for():
    def step(x, y, seen):
        for asked in ([x], [x, y * 2], [x, y, y], [x], [y, x]):
            seen += torch.autograd.grad(x.sin().sum(), asked, allow_unused=True)
        for inputs in (None, [x, y]):
            x.grad = y.grad = None
            Telling.apply(x * y, seen, True).sum().backward(inputs=inputs)
            seen.append(x.grad)

    compare(step, refusal=None)


def test_a_pass_for_some_tensors_with_a_hook_is_left_to_the_engine():
    compare(lambda x, y, seen: torch.autograd.grad(_hooks(x, y, seen).sum(), [x]), refusal="some tensors only")


def _written(x):
    (z := (saved := x.exp()).sin() + 1).register_hook(lambda _: [saved.detach().zero_(), None][1])
    return z


def _resized(x):
    (z := x.exp()).register_hook(lambda g: g[:1])
    return z


def _raising(x):
    (z := x.exp()).register_hook(lambda _: [][0])
    return z


@pytest.mark.parametrize(
    ("forward", "error", "words"),
    [(_written, RuntimeError, "inplace"), (_resized, RuntimeError, "size of value"), (_raising, IndexError, "list")],
)
@pytest.mark.parametrize("device", ["cpu", DEV])
def test_errors(forward, error, words, device):
    with replaying(), pytest.raises(error, match=words):
        forward(noise(3).to(device).requires_grad_()).sum().backward()


def test_an_unused_tensor_is_an_error_unless_it_is_allowed():
    x, y = (noise(3).to(DEV).requires_grad_() for _ in range(2))
    with replaying(), pytest.raises(RuntimeError, match="index 1 appears to not have been used"):
        torch.autograd.grad(x.sin().sum(), [x, y])


def _adding_hook(x, adds):
    late = (early := x.sin().exp()).cos().tanh()
    late.register_hook(lambda _: [adds and early.register_hook(lambda g: 2 * g), None][1])
    x.grad = None
    late.sum().backward()
    return x.grad.cpu()


def test_a_pass_that_adds_hooks_stays_with_the_engine():
    ours, theirs = (noise(3).to(device).requires_grad_() for device in (DEV, "cpu"))
    for _ in range(4):
        torch.testing.assert_close(_adding_hook(ours, True), _adding_hook(theirs, True))


def test_a_hook_that_is_first_added_in_a_replay_is_not_passed_over():
    ours, theirs = (noise(3).to(device).requires_grad_() for device in (DEV, "cpu"))
    with replaying():
        _adding_hook(ours, False)
        with pytest.raises(RuntimeError, match="added or removed"):
            _adding_hook(ours, True)
        torch.testing.assert_close(_adding_hook(ours, True), _adding_hook(theirs, True))


def test_a_hook_may_remove_itself():
    def step(x, y, seen):
        handle = (z := x * y).register_hook(lambda g: handle.remove() or 2 * g)
        z.sin().sum().backward()

    compare(step)


def test_a_stretch_lets_go_of_what_it_had_saved():
    x, seen = noise(3).to(DEV).requires_grad_(), []
    with replaying():
        (early := x.sin()).register_hook(lambda _: seen.append(storage()))
        loss, storage = (late := early.exp()).sum(), weakref.ref(late._storage)
        del late
        loss.backward()
    assert seen == [None]
