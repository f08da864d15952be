"""A trace hands leaves their gradients itself, unless anything could tell."""

import gc

import pytest
import torch
from support import DEV, noise, strides, to_host
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from torch_limber._src.record.dispatch import handlers
from torch_limber._src.replay import Traced


def layer(x, weight):
    return [(x * weight).sin()]


def compare(use, function=layer):
    """`use` takes the function and two leaves. It runs three times, so that there are replays."""
    traced = Traced(function)

    def run(call, device):
        leaves = [noise(2, 3, seed=seed).to(device).requires_grad_() for seed in (0, 1)]
        seen = use(lambda *args: call(*args)[0], *leaves)
        grads = [leaf.grad for leaf in leaves]
        return to_host([seen, grads]), [None if grad is None else (grad.dtype, strides(grad)) for grad in grads]

    for _ in range(3):
        (got, our_layouts), (want, layouts) = run(traced, DEV), run(function, "cpu")
        torch.testing.assert_close(got, want)
        assert our_layouts == layouts


def test_no_gradient_is_detached(monkeypatch):
    traced, detach, detached = Traced(layer), handlers.of(torch.ops.aten.detach.default), []
    leaves = [noise(2, 3).to(DEV).requires_grad_() for _ in range(2)]
    torch.autograd.grad(traced(*leaves)[0].sum(), leaves)
    loss = traced(*leaves)[0].sum()
    gc.collect()  # an earlier test's node may still have a hook
    monkeypatch.setitem(handlers, id(torch.ops.aten.detach.default), lambda *call: detached.append(1) or detach(*call))
    loss.backward()
    assert not detached and all(leaf.grad is not None and not leaf.grad.requires_grad for leaf in leaves)


def test_the_leaves_nodes_are_left_out():
    leaves = [noise(3, seed=seed).to(DEV).requires_grad_() for seed in range(8)]
    loss = Traced(lambda *weights: [torch.stack([weight.sin() for weight in weights])])(*leaves)[0].sum()
    gc.collect()
    with torch.profiler.profile() as profile:
        loss.backward()
    assert sum(event.name == "torch::autograd::AccumulateGrad" for event in profile.events()) == 1
    torch.testing.assert_close([leaf.grad for leaf in leaves], [leaf.cos() for leaf in leaves])


def _without_a_trace(loss):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        loss.backward()


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x, w: (f(f(x, w), w) * w).sum().backward(),
        lambda f, x, w: f(w, w).sum().backward(),
        lambda f, x, w: [f(x, w).sum().backward() for _ in range(2)],
        lambda f, x, w: f(x, w).sum().backward(inputs=[w]),
        lambda f, x, w: torch.autograd.grad(f(x, w).sum(), [x, w]),
        lambda f, x, w: [(y := f(x, w).sum()).backward(retain_graph=True), y.backward()],
        lambda f, x, w: [y := f(x, w), w.requires_grad_(False), y.sum().backward()],
        lambda f, x, w: [setattr(w, "grad_dtype", torch.float64), f(x, w).sum().backward()],
        lambda f, x, w: f(x * 2, w).sum().backward(),
        lambda f, x, w: f(x * 2, w.t().t()).sum().backward(),
        lambda f, x, w: torch.autograd.backward([f(x, w).sum(), f(w, x).sum(), (x * x).sum()]),
        lambda f, x, w: torch.autograd.backward([f(x, w), w], [x.detach(), x.detach()]),
        lambda f, x, w: [y := f(x, w), y.retain_grad(), (y * w).sum().backward(), y.grad],
        lambda f, x, w: [y := f(x, w), x.requires_grad_(False), y.sum().backward()],
        lambda f, x, w: [y := f(x, w), setattr(w, "grad", x.detach() * 3), y.sum().backward()],
        lambda f, x, w: checkpoint(torch.mul, f(x, w), w, use_reentrant=True).sum().backward(),
        lambda f, x, w: _without_a_trace((f(x * 2, w) * w).sum()),
        lambda f, x, w: _without_a_trace(f(x, w).sum()),
    ],
)
def test_gradients_go_where_autograd_would_put_them(use):
    compare(use)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("kind", ["tensor", "accumulated", "before the node", "after the node"])
def test_a_hook_sees_the_gradient(kind, is_late):
    def use(f, x, w):
        seen, node = [], get_gradient_edge(w).node
        loss = f(x, w).sum() if is_late else None
        if kind == "tensor":
            w.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        elif kind == "accumulated":
            w.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad))
        elif kind == "before the node":
            node.register_prehook(lambda gradients: seen.extend(gradients) or (gradients[0] * 2,))
        else:
            node.register_hook(lambda _, gradients: seen.extend(gradients))
        (loss if is_late else f(x, w).sum()).backward()
        assert len(seen) == 1
        return seen

    compare(use)


def test_a_hook_that_is_added_during_the_pass_sees_the_gradient():
    def use(f, x, w):
        seen, y = [], f(x, w)
        y.register_hook(lambda _: w.register_hook(lambda gradient: seen.append(gradient) or gradient * 2) and None)
        y.sum().backward()
        assert len(seen) == 1
        return seen

    compare(use)


def test_a_tensor_that_has_become_a_leaf_since_hands_its_gradient_on():
    def use(f, x, w):
        y = f(hidden := x * 2, w)
        hidden.detach_().requires_grad_()
        y.sum().backward()
        assert hidden.grad is None

    compare(use, lambda x, w: [x * 3 + w])


def test_a_pass_inside_another_has_its_own_aim():
    def use(f, x, w):
        seen, inner, y = [], f(x, w).sum(), f(x, w)
        y.register_hook(lambda _: seen.extend(torch.autograd.grad(inner, [w])))
        y.sum().backward()
        return seen

    compare(use)


@pytest.mark.parametrize(
    "function",
    [lambda x, w: [x + w], lambda x, w: [(x + w).sin()], lambda x, w: [x.sum() + w.t().contiguous().sin()]],
)
def test_a_gradient_is_dense_and_shares_its_memory_with_nothing(function):
    def use(f, x, w):
        y = f(x, w)
        y.backward(given := torch.ones_like(y))
        x.grad.mul_(3)
        return given

    compare(use, function)


def test_an_expanded_leaf_gets_a_dense_gradient():
    x = torch.ones((), device=DEV).expand(2, 3).requires_grad_()
    Traced(lambda x: [x.sum() * 2])(x)[0].backward()
    assert x.grad.stride() == (3, 1) and x.grad.tolist() == [[2] * 3] * 2
