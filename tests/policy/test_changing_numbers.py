"""Lengths, offsets and scalars that the host knows: they may change on every call, at the price of a few compiles."""

import random
import re

import jax
import pytest
import torch
import torch.nn.functional as F
from support import DEV, counting, noise, to_host

import torch_limber

pytestmark = [pytest.mark.usefixtures("cold"), pytest.mark.unit("program")]


def overwritten(a, b):
    canvas = a.new_ones(80, 6)
    canvas[len(a) : len(a) + len(b)] *= b + a.sum(0)
    return canvas


#: Each takes `a` of shape [n, 6] and `b` of shape [m, 6].
FUNCTIONS = {
    "statistics": lambda a, b: a.sum(0) / (len(a) + 1) + b.square().mean(0).nan_to_num(),
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None].cos()),
    "merged axes": lambda a, b: (a[:, None] - b).reshape(-1, 6).cumsum(0),
    "slices": lambda a, b: torch.cat([b, a])[len(a) // 3 :: 2].flip(0),
    "a write at an offset": overwritten,
    "positions": lambda a, b: (a @ b.t()).triu(len(a) - len(b)) * torch.arange(len(b), device=a.device),
    "a mask over a changing length": lambda a, b: b[b[:, 1] < 0.3].sum(0) * a,
}
#: The lengths meet each other, the width, and 0 and 1, and then part again.
COINCIDENCES = [(6, 6), (7, 7), (7, 6), (12, 6), (1, 9), (9, 1), (0, 5), (32, 31)]


def with_gradients(function, n, m, device):
    a, b = (noise(length, 6, seed=n + 2 * m, dtype=torch.float64).to(device).requires_grad_() for length in (n, m))
    result = function(a, b)
    return to_host((result, *torch.autograd.grad(result.sin().sum(), (a, b))))


def assert_right(function, lengths):
    for n, m in lengths:
        torch.testing.assert_close(with_gradients(function, n, m, DEV), with_gradients(function, n, m, "cpu"))


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_lengths_may_coincide_and_then_cost_no_more_compiles(function):
    rng = random.Random(0)
    assert_right(function, COINCIDENCES)
    with counting() as counts:
        assert_right(function, [(rng.randint(6, 31), rng.randint(6, 31)) for _ in range(25)])
    assert counts["compiles"] <= 2 and counts["size_reads"] == 0
    assert not torch_limber.metrics().fallbacks


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_padding_never_reaches_a_result(function, poison):
    assert_right(function, [(9, 14), (7, 11)])


def test_a_scalar_that_changes_costs_one_more_compile():
    x = noise(5)
    for rate in (0.5, 0.25, 0.125, 3.0, -0.0, 1e-3):
        torch.testing.assert_close(x.to(DEV).add(x.to(DEV), alpha=rate).cpu(), x.add(x, alpha=rate))
    assert torch_limber.metrics().compiles == 2


def test_numbers_that_were_equal_need_not_stay_so():
    x = torch.arange(8.0)
    for start, factor, shift in [(2, 2, 2), (3, 3, 3), (4, 4, 4), (4, 5, 5), (2, 3, 4), (5, 5, 5)]:
        assert (x.to(DEV)[start:] * factor + shift).tolist() == (x[start:] * factor + shift).tolist()


def test_a_cache_that_grows_by_a_row_stays_on_the_device_and_compiles_little():
    def run(device):
        cache = noise(2, 3, 8).to(device)
        for step in range(150):
            cache = torch.cat([cache, noise(2, 1, 8, seed=step).to(device)], 1)
            yield (cache @ cache[:, -1:].mT).softmax(1).amax().item()

    assert list(run(DEV)) == pytest.approx(list(run("cpu")), rel=1e-4)
    assert torch_limber.metrics().compiles <= 6


def test_a_new_length_needs_no_helper_program_for_its_upload_or_its_read():
    def double(length):
        assert torch.equal((torch.arange(length).to(DEV) * 2).cpu(), torch.arange(length) * 2)

    def note(event, *_, **__):
        events.append(event)

    events = []
    double(33)
    double(64)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with counting() as counts:
            for length in range(34, 64):
                double(length)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert counts["compiles"] == 0 and not [event for event in events if "compile" in event]


def programs_for(lengths):
    """Trains a model whose own operators compare nothing, so that any comparison in its program is a mask."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv1d(3, 5, 3), torch.nn.Tanh(), torch.nn.Softmax(2)]
    model = torch.nn.Sequential(*layers).to(DEV)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for length in lengths:
        optimizer.zero_grad()
        output = model(noise(7, 3, length).to(DEV))
        (output @ output.mT).sum().backward()  # the guard on a division would compare
        optimizer.step()
    torch_limber.sync()
    return torch_limber.explain()


def test_a_static_model_has_no_masks_and_no_padding():
    explanation = programs_for([21, 21, 21])
    text = "".join(explanation.hlo())
    assert not re.findall(r"\b(?:compare|select|dynamic-slice)\(", text)
    assert "f32[7,3,21]" in text and explanation.padding_waste == 0


def test_the_same_model_on_changing_lengths_has_both():
    explanation = programs_for([21, 23, 19])
    assert "compare(" in "".join(explanation.hlo()) and explanation.padding_waste > 0
