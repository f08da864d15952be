"""The one rule for compiling, and each mechanism under it, in ordinary loops with nothing forced."""

import concurrent.futures
import threading
import time
import types

import pytest
import torch
from support import DEV, counting, noise
from torch import nn

import torch_limber
from torch_limber._src import caches, debug
from torch_limber._src.graph.node import Variable
from torch_limber._src.policy import budget
from torch_limber._src.policy.tightening import Proposals
from torch_limber._src.runtime import report
from torch_limber._src.runtime.cache import disk, executables

pytestmark = [pytest.mark.unit(None), pytest.mark.usefixtures("cold")]


def steps(count, rows=lambda step: 16, width=16, device=DEV):
    """Trains a small model. Yields each step's loss, and how many programs the step ran."""
    torch.manual_seed(0)
    layers = [nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh()]
    model = nn.Sequential(*layers, *(nn.Linear(width, width) for _ in range(8))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(count):
        with counting() as counts:
            optimizer.zero_grad()
            loss = model(noise(rows(step), width, seed=step).to(device)).square().mean()
            loss.backward()
            optimizer.step()
            loss = loss.item()
        yield loss, counts["executions"]


def test_a_graph_starts_in_pieces_and_ends_as_one_program_and_a_warm_cache_starts_there():
    losses, runs = zip(*steps(400))
    assert runs[1] > 1 and set(runs[-20:]) == {1}
    torch.testing.assert_close(losses, tuple(loss for loss, _ in steps(400, device="cpu")), rtol=1e-3, atol=1e-5)
    caches.clear()
    torch_limber.reset_metrics()
    assert [runs for _, runs in steps(5)][2:] == [1] * 3 and torch_limber.metrics().compiles == 0


def test_two_runs_give_the_same_bits_however_long_a_compile_takes(monkeypatch):
    first, build = list(steps(400, lambda step: 9 + step % 7)), executables.build
    caches.clear()
    for path in disk.directory().iterdir():
        path.unlink()
    monkeypatch.setattr(executables, "build", lambda plan: time.sleep(0.1) or build(plan))
    assert list(steps(400, lambda step: 9 + step % 7)) == first and first[-1][1] == 1


def test_a_background_compile_that_fails_costs_nothing_but_itself(monkeypatch):
    def failing(plan):
        tried.append(plan)
        raise RuntimeError("the compiler gave up")

    tried, loop = [], steps(600)
    losses = [next(loop)[0] for _ in range(3)]
    monkeypatch.setattr(executables, "build", failing)
    monkeypatch.setattr(debug, "verify", False)
    losses += [loss for loss, _ in loop]
    torch.testing.assert_close(losses, [loss for loss, _ in steps(600, device="cpu")], rtol=1e-3, atol=1e-5)
    assert 0 < len(tried) < 20 and report.log.totals["failed compile"]


def test_other_threads_go_on_during_a_compile(monkeypatch):
    x, build = noise(4).to(DEV), executables.build
    assert (x + 1).cpu().shape == (4,)
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(executables, "build", lambda plan: (has_begun.set(), may_end.wait(60), build(plan))[2])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: x.erf().cpu())
        has_begun.wait(60)
        assert (x + 1).cpu().shape == (4,) and not waiting.done()
        may_end.set()
        torch.testing.assert_close(waiting.result(), noise(4).erf())


def test_a_rare_loss_never_pays():
    account = budget.Account(price=1.0, earlier_programs=0)
    for _ in range(1000):
        budget.spend(1.0)
        assert not account.lose(0.01)
    assert any(account.lose(0.01) for _ in range(100))


def test_a_draft_that_keeps_running_is_optimised():
    x = noise(200, 200).to(DEV)
    for _ in range(1500):
        (x.sin() * 2).sum().item()
    assert not max(torch_limber.explain()._programs, key=lambda program: program.last_used).plan.is_draft
    assert any(program.plan.is_draft for program in torch_limber.explain()._programs)


def test_wasted_padding_gets_a_tighter_program():
    weight = noise(256, 256).to(DEV)
    for step in range(700):
        if step == 650:
            torch_limber.reset_metrics()
        (torch.ones(2000 - step % 2 if step < 150 else 1050 + step % 9, 256).to(DEV) @ weight).sum().item()
    assert torch_limber.explain().padding_waste < 0.25


