"""Backward through a loop in which each turn makes a selection and reads something."""

import pytest
import torch
from support import DEV, counting, noise

import torch_limber


def gradients(device, counts, reads=True):
    """Each expert takes its own tokens. One that has none is left out."""
    owners = torch.repeat_interleave(torch.tensor(counts)).to(device)
    x, weights = (t.to(device).requires_grad_() for t in (noise(len(owners), 3), noise(len(counts), 3, 3)))
    total = x.sum()
    for expert in range(len(counts)):
        tokens = x[owners == expert]
        if not reads or len(tokens):
            total = total + (tokens @ weights[expert]).tanh().sum()
    return [gradient.cpu() for gradient in torch.autograd.grad(total, (x, weights))]


def cuts():
    return "backward left a turn of a loop" in str(torch_limber.explain())


def test_turns_share_their_programs_whichever_are_left_out():
    torch_limber.reset_metrics()
    for counts in ([4, 5, 6, 7, 8, 9], [9, 8, 7, 6, 5, 4], [5, 0, 4, 7, 6, 8], [6, 0, 8, 5, 7, 9], [6, 7, 0, 5, 8, 4]):
        torch.testing.assert_close(gradients(DEV, counts), gradients("cpu", counts))
    with counting() as later:
        for counts in ([7, 5, 9, 0, 8, 9], [9, 0, 7, 0, 8, 7]):
            torch.testing.assert_close(gradients(DEV, counts), gradients("cpu", counts))
    assert cuts() and later["compiles"] == 0


@pytest.mark.parametrize(("counts", "reads"), [([2, 3, 4, 5], False), ([2, 3], True)])
def test_a_loop_that_reads_nothing_or_is_short_keeps_one_backward_graph(counts, reads):
    torch_limber.reset_metrics()
    torch.testing.assert_close(gradients(DEV, counts, reads), gradients("cpu", counts, reads))
    assert not cuts()
