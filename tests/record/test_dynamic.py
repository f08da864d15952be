"""Tensors whose sizes only the device knows: what stays lazy, and what forces a read."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEV, counting, noise, nothing_runs, strides, to_host

import torch_limber
from torch_limber._src.torch_internals import symbolic


def inputs(device, kept=5):
    """Nine rows, and a mask that keeps some of them."""
    return noise(9, 3).to(device), (torch.tensor([4, 0, 7, 2, 8, 5, 1, 6, 3]) < kept).to(device)


def scattered(x, mask):
    written = x.clone()
    written[mask] = x[mask].cumsum(0)
    return written


def sized_like(x, mask):
    n = x[mask].shape[0]
    return torch.arange(n, device=x.device), x.new_ones(2 * n + 1), x[:n], x[:, 0].expand(n, 9), x.sum() / (n + 1)


def the_rest(x, mask):
    rest = x.t()[:, x[mask].shape[0] :] * 2
    return rest, rest.t().flatten(), rest[1:].t() + 1, rest[:, None].repeat(1, 2, 1).permute(2, 0, 1).exp()


LAZY = {
    "selections": lambda x, mask: (x[mask], x.t()[:, mask], mask.nonzero(), x.masked_select(x > 0), torch.where(x > 0)),
    "counts of values": lambda x, mask: ((x[mask] > 0).long().unique(return_counts=True), mask.long().bincount()),
    "repeats": lambda x, mask: x.repeat_interleave(mask.long() * 2, 0),
    "a selection of a selection": lambda x, mask: x[mask][x[mask][:, 0] > 0],
    "one mask twice": lambda x, mask: x[mask] * x.cos()[mask],
    "equal masks": lambda x, mask: x[x[:, 0] > 0] - x.flip(1)[x[:, 0] > 0],
    "fresh tensors": lambda x, mask: (torch.empty_like(x[mask].t()).fill_(3), torch.zeros_like(x[mask])),
    "strided": lambda x, mask: torch.empty_strided(x[mask].shape, (3, 1), device=x.device).fill_(1),
    "views": lambda x, mask: (x[mask][1:], x[mask][::2, 1], x[mask].t().reshape(-1), x[mask].view(-1, 1, 3)),
    "joins": lambda x, mask: (torch.cat([x[mask], x, x[~mask]]), torch.stack([x[mask], -x[mask]], 1)),
    "reductions": lambda x, mask: (x[mask].sum(0), x[mask].mean(), x[mask].logsumexp(0), (x[mask] > 0).all()),
    "products": lambda x, mask: (x[mask] @ x[mask].t(), x[mask].t() @ x[mask], F.linear(x[mask], x)),
    "order": lambda x, mask: (x[mask].sort(0), x[mask].flip(0), x[mask].softmax(0)),
    "a write through the mask": scattered,
    "a size as an argument": sized_like,
    "a size that falls as the count rises": the_rest,
}


@pytest.mark.parametrize("function", LAZY.values(), ids=LAZY)
def test_it_stays_lazy_and_is_right_for_every_count(function, poison):
    for kept in (5, 0, 1, 9):
        with nothing_runs(), torch_limber.strict():
            got = function(*inputs(DEV, kept))
        torch.testing.assert_close(to_host(got), to_host(function(*inputs("cpu", kept))), equal_nan=True)


def test_strides_are_the_cpus():
    got, want = (the_rest(*inputs(device)) for device in (DEV, "cpu"))
    assert list(map(strides, got)) == list(map(strides, want))


def test_a_training_step_reads_no_size():
    def gradient(device):
        x, mask = inputs(device)
        weight = noise(4, 3, seed=1).to(device).requires_grad_()
        F.cross_entropy(F.linear(x[mask], weight).tanh(), x.argmax(1)[mask]).backward()
        return weight.grad

    with nothing_runs():
        got = gradient(DEV)
    torch.testing.assert_close(got.cpu(), gradient("cpu"))


def test_questions_that_the_bounds_settle_cost_nothing():
    x, mask = inputs(DEV)
    with nothing_runs():
        rows = x[mask]
        n = rows.shape[0]
        assert isinstance(n, torch.SymInt) and str(rows.shape) == "torch.Size([<=9, 3])"
        assert [torch_limber.bounds(size) for size in (n, 9 - n, n // 2, rows.numel())] == [(0, 9)] * 2 + [
            (0, 4),
            (0, 27),
        ]
        assert 0 <= n < 10 and n // 2 <= n and rows.numel() == 3 * n and (rows + 1).shape == rows.shape
        assert rows.dim() == 2 and rows.is_contiguous() and torch_limber.is_dynamic(rows.t().contiguous())


READS = {
    "len": len,
    "int": lambda rows: int(rows.shape[0]),
    "if": lambda rows: "some" if rows.shape[0] > 0 else "none",
    "max": lambda rows: int(max(rows.shape[0], 1)),
    "range": lambda rows: list(range(rows.shape[0])),
    "text": lambda rows: f"{rows.shape[0]}",
    "key": lambda rows: rows.shape[0] in {5},
    "on the CPU": lambda rows: torch.zeros(rows.shape[0]).shape,
    "iteration": lambda rows: sum(1 for _ in rows),
    "unbind": lambda rows: len(rows.unbind()),
    "split": lambda rows: len(rows.split(2)),
    "squeeze": lambda rows: rows.squeeze(0).dim(),
    "expand": lambda rows: rows.expand(5, 3).dim(),
    "contiguity of a transpose": lambda rows: rows.t().is_contiguous(),
}


@pytest.mark.parametrize("ask", READS.values(), ids=READS)
def test_any_other_question_costs_one_read_and_then_none(ask):
    rows, want = (x[mask] for x, mask in map(inputs, (DEV, "cpu")))
    for reads in (1, 0):
        with counting() as counts:
            assert ask(rows) == ask(want)
        assert counts["size_reads"] == reads


def test_static_shape_names_what_made_the_size_and_never_gives_a_bound():
    x, mask = inputs(DEV)
    found, line = mask.nonzero(), sys._getframe().f_lineno
    assert torch_limber.static_shape(x) == (9, 3) and not torch_limber.is_dynamic(x)
    with nothing_runs(), pytest.raises(torch_limber.DynamicShapeError, match=rf"nonzero.*test_dynamic\.py:{line}"):
        torch_limber.static_shape(found * 2)


def test_a_cut_settles_a_size_for_good():
    x, mask = inputs(DEV)
    before = x[mask]
    torch_limber.sync()
    with nothing_runs():
        after = x.exp()[mask]
        assert len(before) == 5 and torch_limber.static_shape(before + after) == (5, 3)


def test_equal_masks_in_different_memory_orders_are_different_masks():
    def positions(mask):
        last = mask.clone(memory_format=torch.channels_last)
        return mask.clone().view(-1).nonzero(), last.permute(0, 2, 3, 1).view(-1).nonzero()

    mask = (torch.arange(8) == 1).view(1, 2, 2, 2)
    assert [found.tolist() for found in positions(mask.to(DEV))] == [found.tolist() for found in positions(mask)]


def test_a_mask_that_is_written_to_gives_a_new_size():
    x, mask = inputs(DEV)
    before = x[mask]
    mask[:3] = True
    assert (len(x[mask]), len(before)) == (6, 5)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("first", "second"), [(4, 4), (4, 1), (1, 4), (0, 1), (1, 1), (4, 3), (0, 2)])
@pytest.mark.parametrize(
    "meet",
    [torch.mul, lambda a, b: a.t() @ b, lambda a, b: torch.cat([a, b], 1), lambda a, b: a.clone().copy_(b)],
    ids=["broadcast", "contraction", "side by side", "copy"],
)
def test_two_counts_meet_as_they_do_on_the_cpu(meet, first, second):
    def outcome(device):
        (x, one), (_, other) = inputs(device, first), inputs(device, second)
        try:
            result = meet(x.requires_grad_()[one], x.cos()[other.flip(0)])
            return to_host((result, *torch.autograd.grad(result.sin().sum(), x)))
        except RuntimeError:
            return ()

    torch.testing.assert_close(outcome(DEV), outcome("cpu"))


@pytest.mark.parametrize(
    ("use", "kind"),
    [(lambda rows: rows[4], IndexError), (lambda rows: rows.view(3, 5), RuntimeError)],
    ids=["index", "view"],
)
def test_what_a_size_must_satisfy_is_checked_on_the_device(use, kind):
    x, mask = inputs(DEV)
    with nothing_runs():
        got = use(x[mask])
    torch.testing.assert_close(got.cpu(), use(x.cpu()[mask.cpu()]))
    x, mask = inputs(DEV, kept=4)
    with pytest.raises(kind):
        use(x[mask]).cpu()


def test_a_size_taken_inside_a_call_does_not_turn_the_mode_on_twice():
    """PyTorch has the mode off while it runs a call, in which a library's own Python may ask for a size."""
    x = torch.arange(4.0).to(DEV).requires_grad_()
    kept = x[x > 1]
    count = kept.shape[0]
    kept.register_hook(lambda grad: grad / grad.shape[0])
    (kept.sum() * count).backward()
    assert len(symbolic.function_modes()) == 1
    assert x.grad.tolist() == [0, 0, 1, 1]


@contextlib.contextmanager
def _by_default(device):
    try:
        yield torch.set_default_device(device)
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("on", [torch.device, _by_default])
def test_the_default_device_can_change_while_a_size_is_held(on):
    x = torch.tensor([1.0, -1.0, 2.0]).to(DEV)
    with on(DEV):
        count = x[x > 0].shape[0]
        with torch_limber.strict():
            ours = torch.ones(count)
    with on("cpu"):
        theirs = torch.ones(count)
    assert (ours.device.type, ours.tolist(), theirs.is_cpu, theirs.tolist()) == (DEV, [1, 1], True, [1, 1])
    assert torch.ones(1).is_cpu
