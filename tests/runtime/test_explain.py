import sys

import pytest
import torch
from support import DEV, nothing_runs

import torch_limber
from torch_limber._src.runtime import report

pytestmark = pytest.mark.usefixtures("cold")


def line(offset=0):
    return f"test_explain.py:{sys._getframe(1).f_lineno + offset}"


def row_with(text):
    return next(row for row in torch_limber.explain().details().splitlines()[1:] if text in row)


def test_a_size_read_names_the_line_that_asked_and_the_line_that_made_the_size():
    kept = torch.tensor([1, 0, 1]).to(DEV).nonzero()
    assert len(kept) == 2
    assert f"nonzero at {__file__.removesuffix('test_explain.py')}{line(-2)}" in row_with("size read")
    assert row_with("size read").endswith(line(-2))


@pytest.mark.unit("program")
def test_a_second_compile_names_the_number_that_changed():
    x = torch.ones(3).to(DEV)
    for factor in (2.5, 3.5):
        y = x * factor
        y.cpu()
    assert "from 2.5 to 3.5 in aten.mul" in row_with(line(-2))


@pytest.mark.unit("program")
def test_it_measures_padding_and_runs_nothing():
    for length in (100, 50, 50, 50):
        torch.ones(length).to(DEV).sum().item()
    with nothing_runs():
        explanation = torch_limber.explain()
    assert 0.5 < explanation.padding_waste < 1
    assert len(explanation.hlo()) == 2 and all("ENTRY" in text for text in explanation.hlo())
    assert set(explanation.seconds) == {"keying", "compiling", "loading", "waiting"}


@pytest.mark.unit(None)
def test_a_loop_that_keeps_compiling_is_warned_once(monkeypatch, cold):
    monkeypatch.setattr(report, "_has_warned", False)
    monkeypatch.setattr(report, "_TOO_MANY_STALLS", 4)
    with pytest.warns(UserWarning, match="explain") as caught:
        for function in (torch.sin, torch.cos, torch.exp, torch.tanh, torch.erf, torch.sigmoid, torch.sqrt):
            function(torch.ones(2).to(DEV)).cpu()
    assert len(caught) == 1


def test_compiles_and_runs_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(2).to(DEV).cos().cpu()
    assert {"limber::compile", "limber::run", "limber::wait"} <= {event.name for event in profile.events()}
