"""`Layout` against PyTorch, and symbolic layouts against the layouts of ints that they stand for."""

import dataclasses
import math

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support import DEV, nothing_runs

from torch_limber._src.layout.layout import extent, innermost_first, packed, preserved, suggested_format
from torch_limber._src.sizes import maximum, minimum, substitute, symbol
from torch_limber.layout import Layout

aten = torch.ops.aten
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@st.composite
def layouts(draw, sizes, ranks=(0, 1, 2, 3, 4, 4, 5)):
    """Dense in some order, often channels-last, and then perhaps with gaps or broadcast dimensions."""
    rank = draw(st.sampled_from(ranks))
    usual = [list(reversed(range(rank)))] + [[1, *range(rank - 1, 1, -1), 0]] * (rank >= 3)
    order = draw(st.sampled_from(usual) | st.permutations(range(rank)))
    dense = packed([draw(sizes) for _ in range(rank)], order)
    strides = list(dense.strides)
    for position, factor in draw(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 2, 3])), max_size=2)):
        for dim in order[position:] if factor else order[position : position + 1]:
            strides[dim] = strides[dim] * factor
    return Layout(dense.sizes, strides, draw(st.sampled_from([0, 5])))


small = st.sampled_from([1, 2, 3, 1, 2, 4, 0])
arbitrary = st.lists(st.tuples(small, st.integers(0, 12)), min_size=1, max_size=5).map(lambda d: Layout(*zip(*d)))
plain = layouts(small) | arbitrary


def tensor_of(layout):
    return torch.empty(extent(layout)).as_strided(layout.sizes, layout.strides, layout.offset)


def facts(layout):
    formats = (torch.contiguous_format, *FORMATS.values())
    contiguity = [layout.is_contiguous(memory_format) for memory_format in formats]
    return contiguity, layout.is_non_overlapping_and_dense()


@settings(max_examples=500)
@given(plain)
def test_every_fact_is_pytorchs(layout):
    tensor = tensor_of(layout)
    assert Layout.of(tensor) == layout
    assert (layout.numel, layout.is_contiguous()) == (tensor.numel(), tensor.is_contiguous())
    assert layout.is_non_overlapping_and_dense() == aten.is_non_overlapping_and_dense(tensor)
    for memory_format in FORMATS.values() if tensor.dim() != 3 else ():
        assert layout.is_contiguous(memory_format) == tensor.is_contiguous(memory_format=memory_format)
        assert layout.is_strides_like(memory_format) == aten.is_strides_like_format(tensor, memory_format)


@settings(max_examples=300)
@given(plain)
def test_a_copy_gets_pytorchs_strides(layout):
    assert preserved(layout) == Layout.of(tensor_of(layout).clone())


@given(layouts(small, ranks=(3, 4, 5)))
def test_the_suggested_format_is_the_one_that_a_kernel_keeps(layout):
    assume(layout.numel > 0)
    padded = torch.constant_pad_nd(tensor_of(layout), (1, 1))
    assert Layout.of(padded) == Layout.dense(padded.shape, suggested_format(layout))


@given(plain)
def test_the_extent_is_the_least_storage_that_pytorch_accepts(layout):
    assume(layout.numel > 0)
    assert extent(layout) == torch.arange(extent(layout)).as_strided(*dataclasses.astuple(layout)).max() + 1


@given(st.lists(small, max_size=5))
def test_a_fresh_layout_is_that_of_empty(sizes):
    for memory_format in {torch.contiguous_format, FORMATS.get(len(sizes), torch.contiguous_format)}:
        assert Layout.dense(sizes, memory_format) == Layout.of(torch.empty(sizes, memory_format=memory_format))


