"""A size as the user meets it: a `SymInt`, and the `SymBool`s and `SymFloat`s that come of it."""

import copy
import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support import DEV, counting, nothing_runs

import torch_limber
from torch_limber._src.sizes import Scope, symbol, to_torch


class Known(Scope):
    """Stands in for the device: it has the values, and gives them up when it is asked."""

    def __init__(self, values):
        super().__init__()
        self.values, self.reads = values, 0
        self.sizes = [to_torch(symbol(index, 0, high), self) for index, high in enumerate((6, math.inf))]

    def read(self, size=None):
        self.reads += 1
        self.learn(dict(enumerate(self.values)), keep=False)

    def check(self, demand):
        return False


LAZY = [operator.add, operator.sub, operator.mul, torch.sym_min, torch.sym_max]
BINARY = [*LAZY, operator.floordiv, operator.mod, operator.truediv]
UNARY = [operator.neg, operator.pos, abs, torch.sym_float, torch.sym_int, math.floor, math.ceil, math.trunc, round]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def trees(binary, unary, *constants):
    def grown(tree):
        return st.tuples(st.sampled_from(binary), tree, tree) | st.tuples(st.sampled_from(unary), tree)

    return grown(st.recursive(st.one_of(st.sampled_from("nm"), *constants), grown, max_leaves=4))


def evaluate(tree, values):
    if isinstance(tree, tuple):
        return tree[0](*(evaluate(branch, values) for branch in tree[1:]))
    return values["nm".index(tree)] if isinstance(tree, str) else tree


def halved(n):
    return n // 2


def squared(n):
    return n**2


values = st.tuples(st.integers(0, 6), st.integers(0, 40))
integers = trees(LAZY, [operator.neg, abs, halved, squared], st.integers(-3, 7))
comparisons = st.tuples(st.sampled_from(COMPARISONS), integers, st.sampled_from(["n", "m", 0, 1, 3]))
conditions = st.tuples(st.sampled_from([operator.and_, operator.or_]), comparisons, comparisons)


@given(integers, values)
def test_integer_arithmetic_reads_nothing_and_keeps_true_bounds(tree, values):
    scope = Known(values)
    size, want = evaluate(tree, scope.sizes), evaluate(tree, values)
    low, high = torch_limber.bounds(size)
    assert scope.reads == 0
    assert {type(low), type(high)} <= {int, type(None)}
    assert (low is None or low <= want) and (high is None or want <= high)
    assert int(size) == want and torch_limber.bounds(size) == (want, want)


@settings(max_examples=300)
@given(trees(BINARY, UNARY, st.integers(-3, 7), st.sampled_from([0.5, -1.25, 2.0])), values)
def test_mixed_arithmetic_has_pythons_value(tree, values):
    try:
        want = evaluate(tree, values)
    except ZeroDivisionError:
        reject()
    assert float(evaluate(tree, Known(values).sizes)) == want


@given(comparisons | conditions | st.tuples(st.just(torch.sym_not), conditions), values)
def test_a_condition_is_read_only_when_it_is_asked(tree, values):
    scope = Known(values)
    condition = evaluate(tree, scope.sizes)
    assert scope.reads == 0
    assert bool(condition) == evaluate(tree, values)
    assert scope.reads <= 1


@given(st.sampled_from(BINARY + COMPARISONS), values, values)
def test_sizes_from_two_cuts_are_not_confused(function, first, second):
    got = function(Known(first).sizes[0], Known(second).sizes[0] + 1)
    assert got == function(first[0], second[0] + 1)


def test_a_size_prints_its_bound_until_it_is_read():
    n, m = Known((4, 9)).sizes
    assert [str(size) for size in (n, 2 * n + 1, m, n / 2)] == ["<=6", "<=13", "?", "?"]
    assert int(n) == 4
    assert [str(size) for size in (n, 2 * n + 1, m, n / 2)] == ["4", "9", "9", "2.0"]


def three():
    return torch.tensor([0, 5, 5, 0, 5]).to(DEV).nonzero().shape[0]


AWAY = {
    "a factor of a CPU tensor": lambda n: (torch.arange(3) * n).tolist(),
    "a float factor of a CPU tensor": lambda n: (torch.ones(2) * (n / 2)).tolist(),
    "a comparison with a CPU tensor": lambda n: (torch.arange(5) < n).tolist(),
    "added in place on the CPU": lambda n: torch.ones(2).add_(n).tolist(),
    "a size on the CPU": lambda n: torch.ones(2, n).tolist(),
    "a fill value": lambda n: torch.full((2,), n).tolist(),
    "an element": lambda n: torch.tensor([n, 1]).tolist(),
    "an index": lambda n: (torch.arange(9)[n].item(), torch.arange(9)[n : 2 * n].tolist()),
    "an index of a list": lambda n: ("abcde"[n], [1, 2, 3, 4][:n], [0] * n),
    "a key": lambda n: ({3: "found"}[n], n in {1, 3}),
    "text": lambda n: (f"{n}", f"{n:03d}", f"{n / 4:.2f}"),
    "mathematics": lambda n: (math.sqrt(n), float(n**0.5), int(2**n), int(max(n, 2)), int(n << 1), int(n & 1)),
    "numpy": lambda n: (np.zeros(n).shape, np.arange(5)[:n].tolist()),
    "a copy": lambda n: int(copy.copy(n)) + int(copy.deepcopy(n)),
}


@pytest.mark.parametrize("use", AWAY.values(), ids=AWAY)
def test_away_from_the_device_a_size_is_the_int_that_it_is(use):
    assert use(three()) == use(3)


def test_on_the_device_a_size_is_a_number_that_needs_no_read():
    def compute(n, device):
        x = torch.arange(4.0, device=device)
        return x * n + x / (n + 1) - x * (1 / n) + (x < n) + torch.full((4,), n // 2, device=device)

    with counting() as counts:
        with nothing_runs():
            got = compute(three(), DEV)
        torch.testing.assert_close(got.cpu(), compute(3, "cpu"))
    assert counts["size_reads"] == 0
