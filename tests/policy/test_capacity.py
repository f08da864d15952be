"""Capacities for the sizes that the device finds: learned from counts, and grown when one overflows."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEV, counting

import torch_limber
from torch_limber._src import tuning
from torch_limber._src.policy import budget, capacity

pytestmark = [pytest.mark.usefixtures("cold"), pytest.mark.unit("program")]


def spread(count, length, device=DEV):
    """A mask that keeps `count` of `length` elements, from all over."""
    return (torch.arange(length) * 7919 % length < count).to(device)


def weighted(count, device, length=50_000):
    """Dear enough for each element that the bound will not do for a capacity."""
    places = spread(count, length, device).nonzero()
    return (places * torch.arange(256, device=device) & 11).sum().item()


def test_a_cheap_program_takes_the_bound_and_never_overflows():
    for count in (1, 100, 0, 37):
        assert torch.arange(100).to(DEV)[spread(count, 100)].sum().item() == spread(count, 100, "cpu").nonzero().sum()
    assert (torch_limber.metrics().compiles, torch_limber.metrics().executions) == (1, 4)


def test_a_mask_that_keeps_nearly_all_gets_no_more_room_than_the_longest_input():
    weight = torch.ones(3, 256).to(DEV)
    for length in (15_800, 15_900):
        torch_limber.reset_metrics()
        x = torch.rand(length, 3).to(DEV)
        (x[x[:, 0] > 0.01] @ weight).tanh().sum().item()
    assert torch_limber.explain().padding_waste < 0.1


def test_a_mask_that_keeps_little_costs_little():
    counts = (5000, 4900, 5100)
    assert [weighted(count, DEV) for count in counts] == [weighted(count, "cpu") for count in counts]
    assert torch_limber.metrics().compiles == 2  # one finds the first count
    assert torch_limber.explain().padding_waste < 0.35


def test_a_bound_that_would_not_fit_in_memory_is_never_allocated():
    places = spread(10, 1_000_000).nonzero()
    assert (places[:, None] < places).sum().item() == 45
    shapes = re.findall(r"\[([\d,]+)\]", "".join(torch_limber.explain().hlo()))
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < 10_000_000


def test_an_overflow_runs_again_and_the_larger_program_is_kept():
    weighted(100, DEV)
    for executions, compiles in ((2, 1), (1, 0)):
        with counting() as counts:
            assert weighted(6000, DEV) == weighted(6000, "cpu")
        assert counts == {"executions": executions, "compiles": compiles, "size_reads": 0}


def test_a_count_that_keeps_rising_takes_few_compiles():
    for count in range(300, 6000, 300):
        assert weighted(count, DEV) == weighted(count, "cpu")
    assert torch_limber.metrics().compiles <= 8


def test_counts_that_depend_on_each_other_overflow_together_and_write_once():
    def run(device):
        steps = torch.zeros((), dtype=torch.int64, device=device)
        for count in (20, 20, 3000, 0, 9000):
            places = spread(count, 40_000, device).nonzero()[:, 0]
            table = places[places % 4 > 0, None] * torch.arange(128, device=device)
            steps += 1
            yield table[table[:, 1] % 3 == 0].sum().item(), steps.item()

    assert list(run(DEV)) == list(run("cpu"))


def test_a_check_that_fails_only_because_of_an_overflow_is_not_an_error():
    def last(count, device):
        table = spread(count, 40_000, device).nonzero() + torch.arange(512, device=device)
        return table[torch.tensor([count - 1]).to(device)].sum().item()

    assert [last(count, DEV) for count in (5, 3000)] == [last(count, "cpu") for count in (5, 3000)]


def test_a_size_without_a_bound_is_found_first():
    for repeats in ([1, 0, 2], [700, 3, 0], [0, 0, 0]):
        got = torch.arange(3).to(DEV).repeat_interleave(torch.tensor(repeats).to(DEV))
        assert got.tolist() == torch.arange(3).repeat_interleave(torch.tensor(repeats)).tolist()


def test_every_ladder_has_room_and_wastes_under_half():
    @given(st.integers(2, 1 << 40))
    def check(size):
        assert size <= capacity.fine(size) <= capacity.coarse(size) < 2 * size
        assert size < capacity.for_count(size, 1) <= capacity.for_count(size, 8) <= 2 * size + 16

    check()


def test_capacity_follows_a_count_down_and_does_not_swing(monkeypatch):
    monkeypatch.setattr(budget, "price", lambda *_: 20 * tuning.FREE_SECONDS)
    for count in (4000, *[100] * 45):
        weighted(count, DEV, 5000 * 8)
    torch_limber.reset_metrics()
    assert weighted(100, DEV, 5000 * 8) == weighted(100, "cpu", 5000 * 8)
    assert torch_limber.explain().padding_waste < 0.6
    for count in [4000, *[100] * 40] * 3:
        weighted(count, DEV, 5000 * 8)
    assert torch_limber.metrics().compiles == 0 and torch_limber.metrics().executions <= 1 + 3 * 41 + 2


def test_capacity_follows_a_length_that_keeps_falling(monkeypatch):
    monkeypatch.setattr(budget, "price", lambda *_: 400 * tuning.FREE_SECONDS)
    for step in range(60):
        torch_limber.reset_metrics()
        rows = torch.ones(int(8000 * 0.95**step), 1).to(DEV)
        assert (rows * torch.ones(1024, device=DEV)).amax().item() == 1
    rooms = torch_limber.explain()._programs[0].plan.capacities.arguments.values()
    assert max(rooms) < 4000


def test_a_cache_has_one_capacity_before_and_after_a_step():
    assert capacity.for_sizes([64, 68, 400], [16, 17, 100], [15, 16, 99], capacity.coarse) == [128, 128, 512]


def test_a_size_that_is_a_multiple_of_another_by_chance_keeps_room_for_its_peak():
    assert capacity.for_sizes([4, 4320], [3, 864], [2, 576], capacity.coarse) == [4, 6144]
    assert capacity.for_sizes([3, 864], [3, 864], [2, 576], capacity.coarse) == [4, 1152]


def test_a_size_that_is_back_at_its_first_value_gets_room_all_the_same():
    def step(rows, columns):
        with counting() as counts:
            assert torch.ones(rows, columns).to(DEV).cumsum(1).amin().item() == 1
        return counts["compiles"]

    assert [step(*sizes) for sizes in ((11, 40), (9, 40), (11, 37), (13, 37))] == [1, 1, 1, 0]
