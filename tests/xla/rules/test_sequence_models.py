"""Recurrent layers and the transformer's fast paths against the CPU."""

import copy

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves


def seeded(kind, *args, **kwargs):
    torch.manual_seed(0)
    return kind(*args, **kwargs).double()


def with_gradients(model, call):
    """A function of the input that gives the model's results, and the gradients of its parameters."""

    def run(x):
        placed = copy.deepcopy(model).to(x.device)
        results = [leaf for leaf in tree_leaves(call(placed, x)) if leaf.is_floating_point()]
        grads = torch.autograd.grad(sum(result.sin().sum() for result in results), list(placed.parameters()))
        return results, [grad.contiguous() for grad in grads]

    return run


@pytest.mark.parametrize(("kind", "options"), [(nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {"bias": False})])
def test_packed_sequences(kind, options, poison):
    def call(model, x):
        output, state = model(rnn.pack_padded_sequence(x, [3, 5, 1], enforce_sorted=False))
        return rnn.pad_packed_sequence(output, batch_first=True, padding_value=2.0, total_length=6), state

    model = seeded(kind, 3, 4, 2, bidirectional=True, **options)
    assert_like_cpu(with_gradients(model, call), noise(5, 3, 3).double())


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_cells(kind):
    assert_like_cpu(with_gradients(seeded(kind, 3, 4), lambda cell, x: cell(x, cell(x))), noise(5, 3).double())


def test_a_recurrent_layer_has_a_second_derivative(poison):
    def call(model, x):
        return torch.autograd.grad(model(x.requires_grad_())[0].square().sum(), x, create_graph=True)[0].contiguous()

    assert_like_cpu(with_gradients(seeded(nn.LSTM, 3, 4, batch_first=True), call), noise(2, 4, 3).double())


def test_a_changing_length_needs_no_compile():
    step = with_gradients(seeded(nn.GRU, 3, 4, bidirectional=True), lambda model, x: model(x))
    for length in (20, 30, 21):
        assert_like_cpu(step, noise(length, 2, 3).double())
    with counting() as counts:
        for length in (25, 23, 29):
            assert_like_cpu(step, noise(length, 2, 3).double())
    assert counts["compiles"] == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [[[0, 0, 0, 1], [0, 0, 1, 1]], [[1, 0, 0, 0], [0, 0, 1, 1]]], ids=["end", "start"])
def test_an_encoder_in_evaluation(padding):
    layer = seeded(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8).double()).eval()

    @torch.no_grad()
    def run(x, mask):
        return copy.deepcopy(model).to(x.device)(x, src_key_padding_mask=mask)

    assert_like_cpu(run, noise(2, 4, 8).double(), torch.tensor(padding).bool())


def test_multi_head_attention_in_evaluation():
    model = seeded(nn.MultiheadAttention, 8, 2, batch_first=True).eval()

    @torch.no_grad()
    def run(x, mask):
        return copy.deepcopy(model).to(x.device)(x, x, x, attn_mask=mask)

    assert_like_cpu(run, noise(2, 4, 8).double(), torch.ones(4, 4).bool().triu(1))


def test_unsorted_lengths_are_refused():
    with pytest.raises(RuntimeError, match="sorted"):
        rnn.pack_padded_sequence(noise(5, 2, 3).to(DEV), [3, 5])
