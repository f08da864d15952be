"""Any layout over any storage reads and writes the elements that PyTorch would."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEV, IS_LONG

from torch_limber._src.graph.paths import memory_order, windows
from torch_limber._src.layout import Layout


@st.composite
def chains(draw, most=4):
    """A storage's sizes and order of axes, and a function that takes a chain of views."""
    sizes = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    order = draw(st.permutations(range(len(sizes))))
    x, steps = torch.empty_permuted(sizes, order), []
    for _ in range(draw(st.integers(1, most))):
        dim, other = (draw(st.integers(0, x.dim() - 1)) for _ in range(2))
        start = draw(st.integers(0, x.shape[dim] - 1))
        count, step = draw(st.integers(1, x.shape[dim] - start)), draw(st.integers(1, 3))
        choices = [
            ("transpose", dim, other),
            ("__getitem__", (*[slice(None)] * dim, slice(start, start + count, step))),
            ("unfold", dim, count, count + step - 1),
            ("unsqueeze", dim),
        ]
        choices += [("select", dim, start)] * (x.dim() > 1) + [("diagonal", 0, dim, other)] * (dim != other)
        choices += [("view", -1)] * x.is_contiguous() + [("unflatten", dim, (count, -1))] * (x.shape[dim] % count == 0)
        steps.append(draw(st.sampled_from(choices)))
        x = follow(x, steps[-1:])
    return sizes, order, steps


def follow(x, steps):
    for name, *arguments in steps:
        x = getattr(x, name)(*arguments)
    return x


def numbered(sizes, order):
    """Each element holds its own address."""
    x = torch.empty_permuted(sizes, order, dtype=torch.int32)
    x.as_strided([x.numel()], [1]).copy_(torch.arange(x.numel()))
    return x


@settings(max_examples=500 if IS_LONG else 200)
@given(chains())
def test_the_windows_of_a_view_pick_its_elements(chain):
    sizes, order, steps = chain
    base = numbered(sizes, order)
    view = follow(base, steps)
    path = windows(Layout.of(base), Layout.of(view))
    if path is None:
        assert any(name in ("unfold", "diagonal", "view") for name, *_ in steps)
        return
    grid = torch.arange(base.numel()).view([window.length for window in path])
    taken = grid[tuple(slice(w.start, w.start + w.size * w.step, w.step) for w in path)]
    dims = [dim for window in path for dim in window.dims]
    assert sorted(dims) == sorted(memory_order(Layout.of(view)))
    assert taken.flatten().tolist() == view.permute(*dims, *set(range(view.dim())) - set(dims)).flatten().tolist()


@settings(max_examples=30 if IS_LONG else 10)
@given(st.lists(chains(), min_size=1, max_size=3))
def test_writes_through_chains_of_views_reach_their_storage(several):
    def run(device):
        made = []
        for sizes, order, steps in several:
            base = numbered(sizes, order).to(device)
            for end in reversed(range(len(steps))):
                follow(base, steps[: end + 1]).mul_(-2).add_(end)
            made += [base, follow(base, steps) + 1]
        return [(tensor.tolist(), tensor.storage_offset()) for tensor in made]

    assert run(DEV) == run("cpu")
