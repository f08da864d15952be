import re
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


def test_the_short_report_ranks_what_cost_the_most_and_says_what_to_do():
    x = torch.arange(6).to(DEV)
    for warm in (False, True):
        torch_limber.reset_metrics()
        for _ in range(3 if warm else 1):
            len(x[x > 2])
    text = str(torch_limber.explain())
    assert "Use x.shape[0] as it is" in text and "3x" in text and line(-2) in text


def test_a_compile_is_logged_with_its_line(caplog):
    with caplog.at_level("DEBUG", "torch_limber"):
        torch.ones(3).to(DEV).erfc().cpu()
    assert any("compiled" in message and line(-1) in message for message in caplog.messages)


def test_timed_calls_are_laid_to_their_lines():
    x = torch.ones(4, 4).to(DEV)
    with torch_limber.time_calls():
        y = x @ x
    assert y.tolist() == [[4] * 4] * 4
    assert re.search(rf"100% .*{line(-2)}", str(torch_limber.explain()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_row_times_a_16_bit_weight_needs_no_copy_of_it(dtype):
    weight, row = (torch.ones(rows, 512, dtype=dtype).to(DEV) for rows in (4096, 1))
    assert torch.nn.functional.linear(row, weight)[0, 0].item() == 512
    assert max(program.interface.footprint for program in report.log.runs) < 1.5 * weight.nbytes
