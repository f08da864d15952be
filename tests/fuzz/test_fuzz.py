"""A quick run of the fuzzer. `make fuzz` is the long one."""

import dataclasses

import pytest
from fuzz.checking import CHANGING, Batch, Program, batch, report

import torch_limber
from torch_limber._src import runtime
from torch_limber._src.xla import backend

WAYS = [
    ("draft", "plain", "kept", "recorded"),
    ("draft", "poison", "donated", "recorded"),
    ("optimised", "plain", "donated", "recorded"),
]


@pytest.mark.parametrize("seed", range(0, 30, 5))
def test_random_programs_agree_with_the_cpu(seed):
    assert report(dataclasses.replace(batch(seed, 5), ways=WAYS[seed % len(WAYS)])) is None


@pytest.mark.parametrize("seed", [100, 105])
def test_random_programs_agree_when_they_are_traced(seed):
    torch_limber.reset_metrics()
    assert report(dataclasses.replace(batch(seed, 5), ways=("draft", "plain", "donated", "traced"))) is None
    assert "sizes or floats that changed" in torch_limber.explain().details()


def test_random_programs_agree_when_they_run_in_pieces():
    ways = ("draft", "plain", "donated", "recorded", "pieces")
    assert report(dataclasses.replace(batch(200, 3), ways=ways)) is None


def test_random_programs_agree_when_their_pieces_are_tightened():
    torch_limber.reset_metrics()
    ways = ("draft", "plain", "donated", "recorded", "tight pieces")
    assert report(dataclasses.replace(batch(210, 3), ways=ways, lengths=CHANGING * 2)) is None
    assert any(program.plan.outer and runs for program, runs in runtime.report.log.runs.items())


def test_random_programs_agree_when_backward_is_replayed():
    torch_limber.reset_metrics()
    programs = [p for p in batch(300, 40).programs if any("backward" in line for line in p.parts[1])][:3]
    assert report(Batch(programs, (*WAYS[0], "whole", "replayed"), False, None, CHANGING)) is None
    assert "sizes or floats that changed" in torch_limber.explain().details()


def test_a_lost_rounding_is_not_excused(monkeypatch):
    monkeypatch.setattr(type(backend.target()), "guards", ())
    lines = ["t0 = wild(0, [40], torch.float32)", "t1 = near(t0.sin())", "t2 = near(t0.exp()) + 1e7 - 1e7"]
    text = report(Batch([Program(0, False, True, [[], lines, []])], WAYS[0], False, None, [{}]))
    assert "t2 has" in text
    assert "sin" not in text
