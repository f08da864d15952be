import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, noise

import torch_limber


def two_layers(x, first, second, bias):
    return F.linear(F.linear(x, first, bias).tanh(), second)


@pytest.mark.usefixtures("plain_and_poison")
def test_linear_layers_over_changing_batches_and_lengths_are_right():
    for batch, length in ((3, 5), (3, 7), (4, 9), (2, 6)):
        assert_like_cpu(two_layers, noise(batch, length, 8), noise(16, 8), noise(10, 16), noise(16), grad=True)


@pytest.mark.usefixtures("poison")
def test_rows_that_are_split_in_another_way_are_really_merged():
    assert_like_cpu(lambda x, w: (x.flatten(0, 1) @ w).view(6, 4, 5), noise(4, 6, 3), noise(3, 5), grad=True)
    assert_like_cpu(lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w), noise(4, 6, 3), noise(3, 5), noise(24, 5))
    assert_like_cpu(lambda x, y: x.flatten(0, 1).t() @ y.flatten(0, 1), noise(4, 6, 3), noise(6, 4, 5), grad=True)


def test_a_linear_layer_does_not_compact_a_padded_length(debugging):
    debugging("")
    torch_limber.reset_metrics()
    for length in (5, 7):
        assert_like_cpu(two_layers, noise(3, length, 8), noise(16, 8), noise(10, 16), noise(16), grad=True)
    assert " gather(" not in torch_limber.explain().hlo()[-1]
