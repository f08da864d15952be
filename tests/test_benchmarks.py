"""The benchmarks run, and believe no result that is not eager's. Nothing here is timed."""

import dataclasses
import math

import pytest
from support import IS_LONG

import torch_limber
from benchmarks import calls, checkup, mechanisms, report
from benchmarks.__main__ import main
from benchmarks.backends import Converted, JaxByHand
from benchmarks.measure import Failed, Job, Run, check, measure
from benchmarks.workloads import FAMILIES, OWN
from torch_limber._src import tuning

#: The others take longer to compile.
QUICK = ("filtered_mlp", "ray_march", "masked_lm", "parse_trees")


def cases(workloads):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in workloads]


def two_steps(workload, backend):
    return measure(Job(workload, backend, "cpu", steps=2, patience=math.inf))


@pytest.mark.parametrize("workload", cases(OWN))
def test_limber_gives_eagers_results_with_no_read_and_no_fallback(workload):
    with torch_limber.strict():
        run = two_steps(workload, "limber")
    assert run.results == pytest.approx(two_steps(workload, "eager").results, rel=1e-3)


@pytest.mark.parametrize("workload", [name for name in OWN if name not in QUICK])
def test_the_other_workloads_run_in_eager(workload):
    assert math.isfinite(measure(Job(workload, "eager", "cpu", steps=1, patience=math.inf)).results[0])


@pytest.mark.parametrize("workload", cases(JaxByHand.workloads))
def test_the_versions_by_hand_are_the_same_programs(workload):
    assert two_steps(workload, "jax").results == pytest.approx(two_steps(workload, "eager").results, rel=1e-5)


@pytest.mark.parametrize("workload", cases(Converted.workloads))
def test_the_converted_models_are_the_same_programs(workload):
    assert two_steps(workload, "to_jax").results == pytest.approx(two_steps(workload, "eager").results, rel=1e-5)


@pytest.mark.parametrize("wrong", [1.01, math.nan])
def test_a_wrong_result_fails_the_run(wrong):
    with pytest.raises(Failed, match="step 1"):
        check(*(Run([0.1, 0.1], [2.0, last], 0, 0, {}) for last in (wrong, 1.0)))


def test_the_command_prints_its_tables_and_draws_the_chart(tmp_path, capsys):
    chart = tmp_path / "chart.svg"
    options = ["--workloads", "filtered_mlp", "--backends", "limber", "--steps", "2", *["--cold-only"] * (not IS_LONG)]
    assert main([*options, "--chart", str(chart)]) == 0
    printed = capsys.readouterr().out
    assert printed.count("| filtered_mlp") == 4 and "padding waste" in printed
    assert "filtered_mlp" in chart.read_text()


def test_the_zoo_has_a_table_of_its_own():
    counts = {"compiles": 1, "size reads": 5, "value reads": 2, "fallbacks": 0}
    times = dict.fromkeys(["keying", "compiling", "waiting", "padding waste"], 0.0)
    runs = {"eager": Run([0.1] * 4, [], 0, 0, {}), "limber": Run([9, 9, 0.4, 0.4], [], 7, 0, counts | times)}
    row = {backend: report.Result(run, None) for backend, run in runs.items()}
    lines = report.tables(dict.fromkeys(FAMILIES["zoo"], row), steps=4).splitlines()
    cells = [cell.strip() for cell in lines[-len(FAMILIES["zoo"])].strip("|").split("|")]
    assert cells == ["Faster R-CNN, training", "torchvision", "7", "1", "2.5", "1", "0", "0.25x"]


def test_every_switch_has_a_workload():
    assert [*mechanisms.SHOWN_BY] == [field.name for field in dataclasses.fields(tuning.Switches)]
    assert set(mechanisms.SHOWN_BY.values()) <= OWN.keys()


def test_the_checkup_writes_one_report(tmp_path):
    chosen = ["--workloads", "filtered_mlp", "--backends", "limber", "--tests", "tests/test_sampling.py"]
    assert checkup.main([*chosen, "--hardware", "cpu", "--steps", "4", "--output", str(tmp_path / "report")]) == 0
    text = (tmp_path / "report").read_text()
    assert "11 of 11 passed" in text and "| filtered_mlp" in text and text.endswith("## Failures\n\nNone.\n")


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_each_of_the_timed_calls_runs(is_symbolic):
    given = calls.operands("limber", 12, True, is_symbolic)
    assert all(call(given).device.type == "limber" for call in calls.CALLS.values())
