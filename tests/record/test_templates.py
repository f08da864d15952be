"""A call that comes back with other sizes gets its fragment from a template."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise

import torch_limber
from torch_limber._src import debug
from torch_limber._src.graph import Builder
from torch_limber._src.record import templates
from torch_limber._src.record.recipe import recipes


@pytest.fixture(autouse=True)
def nothing_known():
    recipes.clear()
    templates._known.cache_clear()


def _written(x):
    y = x.clone()
    y[:, 1:, ::2] += x[:, :-1, 1::2]
    return y


FUNCTIONS = {
    "elementwise": lambda x: (x * 2).tanh() + x,
    "heads": lambda x: F.scaled_dot_product_attention(*[x.unflatten(2, (2, 3)).transpose(1, 2)] * 3).flatten(1),
    "rows": lambda x: x.flatten(0, 1).T @ x.flatten(0, 1),
    "shifted": lambda x: torch.cat([x[:, 1:] - x[:, :-1], x[:, -1:]], 1),
    "prefix": lambda x: x + torch.arange(12, device=x.device)[: x.shape[1], None],
    "square": lambda x: (x @ x.mT).tril().sum(0).diagonal() * 2,
    "written": _written,
    "masked": lambda x: x[x[..., 0] > -9].cumsum(0).mean(0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_templates_are_right_for_sizes_that_coincide_with_others(name):
    for batch, length in [(5, 7), (4, 11), (7, 9), (6, 6), (2, 2), (3, 12), (2, 3), (1, 5), (4, 1), (3, 8)]:
        assert_like_cpu(FUNCTIONS[name], noise(batch, length, 6, dtype=torch.float64), grad=True)


@pytest.mark.parametrize("name", ["elementwise", "heads", "rows", "square", "masked"])
def test_a_new_length_builds_no_fragment(name, monkeypatch):
    monkeypatch.setattr(debug, "verify", False)
    built, finish = [], Builder.finish
    monkeypatch.setattr(Builder, "finish", lambda self, label, *rest: built.append(label) or finish(self, label, *rest))
    for batch, length in [(5, 7), (4, 11), (7, 13), (9, 17)]:
        built.clear()
        FUNCTIONS[name](noise(batch, length, 6).to(DEV)).cpu()
    assert built == (["indexing with a mask"] if name == "masked" else [])  # a count holds its bound


def test_a_changing_axis_is_not_taken_for_a_size():
    for dim in (3, 4, 2, 3):
        assert_like_cpu(lambda x, dim=dim: x.cumsum(dim), noise(*[2 + dim] * 5))


def test_a_template_does_not_hide_an_error():
    for length in (5, 7, 9, 11):
        x = noise(length, 3).to(DEV)
        view = x[1:]
        if length < 11:
            view.exp()
            torch_limber.sync()
    x.untyped_storage().resize_(4 * 3 * 5)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        view.exp()


def test_a_guess_gives_both_series():
    rng = random.Random(0)
    for _ in range(200):
        series = [
            [n, m, 8, n + 1, n * m * 4, 3 * (n + 1), n * n] for n, m in (rng.sample(range(2, 30), 2) for _ in "ab")
        ]
        formulas, parameters = templates._guess(*series)
        for ints in series:
            values = templates._Values([ints[place] for place in parameters])
            assert [values[formula] for formula in formulas] == ints


def test_a_loop_that_is_unrolled_on_one_tape_gets_a_template(monkeypatch):
    built, x = [], torch.zeros(301).to(DEV)
    monkeypatch.setattr(debug, "verify", False)
    monkeypatch.setattr(templates, "Builder", lambda *args: built.append(1) or Builder(*args))
    for i in range(301):
        x[i] = i
    assert x.tolist() == list(range(301)) and 0 < len(built) < 20
