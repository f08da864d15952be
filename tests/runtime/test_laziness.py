"""When work runs, and how `metrics` and `strict` see it."""

import concurrent.futures
import dataclasses
import json

import pytest
import torch
from support import DEV, nothing_runs

import torch_limber

pytestmark = pytest.mark.usefixtures("cold")


@torch.library.custom_op("laziness::negated", mutates_args=(), device_types="cpu")
def negated(x: torch.Tensor) -> torch.Tensor:
    return -x


def selection():
    x = torch.tensor([3.0, -1.0, 2.0]).to(DEV)
    return x[x > 0]


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist(), torch.Tensor.cpu, float, bool, repr])
def test_nothing_runs_before_a_read_or_after_the_first(read):
    with nothing_runs():
        x = torch.tensor([1.0, 2.0]).to(DEV)
        total, other = x.mul_(3).sum(), x.flip(0)
        assert (total.shape, total.dtype, other.stride()) == ((), torch.float32, (1,))
    read(total)
    assert torch_limber.metrics().executions == 1
    with nothing_runs():
        assert (total.item(), other.tolist(), x.tolist()) == (9, [6, 3], [3, 6])


def test_sync_runs_what_is_pending_and_nothing_else():
    x = torch.ones(2, device=DEV) + 1
    torch_limber.sync()
    with nothing_runs():
        torch_limber.sync()
        assert x.tolist() == [2, 2]


def test_pending_work_sees_its_inputs_as_they_were():
    host = torch.zeros(4096)
    x = host.to(DEV)
    earlier = x + 1
    host.fill_(5)
    x.add_(2)
    x.cpu().fill_(7)
    assert (earlier.cpu().unique().tolist(), x.cpu().unique().tolist()) == ([1], [2])


def test_a_stray_variable_costs_no_compile_once_a_program_returns_it():
    def step(keep):
        middle = torch.ones(3).to(DEV) * 2
        total = middle.sum()
        middle = middle if keep else None
        return total.item(), keep and middle.tolist()

    assert [step(keep) for keep in (True, False, True)] == [(6, [2, 2, 2]), (6, False), (6, [2, 2, 2])]
    assert torch_limber.metrics().compiles == 1


def test_metrics_are_a_frozen_snapshot_and_a_reset_keeps_the_programs():
    start = torch_limber.metrics()
    assert len(selection()) == len(selection()) == 2
    end = torch_limber.metrics()
    assert [(m.compiles, m.executions, m.size_reads, dict(m.fallbacks)) for m in (start, end)] == [
        (0, 0, 0, {}),
        (1, 2, 2, {}),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        end.compiles = 0
    end.fallbacks["aten.add"] = 1
    assert not torch_limber.metrics().fallbacks
    torch_limber.reset_metrics()
    assert len(selection()) == 2
    assert (torch_limber.metrics().compiles, torch_limber.metrics().executions) == (0, 1)


def test_metrics_become_a_dict_that_can_be_logged():
    assert len(selection()) == 2
    logged = json.loads(json.dumps(dataclasses.asdict(torch_limber.metrics())))
    assert (logged["compiles"], logged["size_reads"], logged["fallbacks"]) == (1, 1, {})


def test_an_operator_without_a_rule_is_counted_each_time_and_announced_once():
    with pytest.warns(UserWarning, match="negated") as warnings:
        assert negated(negated(selection()) * 2).tolist() == [6, 4]
    assert len(warnings) == 1
    assert dict(torch_limber.metrics().fallbacks) == {"laziness.negated.default": 2}


def test_strict_mode_refuses_reads_and_fallbacks_and_loses_nothing():
    kept = selection()
    with torch_limber.strict():
        with pytest.raises(torch_limber.DynamicShapeError, match=r"test_laziness\.py"):
            len(kept)
        with pytest.raises(RuntimeError, match="negated"):
            negated(kept)
        assert kept.sum().item() == 5
    assert len(kept) == len(selection()) == 2


def test_strict_mode_nests_and_reaches_every_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with torch_limber.strict():
            with torch_limber.strict():
                pass
            assert isinstance(pool.submit(lambda: len(selection())).exception(), torch_limber.DynamicShapeError)
        assert pool.submit(lambda: len(selection())).result() == 2
