"""What common layers cost the host, counted in calls on the tape, and that they still give the CPU's answers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise, to_host
from torch import nn

from torch_limber._src.runtime import pending


def _calls_of(function, *args):
    before = len(pending.current().tape.calls)
    function(*args)
    return len(pending.current().tape.calls) - before


@pytest.mark.parametrize(
    ("layer", "sizes", "calls"),
    [(nn.Linear(3, 4), (3,), 1), (nn.BatchNorm1d(3), (5, 3), 3), (nn.GRUCell(3, 4), (5, 3), 4)],
    ids=["linear of a vector", "batch norm", "cell"],
)
def test_a_layer_takes_few_calls(layer, sizes, calls):
    layer, x = copy.deepcopy(layer).to(DEV), noise(*sizes).to(DEV)
    assert _calls_of(layer, x) == calls


def test_nonzero_is_a_sum_a_count_and_its_positions():
    assert _calls_of(torch.nonzero, (noise(4, 3) > 0).to(DEV)) == 3


def test_running_statistics_may_be_views_and_are_taken_back_with_an_error():
    def run(device):
        both, variance = torch.ones(2, 3).to(device), torch.ones(3).to(device)
        F.batch_norm(noise(5, 3).to(device), both[1], variance, training=True)
        with pytest.raises(IndexError):
            rows = noise(5, 3).to(device)[torch.tensor([0, 9]).to(device)]
            F.batch_norm(rows, both[1], variance, training=True).cpu()
        return both, variance

    torch.testing.assert_close(to_host(run(DEV)), run("cpu"))


def _cell(name, x):
    gates = {"lstm": 4, "gru": 3}[name]
    weights = [noise(gates * 3, 3, seed=i).to(x) for i in (1, 2)] + [noise(gates * 3).to(x), None]
    return (
        torch.lstm_cell(x, (x.sin(), x.cos()), *weights)[0] if name == "lstm" else torch.gru_cell(x, x.sin(), *weights)
    )


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_cell_takes_a_batch_that_depends_on_data_and_has_a_second_derivative(name, poison):
    def slope(x):
        return torch.autograd.grad(_cell(name, x).square().sum(), x, create_graph=True)[0]

    assert_like_cpu(slope, noise(5, 3).double(), dynamic=0, grad=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_cells_backward_can_be_batched(name):
    def slopes(x):
        y = _cell(name, x.requires_grad_())
        seeds = noise(2, 5, 3).to(x.device)
        mapped = torch.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True))(seeds)
        return mapped, torch.autograd.grad(y, x, seeds, is_grads_batched=True)

    torch.testing.assert_close(to_host(slopes(noise(5, 3).to(DEV))), slopes(noise(5, 3)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_answers_are_the_same(mode):
    def layers(x):
        with mode():
            heads = F.linear(x, x[:3].clone(), x[0])[None, None]
            return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True), _cell("gru", x)

    assert_like_cpu(layers, noise(5, 3))


def test_a_cell_refuses_a_state_of_another_batch():
    with pytest.raises(RuntimeError, match="do not fit"):
        nn.GRUCell(3, 4).to(DEV)(noise(5, 3).to(DEV), noise(2, 4).to(DEV))
