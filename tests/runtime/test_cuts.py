"""Loops need no marker: however often they read, they reuse their programs, and nothing grows without bound."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEV, counting, noise

import torch_limber
from torch_limber._src import tuning
from torch_limber._src.graph import Tape, Value
from torch_limber._src.policy import limits
from torch_limber._src.record.recipe import recipes
from torch_limber._src.runtime import pending, run

pytestmark = pytest.mark.usefixtures("cold")


def train(device, steps, reads):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    for step in range(steps):
        x = noise(20 - step % 9, 4, seed=step).to(device)
        optimizer.zero_grad()
        loss = model(x[x[:, 0] > -1]).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        if reads(step):
            loss.item()
    return model.weight.detach().cpu()


@pytest.mark.unit("program")
def test_a_training_loop_has_the_same_programs_whether_it_reads_always_sometimes_or_never():
    want = train("cpu", 24, lambda _: False)
    for reads, most_compiles in ((lambda _: True, 5), (lambda step: step % 5 == 2, 0), (lambda _: False, 0)):
        with counting() as counts:
            torch.testing.assert_close(train(DEV, 24, reads), want)
        assert counts["compiles"] <= most_compiles and counts["executions"] <= 2 * 24  # gradients, and the update


def test_a_long_chain_that_is_never_read_is_cut_into_repeats_of_one_program(monkeypatch):
    monkeypatch.setattr(tuning, "SOFT_CALLS", 100)
    pending.current().cut("the limit changed")
    x, longest = torch.zeros(3, dtype=torch.int64, device=DEV), 0
    for _ in range(5000):
        x = (x + 5).flip(0) - 2
        longest = max(longest, len(pending.current().tape.calls))
    assert x.tolist() == [15_000] * 3
    assert longest < 200 and torch_limber.metrics().compiles <= 3


def test_a_graph_deeper_than_the_recursion_limit_runs_forward_and_backward():
    x = torch.ones(2).to(DEV).requires_grad_()
    y = x
    for _ in range(1101):
        y = -y
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([-1, -1], [-1, -1])


@pytest.mark.unit("program")
def test_uploads_that_nobody_holds_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_DEAD_BYTES", 1 << 20)
    pending.current().cut("the limit changed")
    total, most = torch.zeros((), device=DEV), 0
    for step in range(200):
        total += torch.ones(16_000 + step % 7).to(DEV).mean()
        most = max(most, pending.current().tape.uploaded)
    assert total.item() == pytest.approx(200)
    assert most <= 3 << 20 and torch_limber.metrics().compiles <= 4


@pytest.mark.unit("program")
def test_a_buffer_that_grows_by_a_selection_compiles_little():
    def run(device):
        kept = torch.empty(0, device=device)
        for step in range(60):
            x = noise(12, seed=step).to(device)
            kept = torch.cat([kept, x[x > 0]])
            yield kept.sum().item()

    assert list(run(DEV)) == pytest.approx(list(run("cpu")), rel=1e-5)
    assert torch_limber.metrics().compiles <= 9  # five of them only change a capacity


def test_a_step_leaves_nothing_behind():
    def alive():
        gc.collect()
        return sum(type(thing) in (Tape, Value) for thing in gc.get_objects())

    train(DEV, 10, lambda _: True)
    before = alive()
    train(DEV, 40, lambda _: True)
    assert alive() <= before


def test_a_value_is_freed_without_the_garbage_collector():
    x = torch.ones(8).to(DEV) * 2
    kept = x[x > 1] + 1
    torch_limber.sync()
    buffer = weakref.ref(kept._storage.value.data)
    gc.disable()
    try:
        del kept
        assert buffer() is None
    finally:
        gc.enable()


@pytest.mark.unit("program")
def test_programs_and_recipes_are_kept_within_their_limits(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_PROGRAMS", 2)
    monkeypatch.setattr(recipes, "limit", 32)
    recipes.clear()
    gc.collect()
    for length in (3, 5, 40, 400, 4000, 3, *range(6, 20)):
        assert (torch.ones(length).to(DEV) * 2).sum().item() == 2 * length
        assert len(recipes) <= 8
    assert torch_limber.metrics().compiles > 2
    assert max(len(programs.ready) for programs, _ in run._graphs.values()) <= 2


def test_the_period_of_a_loop_is_found_whatever_came_before_it():
    @given(st.lists(st.integers(0, 9), max_size=8), st.lists(st.integers(0, 3), max_size=6), st.integers(8, 20))
    def check(prologue, body, repetitions):
        body = [*body, "end"]
        for stop in range(len(body)):
            assert limits.period(prologue + body * repetitions + body[:stop]) == len(body)

    check()


@pytest.mark.parametrize("tokens", ["", "a", "abcdefgh", "abcdefghxyxy", "ababababc"])
def test_what_does_not_repeat_has_no_period(tokens):
    assert limits.period(tokens) is None


def test_the_period_of_nested_loops_is_the_outer_one():
    assert limits.period(("x" + "ab" * 10) * 3) == 21
