"""A graph that may never come again runs as pieces, with all that a whole program promises."""

import concurrent.futures
import random
import weakref

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise, to_host

import torch_limber
from torch_limber._src import caches, tuning
from torch_limber._src.runtime import loaded
from torch_limber._src.runtime.cache import disk

pytestmark = pytest.mark.unit(None)


@pytest.fixture(params=["calls", "pieces"])
def in_pieces(request, unit):
    unit(request.param)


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
    assert counts[-1].compiles - counts[20].compiles <= 4
    assert counts[-1].executions - counts[20].executions < 20 * 16 * 3  # each use of the cell is 7 calls
    for path in disk.directory().iterdir():
        path.unlink()
    caches.clear()
    assert all(map(torch.equal, weights, next(zip(*run()))))


def test_a_layer_is_compiled_once_however_deep_the_model(cold):
    def compiles(depth):
        caches.clear()
        torch_limber.reset_metrics()
        x, weights = noise(5, 8).to(DEV), [noise(8, 8, seed=i).to(DEV) for i in range(depth)]
        for weight in weights:
            x = x + torch.nn.functional.layer_norm(x @ weight, [8]).tanh()
        assert x.isfinite().all()
        return len(torch_limber.explain()._programs)

    assert compiles(400) <= compiles(40) + 2


def test_a_loop_that_is_longer_than_a_stretch_needs_one(cold):
    def run(device):
        x = noise(4).to(device)
        for _ in range(6000):
            x = (x.sin().tanh().exp().neg().cos().abs() + 1).sqrt().log1p().sigmoid().atan()
        return x.cpu()

    with counting() as counts:
        torch.testing.assert_close(run(DEV), run("cpu"))
    assert counts["executions"] < 6000 * 11 / 10
    assert counts["compiles"] <= 11 + 3  # a piece for each call, the stretch, and what is left at a cut


def test_programs_that_were_unloaded_come_back(cold, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_LOADED", 2 * tuning.WEIGHT_OF_OPTIMISED)
    monkeypatch.setattr(tuning.on, "drafts", False)
    for function in [torch.sin, torch.cos, torch.exp, torch.tanh] * 2:
        assert_like_cpu(function, noise(3))
    assert len(list(loaded._programs)) <= 3 and torch_limber.metrics().compiles == 4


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

    for length in (4, 5, 6, 7, 17, 18, 19):
        joined(length)
    with counting() as counts:
        for length in (20, 21, 22) if join is torch.stack else (20, 21):  # 33 columns need a new capacity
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


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_a_long_list_takes_few_programs(cold, join):
    assert_like_cpu(lambda *parts: join(parts), *noise(1500, 2, 3))
    assert torch_limber.metrics().compiles <= 12


def test_a_thread_that_has_ended_keeps_no_buffer():
    def work():
        y = torch.ones(1000).to(DEV) + 1
        assert (y * 2).sum().item() == 4000
        return weakref.ref(y._storage.value)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        value = pool.submit(work).result()
    assert value() is None


def test_a_count_near_a_bound_that_changes_shares_its_pieces(cold, unit):
    unit("pieces")

    def mean_of_nearly_all(length):
        x = noise(length, seed=length)
        on_device = x.to(DEV)
        assert on_device[on_device > -2].mean().item() == pytest.approx(x[x > -2].mean().item(), abs=1e-5)

    for length in (800, 810, 820):
        mean_of_nearly_all(length)
    with counting() as counts:
        for length in (830, 805, 900):
            mean_of_nearly_all(length)
    assert counts["compiles"] == 0
