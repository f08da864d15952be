"""Size arithmetic against Python's ints. Small bounds let a test try every value of every symbol."""

import itertools
import math
import operator

import pytest
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st

from torch_limber._src.sizes import expr, intervals
from torch_limber._src.sizes.expr import Expr, Undecided, equal, maximum, minimum, substitute, symbol

#: Each operation on sizes, and on ints. The last few are shapes that slices, pools and reshapes give to a size.
OPERATIONS = {
    "+": (operator.add,) * 2,
    "-": (operator.sub,) * 2,
    "*": (operator.mul,) * 2,
    "//": (operator.floordiv,) * 2,
    "%": (operator.mod,) * 2,
    "min": (minimum, min),
    "max": (maximum, max),
    "<": (operator.lt,) * 2,
    "<=": (operator.le,) * 2,
    ">": (operator.gt,) * 2,
    ">=": (operator.ge,) * 2,
    "==": (equal, operator.eq),
    "rest": (lambda a, b: a - minimum(a, b), lambda a, b: max(a - b, 0)),
    "// positive": (lambda a, b: a // maximum(b, 1), lambda a, b: a // max(b, 1)),
    "% positive": (lambda a, b: a % maximum(b, 1), lambda a, b: a % max(b, 1)),
    "// gap": (lambda a, b: b // (maximum(a, b) - a + 1), lambda a, b: b // (max(a, b) - a + 1)),
    "windows": (lambda a, b: (a + b) // 2 - a // 3,) * 2,
}

leaves = st.sampled_from("nmk") | st.sampled_from("nm") | st.integers(-4, 7)
trees = st.recursive(leaves, lambda tree: st.tuples(st.sampled_from(list(OPERATIONS)), tree, tree), max_leaves=7)
compound = st.tuples(st.sampled_from(list(OPERATIONS)), trees, trees)
polynomials = st.recursive(leaves, lambda tree: st.tuples(st.sampled_from("+-*"), tree, tree), max_leaves=5)
limits = st.tuples(*[st.tuples(st.sampled_from([0, 0, 1, 2]), st.sampled_from([1, 2, 3, 6, math.inf]))] * 3)
WIDE = ((0, math.inf), (0, 6), (0, math.inf))


def evaluate(tree, values, side=1):
    if isinstance(tree, tuple):
        result = OPERATIONS[tree[0]][side](*(evaluate(branch, values, side) for branch in tree[1:]))
        return int(result) if isinstance(result, bool) else result
    return values["nmk".index(tree)] if isinstance(tree, str) else tree


def symbols(limits):
    return [symbol(index, low, low + span) for index, (low, span) in enumerate(limits)]


def build(tree, limits):
    try:
        return evaluate(tree, symbols(limits), side=0)
    except (Undecided, ZeroDivisionError):
        reject()


def points(limits, *trees):
    """Every value of the symbols that occur. One with no bound gets small values, and a huge one."""
    spans = [[0, 1, 2, 3, 5, 10**6 + 1] if span == math.inf else range(span + 1) for _, span in limits]
    used = [f"'{name}'" in repr(trees) for name in "nmk"]
    return itertools.product(*([low + i for i in s] if u else [low] for (low, _), s, u in zip(limits, spans, used)))


def value_of(size, point):
    """What the device would compute: an evaluation that shares no simplification with the code under test."""
    plain = {"floordiv": operator.floordiv, "mod": operator.mod, "min": min, "max": max}
    plain |= {"nonnegative": lambda a: int(a >= 0), "zero": lambda a: int(a == 0)}

    def of_atom(atom):
        if atom.op == "symbol":
            return point[atom.args[0]]
        return plain[atom.op](*(value_of(argument, point) for argument in atom.args))

    return size if isinstance(size, int) else sum(c * math.prod(map(of_atom, m)) for m, c in size.terms)


@settings(max_examples=500)
@given(compound, limits)
@example(("// gap", "n", "k"), WIDE)
def test_an_expression_has_pythons_value_within_its_bounds(tree, limits):
    size = build(tree, limits)
    low, high = expr.interval(size)
    for point in points(limits, tree):
        assert low <= value_of(size, point) == evaluate(tree, point) <= high


@settings(max_examples=300)
@given(compound, limits)
def test_no_proof_goes_beyond_the_values_that_occur(tree, limits):
    size, values = build(tree, limits), {evaluate(tree, point) for point in points(limits, tree)}
    assert not expr.provably_nonnegative(size - min(values) - 1)
    assert not expr.provably_nonnegative(max(values) - 1 - size)
    for value in sorted(values)[:4]:
        condition = build(("==", tree, value), limits)
        assert condition != 0 and (condition != 1 or len(values) == 1)
    if 0 in values and isinstance(size, Expr):
        with pytest.raises(Undecided):
            bool(size)


@given(compound, limits)
def test_substituting_every_symbol_gives_the_int(tree, limits):
    size = build(tree, limits)
    for point in itertools.islice(points(limits, tree), 0, None, 5):
        found = substitute(size, dict(enumerate(point)))
        assert type(found) is int and found == evaluate(tree, point)


@given(compound, trees)
def test_substituting_an_expression_keeps_the_value(tree, other):
    replacement = ("max", other, 0)
    try:
        size = substitute(build(tree, WIDE), {0: build(replacement, WIDE)})
    except Undecided:
        reject()
    for point in points(WIDE, tree, other):
        assert value_of(size, point) == evaluate(tree, (evaluate(replacement, point), *point[1:]))


@given(st.lists(polynomials | st.tuples(st.sampled_from(["min", "windows"]), leaves, leaves), min_size=3, max_size=3))
def test_equal_polynomials_are_one_object(three):
    a, b, c = (build(tree, WIDE) for tree in three)
    try:
        assert a + b == b + a and a * b == b * a and (a + b) + c == a + (b + c) and (a * b) * c == a * (b * c)
        assert a * (b + c) == a * b + a * c and a + b - b == a and type(a - a) is int
        assert minimum(a, b) == minimum(b, a) and maximum(a, b) == maximum(b, a) and equal(a, b) == equal(b, a)
    except Undecided:
        reject()


@given(polynomials, polynomials)
def test_division_adds_up_and_undoes_a_product(first, second):
    a, b = build(first, WIDE), build(second, WIDE)
    if b == 0:
        with pytest.raises(ZeroDivisionError):
            expr.divide(a, b)
    else:
        quotient, remainder = expr.divide(a, b)
        assert quotient * b + remainder == a
        assert expr.exact_quotient(a * b, b) == a


@given(compound, limits)
def test_a_typical_value_is_one_that_could_occur(tree, limits):
    limits = [(low, min(span, 4)) for low, span in limits]
    assert expr.typical(build(tree, limits)) in {evaluate(tree, point) for point in points(limits, tree)}


ends = st.tuples(st.integers(-6, 6), st.integers(0, 6), st.booleans(), st.booleans())


@settings(max_examples=200)
@given(st.sampled_from(["add", "mul", "floordiv", "mod", "min", "max"]), st.tuples(ends, ends))
def test_an_interval_holds_every_result(name, operands):
    spans = [(-math.inf if down else low, math.inf if up else low + span) for low, span, down, up in operands]
    samples = [[x for x in (-1000, *range(-7, 14), 1000) if low <= x <= high] for low, high in spans]
    function = {"min": min, "max": max}.get(name) or getattr(operator, name)
    low, high = intervals.OPERATIONS[name](*spans)
    for a, b in itertools.product(*samples):
        assert (name in ("floordiv", "mod") and b < 1) or low <= function(a, b) <= high


@pytest.mark.parametrize(
    "claim",
    [
        lambda n, m: n // 2 <= n,
        lambda n, m: 2 * ((n + 1) // 2) >= n,
        lambda n, m: n % 3 < 3,
        lambda n, m: minimum(n, m) <= n,
        lambda n, m: maximum(n - 1, 0) <= n,
        lambda n, m: minimum(n, m) <= maximum(n, m),
        lambda n, m: n * minimum(m, 3) <= n * m,
        lambda n, m: equal((6 * n + 4) // 2, 3 * n + 2),
        lambda n, m: equal((n * m + n) // (m + 1), n),
        lambda n, m: equal(4 * n % 2, 0),
        lambda n, m: equal(maximum(maximum(n - 1, 0) - 1, 0), maximum(n - 2, 0)),
        lambda n, m: 1 - equal(2 * n, 2 * m + 1),
    ],
)
def test_everyday_facts_are_proved(claim):
    assert expr.provably(claim(symbol(0, 0, math.inf), symbol(1, 0, math.inf)))


@pytest.mark.parametrize(
    "question",
    [int, float, bool, range, lambda n: 12 // n, lambda n: n * 0.5, lambda n: n * 2 + n * 2.0, lambda n: n < 2.5],
)
def test_what_needs_the_value_is_undecided(question):
    with pytest.raises(Undecided):
        question(symbol(0, 0, 6))


def test_an_expression_cannot_grow_without_limit():
    size = symbol(0, 0, math.inf)
    with pytest.raises(Undecided):
        for _ in range(expr.LONGEST):
            size = (3 * size + 1) // 2
