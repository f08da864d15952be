"""The LIMBER_DEBUG modes, and the graph verifier."""

import sys
import warnings

import numpy as np
import pytest
import torch
from support import DEV, counting, in_new_process

import torch_limber
from torch_limber._src.graph import Tape
from torch_limber._src.graph.slots import slot_at
from torch_limber._src.graph.verify import MalformedGraph, verify
from torch_limber._src.runtime import pending
from torch_limber._src.xla.lowering import Lowering


def test_eager_mode_gives_plain_sizes_and_errors_at_once(debugging):
    debugging("eager")
    x = torch.tensor([1.0, -2.0, 3.0]).to(DEV)
    with counting() as counts:
        kept = x[x > 0]
    assert counts["executions"] > 0 and type(kept.shape[0]) is int and not torch_limber.is_dynamic(kept)
    with pytest.raises(IndexError):
        kept[torch.tensor([2]).to(DEV)]
    assert kept.tolist() == [1, 3]


def test_poison_mode_gives_every_axis_slack_and_fills_it_with_garbage(poison):
    reals, integers = torch.ones(2, 3).to(DEV) + 1, torch.ones(4, dtype=torch.int32).to(DEV) + 1
    assert (reals.tolist(), integers.tolist()) == ([[2, 2, 2]] * 2, [2] * 4)
    padded_reals, padded_integers = (np.asarray(x._storage.value.data) for x in (reals, integers))
    for slack in (padded_reals[2:], padded_reals[:, 3:]):
        assert slack.size and np.isnan(slack).all()
    assert len(padded_integers) > 4 and (abs(padded_integers[4:]) > 1000).all()


def test_check_mode_is_silent_about_a_training_step_and_keeps_its_errors(debugging):
    debugging("check")
    weight = torch.ones(3, 3).to(DEV).requires_grad_()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = torch.arange(12.0).view(4, 3).to(DEV)
        (x[x[:, 0] > 2] @ weight).sum().backward()
        assert weight.grad[:, 0].tolist() == [18, 21, 24]
        with pytest.raises(IndexError):
            x[torch.tensor([4]).to(DEV)].tolist()


def test_check_mode_names_the_line_of_the_first_wrong_result(debugging, monkeypatch, tmp_path):
    def miscompiling(self, node, held, position):
        made = lower(self, node, held, position)
        return [made[0]._replace(array=made[0].array - 1)] if position and node.rule == "aten.neg" else made

    debugging("check")
    lower = Lowering._node
    monkeypatch.setattr(Lowering, "_node", miscompiling)
    monkeypatch.setenv("LIMBER_CACHE_DIR", str(tmp_path))
    right = torch.ones(3).to(DEV) * 2
    wrong, line = -right, sys._getframe().f_lineno
    later = wrong + 1
    with pytest.warns(RuntimeWarning, match=f"neg.* at {__file__}:{line} differs in 3 of 3 .* -3.0, against -2.0"):
        later.tolist()


def test_the_mode_comes_from_the_environment():
    assert (
        in_new_process("print(torch.ones(3).to(DEV).nonzero().shape)", LIMBER_DEBUG="eager") == "torch.Size([3, 1])\n"
    )


def recorded():
    """A copy of the tape for `(x * 2).sum()`, which a test may damage."""
    torch_limber.sync()
    (torch.ones(3).to(DEV) * 2).sum()
    tape, copy = pending.current().tape, Tape(None)
    copy.calls, copy.leaves = list(tape.calls), dict(tape.leaves)
    return copy


@pytest.mark.parametrize(
    ("position", "damage", "fault"),
    [
        (0, lambda calls: {"edges": (slot_at(1),)}, "a later call"),
        (1, lambda calls: {"edges": ()}, "number of inputs"),
        (0, lambda calls: {"late": ()}, "number of scalars"),
        (1, lambda calls: {"outputs": calls[0].outputs}, "is no"),
    ],
)
def test_the_verifier_names_what_is_wrong_with_a_graph(position, damage, fault):
    tape = recorded()
    verify(tape)
    tape.calls[position] = tape.calls[position]._replace(**damage(tape.calls))
    with pytest.raises(MalformedGraph, match=fault):
        verify(tape)
