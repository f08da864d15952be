"""An operator's own numbers may change on every call, and the program stays the same."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEV, counting, noise, to_host

LABELS = torch.tensor([2, 0, 3, 4, 1, 2])


def renormed(x, order):
    return F.embedding(LABELS[:3].to(x.device), x.detach().clone(), max_norm=0.01, norm_type=order)


def aligned(x, blank):
    return F.ctc_loss(x[:, None].log_softmax(2), LABELS[None, 1:2].to(x.device), [6], [1], blank=blank)


#: Each takes a matrix of 6 by 24, and a step from 0 to 3.
FUNCTIONS = {
    "slopes": lambda x, i: [
        F.leaky_relu(x, [0.3, -0.2, 0.01, 0.0][i]),
        F.elu(x, 0.5 + i),
        F.celu(x, 0.3 + i),
        F.softshrink(x, 0.1 * i),
        F.softplus(x, 1.5 + i),
        F.huber_loss(x, x.flip(0), delta=2.0 / (i + 1)),
    ],
    "orders": lambda x, i: [
        torch.linalg.vector_norm(x, 3 + i / 2, 1),
        torch.linalg.vector_norm(x.detach(), [-1.5, 0.5, -2, 7][i], 0),
        torch.cdist(x, x.cos(), 2.5 + i),
        torch.pdist(x, 0.3 + i),
        renormed(x, [3, -1.5, 0.5, 4][i]),
        torch.polygamma(2 + i, x.abs() + 0.5),
    ],
    "whole numbers": lambda x, i: [
        F.cross_entropy(x, LABELS.to(x.device), ignore_index=i + 1),
        aligned(x, i + 1),
        F.embedding_bag(LABELS.view(2, 3).to(x.device), x, padding_idx=i + 1),
        F.avg_pool2d(x[None], 2, divisor_override=i + 2),
        F.group_norm(x, [2, 4, 3, 2][i]),
        x.round(decimals=i + 1),
        (x * 1e4).round(decimals=-i - 1),
        x.detach().histc([5, 7, 6, 4][i]),
        *x.detach().histogram([5, 7, 6, 4][i]),
    ],
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_number_that_changes_gives_the_cpus_results_from_one_program(function):
    def run(device, step):
        x = noise(6, 24, dtype=torch.float64).to(device).requires_grad_()
        results = function(x, step)
        return to_host((results, torch.autograd.grad(sum(t.sin().sum() for t in results if t.requires_grad), x)))

    compiles = []
    for step in range(4):
        with counting() as counts:
            torch.testing.assert_close(run(DEV, step), run("cpu", step))
        compiles.append(counts["compiles"])
    assert compiles[2:] == [0, 0]


def test_the_named_orders_keep_their_own_code():
    x = noise(3, 4)
    for order in (3, 2.5, 0, 1, 2, math.inf, -math.inf):
        torch.testing.assert_close(x.to(DEV).norm(order, 1).cpu(), x.norm(order, 1))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, delta: F.huber_loss(x, x, delta=delta), 0.0),
        (lambda x, beta: F.smooth_l1_loss(x, x, beta=beta), -1.0),
        (F.softshrink, -0.5),
        (lambda x, slope: F.leaky_relu_(x * 2, slope).sum().backward(), -0.5),
        (lambda x, alpha: F.elu_(x * 2, alpha).sum().backward(), -0.5),
    ],
)
def test_a_bad_number_is_refused_after_a_good_one(function, bad):
    for device in ("cpu", DEV):
        x = noise(3).to(device).requires_grad_()
        function(x, 0.25)
        with pytest.raises(RuntimeError):
            function(x, bad)
