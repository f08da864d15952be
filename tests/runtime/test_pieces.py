"""A graph that may never come again runs as pieces, with all that a whole program promises."""

import random

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise, to_host

import torch_limber
from torch_limber._src import caches
from torch_limber._src.policy import pieces, units
from torch_limber._src.runtime.cache import loaded


@pytest.fixture(params=["single calls", "stretches"])
def in_pieces(request, unit, monkeypatch):
    caches.clear()
    unit("pieces")
    if request.param == "stretches":
        monkeypatch.setattr(pieces.Variant, "earn", lambda *_: True)
    yield
    torch_limber.sync()
    caches.clear()


def unrolled(device, steps, seed=0):
    """Trains a cell that is applied another number of times on each step."""
    weight = (noise(6, 6) / 3).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for length in random.Random(seed).choices(range(2, 30), k=steps):
        x = torch.ones(2, 6, device=device)
        for _ in range(length):
            x = (x @ weight + 1).tanh()
        optimizer.zero_grad()
        x.sum().backward()
        optimizer.step()
        yield weight.detach().to("cpu", copy=True)


def test_an_irregular_loop_stops_compiling_and_gives_the_same_bits_again(cold):
    def run():
        return [(weight, torch_limber.metrics()) for weight in unrolled(DEV, 40)]

    weights, counts = zip(*run())
    torch.testing.assert_close(list(weights), list(unrolled("cpu", 40)))
    assert counts[-1].compiles < 30 and counts[-1].compiles - counts[20].compiles <= 3  # a few more stretches
    assert counts[-1].executions - counts[20].executions < 20 * 16 * 3  # each use of the cell is 7 calls
    assert "ran in pieces" in str(torch_limber.explain()) and "ran whole" in str(torch_limber.explain())
    caches.clear()
    torch_limber.reset_metrics()
    again, counts = zip(*run())
    assert all(map(torch.equal, weights, again)) and counts[-1].compiles == 0


def chain(length, size=3):
    x = torch.ones(size).to(DEV)
    for _ in range(length):
        x = x + 1
    with counting() as counts:
        assert x.tolist() == [1 + length] * size
    return counts["executions"]


def test_a_graph_that_stays_gets_one_program_after_all(cold):
    assert [chain(length) for length in range(2, 2 + units.ALLOWANCE)] == [1] * units.ALLOWANCE
    assert [chain(7) for _ in range(5)] == [7, 7, 7, 1, 1]
    assert chain(8) == 1  # and the place is trusted again


def test_programs_that_were_unloaded_come_back(cold, monkeypatch):
    monkeypatch.setattr(loaded, "MOST", 6)
    for length in (2, 3, 4, 5, 2, 3):
        chain(length)
    assert len(loaded._programs) <= 3 and torch_limber.metrics().compiles == 4