def test_a_run_counts_for_each_earlier_proposal_that_holds_it():
    area = {(Variable("argument", 0), Variable("argument", 1)): 10**6}
    proposals = Proposals(types.SimpleNamespace(sized=[0, 1], work=area))

    def savings(*sizes):
        return {
            rooms: saved // 10**6 for rooms, _, saved in proposals.savings(1000 * 10**6, sizes, sizes, lambda _: ())
        }

    assert savings(10, 60) == {(10, 60): 400}
    assert savings(12, 40) == {(12, 40): 520}
    assert savings(12, 80) == {}  # too little to be thought of
    assert savings(8, 40) == {(8, 40): 680, (10, 60): 400, (12, 40): 520}
    assert savings(8, 50) == {(8, 50): 600, (10, 60): 400}


def test_a_heavy_piece_gets_a_tighter_program_that_fits_the_others():
    def run(device, step):
        x, weight = noise(16, 73 + step % 8 + 40 * (step == 55), 256, seed=step).to(device), weights[device]
        for _ in range(2 + step):  # no graph comes twice
            x = nn.functional.linear(x, weight).tanh()
        return x.softmax(0).cpu()

    weights = {device: (noise(256, 256) / 16).to(device) for device in (DEV, "cpu")}
    for step in range(60):
        if step == 1:
            assert torch_limber.explain().padding_waste == 0
        elif step == 3:
            assert torch_limber.explain().padding_waste > 0.15
        elif step == 56:
            torch_limber.reset_metrics()
        torch.testing.assert_close(run(DEV, step), run("cpu", step))
    assert 0 < torch_limber.explain().padding_waste < 0.15
    caches.clear()  # as in a new process
    for step in (0, 1, 40, 55, 41):
        torch.testing.assert_close(run(DEV, step), run("cpu", step))
    assert any(program.plan.outer for program in torch_limber.explain()._programs)


def test_a_long_program_starts_before_its_step_has_been_recorded():
    weight, early = noise(256, 256).to(DEV) / 16, []
    for _ in range(300):
        with counting() as counts:
            x = torch.ones(64, 256).to(DEV)
            for _ in range(20):
                x = (x @ weight).tanh()
        early.append(counts["executions"])
        x.sum().item()
    assert early[-10:] == [1] * 10


def test_a_long_update_starts_behind_its_gradients():
    loop = steps(260, lambda _: 64, width=320)
    for _ in range(259):
        next(loop)
    with torch.profiler.profile() as profile:
        next(loop)
    assert sum(event.name == "limber::forecast" for event in profile.events()) >= 1


def test_data_that_keeps_growing_compiles_a_few_times_for_each_doubling():
    kept, compiles = torch.empty(0, 4, device=DEV), {}
    for step in range(1, 513):
        kept = torch.cat([kept, noise(8, 4, seed=step).to(DEV)])
        kept.sum(0).argmax().item()
        compiles[step] = torch_limber.metrics().compiles
    assert compiles[512] - compiles[128] <= 2 * 8


def _compiles_at(rows, width):
    """For each step, how many programs it compiled."""
    found = []
    for _ in steps(len(rows), rows.__getitem__, width):
        found.append(torch_limber.metrics().compiles - sum(found))
    return found


def test_pieces_serve_for_a_smaller_size_that_is_rare(unit):
    unit("pieces")
    rows = [29, 30, 31, 5, 16, 11, 27]  # one is the model's width
    assert not any(_compiles_at(rows, 16)[3:])
    got, want = ([loss for loss, _ in steps(len(rows), rows.__getitem__, device=device)] for device in (DEV, "cpu"))
    assert got == pytest.approx(want, rel=1e-4)


def test_a_smaller_size_gets_pieces_of_its_own_once_the_padding_has_cost_enough(unit):
    unit("pieces")
    compiles = _compiles_at([1000, 1001, 1002, *[5, 6] * 12], 256)
    assert compiles[3] <= 1 < max(compiles[4:]) and not any(compiles[-4:])


def test_a_compile_is_priced_by_what_its_nodes_lower_to():
    x = noise(2, 3, 8, 8).to(DEV).requires_grad_()
    nn.functional.interpolate(x, size=(11, 5), mode="bicubic").sum().backward()
    torch_limber.sync()
    assert any(program.bulk > 4 * program.plan.grouping.graph.bulk for program in torch_limber.explain()._programs)