@given(layouts(st.integers(1, 4), ranks=(3,)))
def test_channels_last_at_rank_three_is_that_of_an_image_one_row_high(layout):
    image = tensor_of(layout).unsqueeze(2)
    assert layout.is_contiguous(torch.channels_last) == image.is_contiguous(memory_format=torch.channels_last)
    fresh = torch.empty_like(image, memory_format=torch.channels_last).squeeze(2)
    assert Layout.dense(layout.sizes, torch.channels_last) == Layout.of(fresh)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Layout((2, 3), (1,)), "one stride for each size"),
        (lambda: Layout.dense((2, -1)), "negative"),
        (lambda: Layout.dense((2, 3), torch.channels_last), "rank 3 or 4"),
        (lambda: Layout.dense((2, 3, 4, 5), torch.channels_last_3d), "rank 5"),
        (lambda: Layout.dense((2, 3), torch.preserve_format), "request"),
        (lambda: Layout((2,), (1,)).is_contiguous(torch.preserve_format), "request"),
    ],
)
def test_what_is_no_layout_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


N, M, K = symbol(0, 0, 20), symbol(1, 0, 20), symbol(2, 0, math.inf)
#: Each is at least 2 at `POINT`. Several shrink as a symbol grows.
SIZES = [1, 2, 3, N, M, K, N + 1, 2 * K, N * M, (N + 1) // 2, 20 - N, maximum(N - M, 0), minimum(K, 3), N % 4]
POINT = {0: 11, 1: 5, 2: 7}
#: These never are.
THIN = [minimum(N, 1), symbol(3, 0, 1), 1 - minimum(M, 1)]


def at_point(layout):
    return Layout(*([substitute(n, POINT) for n in ns] for ns in (layout.sizes, layout.strides)), layout.offset)


@settings(max_examples=300)
@given(layouts(st.sampled_from(SIZES)))
@example(Layout.dense((3, 20 - N)))
def test_a_symbolic_layout_has_the_facts_of_the_ints_that_it_stands_for(layout):
    known = at_point(layout)
    assert facts(layout) == facts(known)
    assert suggested_format(layout) == suggested_format(known)
    assert innermost_first(layout) == innermost_first(known)
    assert at_point(preserved(layout)) == preserved(known)
    assert (substitute(layout.numel, POINT), substitute(extent(layout), POINT)) == (known.numel, extent(known))


@given(st.lists(st.sampled_from(SIZES[1:] + THIN), min_size=4, max_size=4), st.permutations(range(4)))
def test_a_packed_layout_is_dense_whatever_its_sizes_can_be(sizes, order):
    layout = packed(sizes, order)
    assert layout.is_non_overlapping_and_dense() and innermost_first(layout) == order


def four():
    return torch.tensor([1, 1, 0, 1, 0, 0, 1]).to(DEV).nonzero().shape[0]


@pytest.mark.parametrize("sizes", [lambda n: (n, 3, 2, 2), lambda n: (2, n, 3, n + 1), lambda n: (2, 3, 7 - n)])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.movedim(-1, 1), lambda t: t.movedim(1, -1), lambda t: t.mT])
def test_a_dynamic_tensor_knows_its_layout_without_a_read(sizes, view):
    def answers(tensor):
        return tensor.contiguous() is tensor, aten.is_non_overlapping_and_dense(tensor), facts(Layout.of(tensor))

    ours, theirs = view(torch.empty(sizes(four()), device=DEV)), view(torch.empty(sizes(4)))
    with nothing_runs():
        got = answers(ours)
    assert got == answers(theirs)
    for memory_format in FORMATS.values():
        assert aten.is_strides_like_format(ours, memory_format) == aten.is_strides_like_format(theirs, memory_format)


@pytest.mark.xfail(reason="PyTorch's C++ works this out itself, and asks whether the size is 0 or 1")
def test_pytorchs_own_is_strides_like_needs_no_read():
    image = torch.empty(four(), 3, 2, 2, device=DEV).movedim(-1, 1)
    with nothing_runs():
        assert aten.is_strides_like_format(image, torch.channels_last)


@pytest.mark.parametrize("width", [4, 5])
def test_a_size_is_read_where_only_its_value_can_say_whether_rows_touch(width):
    assert Layout((3, four()), (width, 1)).is_contiguous() == (width == 4)