@pytest.mark.usefixtures("in_pieces")
class TestPromises:
    def test_sizes_that_the_device_finds_stay_there(self, plain_and_poison):
        def selected(x):
            rows = x[x[:, 0] > 0]
            return torch.cat([rows, rows[rows[:, 1] > 0] * 2]).softmax(0)

        assert_like_cpu(selected, noise(12, 3), grad=True)

    def test_sizes_share_capacities(self):
        def work(length):
            x = noise(length, 3).to(DEV)
            torch.testing.assert_close((x.T @ x.tanh()).cpu(), x.cpu().T @ x.cpu().tanh())

        for length in (17, 18):
            work(length)
        with counting() as counts:
            for length in range(19, 33):
                work(length)
        assert counts["compiles"] == 0

    def test_an_overflow_runs_again_and_writes_once(self):
        def run(device):
            x, total = torch.arange(5000).to(device), torch.zeros((), dtype=torch.int64, device=device)
            for limit in (3, 4000, 0):
                kept = x[x < limit]
                total += 1 + kept[kept % 3 > 0].sum()
                yield total.item()

        assert list(run(DEV)) == list(run("cpu"))

    def test_the_first_error_names_its_line_and_loses_nothing(self):
        state, bad = torch.zeros(1 << 18).to(DEV) + 1, torch.tensor([1 << 20]).to(DEV)
        torch_limber.sync()
        state.add_(1)
        state[bad]
        state.add_(1)
        state.gather(0, bad)
        state.add_(1)
        with pytest.raises(IndexError, match="test_pieces"):
            torch_limber.sync()
        assert state.unique().tolist() == [2]

    def test_a_large_buffer_is_reused(self):
        state, good = torch.zeros(1 << 18).to(DEV) + 1, torch.tensor([1]).to(DEV)
        torch_limber.sync()
        buffer, taken = state._storage.value.data, good[good - 1]
        taken.nonzero()
        state.mul_(3).add_(1)
        assert state.sum().item() == 1 << 20 and buffer.is_deleted()

    def test_random_numbers_are_those_of_a_whole_program(self, unit):
        def draws():
            torch.manual_seed(3)
            x = torch.ones(9, 5).to(DEV)
            return to_host([torch.nn.functional.dropout(x[x[:, 0] > 0]), torch.randint(99, (7,), device=DEV)])

        got = draws()
        unit("program")
        assert all(map(torch.equal, got, draws()))

    def test_an_update_of_many_weights(self):
        def run(device):
            weights = [noise(n, seed=n).to(device).requires_grad_() for n in (2, 3, 3, 2)]
            optimizer = torch.optim.AdamW(weights, foreach=True)
            for _ in range(2):
                sum(weight.square().sum() for weight in weights).backward()
                optimizer.step()
            return to_host(weights)

        torch.testing.assert_close(run(DEV), run("cpu"))


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_lists_of_any_length_share_their_pieces(unit, join):
    unit("pieces")

    def joined(length):
        parts = [
            noise(2, 1 + i % 2 * (join is torch.cat), seed=i).to(torch.float64 if i else torch.int8)
            for i in range(length)
        ]
        assert_like_cpu(lambda *parts: join(parts, 1), *parts)

    for length in (4, 5, 6, 7, 17, 18):
        joined(length)
    with counting() as counts:
        for length in (19, 20, 21):
            joined(length)
    assert counts["compiles"] == 0


def test_a_length_that_happens_to_equal_a_width_needs_no_pieces_of_its_own(cold, unit):
    unit("pieces")

    def work(length):
        x = noise(length, 12)
        torch.testing.assert_close((x.to(DEV).tanh() * 2).sum(0).cpu(), (x.tanh() * 2).sum(0))

    for length in (9, 10):
        work(length)
    with counting() as counts:
        work(12)
    assert counts["compiles"] == 0


def test_a_place_that_has_long_needed_no_program_is_trusted_again(cold):
    lengths = range(2, 2 + units.ALLOWANCE)
    for _ in range(10):
        assert list(map(chain, lengths)) == [1] * units.ALLOWANCE
    assert chain(9) == 1


def test_a_new_graph_is_compiled_where_new_graphs_have_become_rare(cold):
    for length in [2, 3, 4, 5] * 5:
        chain(length)
    assert chain(9) == 1


def test_a_small_graph_gets_a_program_once_new_sizes_have_cost_it_pieces(cold):
    for length in range(3, 3 + units.ALLOWANCE):
        chain(length)
    for size in (3, 6, 12):
        assert "its pieces had cost" not in str(torch_limber.explain())
        chain(1, size)
    assert "its pieces had cost" in str(torch_limber.explain())


def test_a_list_of_one_length_stays_one_call_however_its_tensors_grow(unit):
    unit("pieces")
    for size in (3, 6, 12, 24, 48, 96):
        parts = [noise(size, seed=i).to(DEV) for i in range(4)]
        with counting() as counts:
            torch.stack(parts).cpu()
    assert counts["executions"] == 1
