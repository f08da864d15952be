"""PyTorch's sparse and jagged samples against the CPU. A call is right, or else it is refused by name."""

import contextlib
import functools
import itertools
import random
import re
import unittest
import warnings

import pytest
import torch
from opinfo import comparing
from opinfo.cases import SEED, for_each
from support import DEV
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths
from torch.utils._pytree import tree_leaves, tree_map

import torch_limber

LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
QUICK = {*itertools.product(["sum", "mul", "tanh"], ["coo", "csr", "jagged"]), ("nn.functional.linear", "jagged")}
SAMPLES = 4
#: PyTorch's derivative takes a jagged tensor for a strided one, on the CPU too.
CRASH_IN_BACKWARD = {"split_with_sizes"}


def samples_of(name, aspect):
    op = (comparing.WITH_JAGGED if aspect == "jagged" else comparing.WITH_SPARSE)[name]
    draw = op.sample_inputs if aspect == "jagged" else functools.partial(op.sample_inputs_sparse, LAYOUTS[aspect])
    torch.manual_seed(SEED)
    found = []
    with contextlib.suppress(NotImplementedError, unittest.SkipTest):
        found += [(sample.input, sample.args, sample.kwargs) for sample in draw("cpu", comparing.main_dtype(op))]
    if not found and aspect != "jagged":  # PyTorch's own tests then make the first argument of a dense sample sparse
        for sample in op.sample_inputs("cpu", comparing.main_dtype(op)):
            with contextlib.suppress(RuntimeError, IndexError, AttributeError):
                x = sample.input.masked_fill(torch.rand(sample.input.shape) < 0.3, 0)
                found.append((x.to_sparse(layout=LAYOUTS[aspect]), sample.args, sample.kwargs))
    random.Random(SEED).shuffle(found)
    return op, found


def moved(sample, device, is_padded, grad):
    """With `is_padded`, the number of entries is one that only the device knows."""
    counts, shared = {}, {}

    def entries(part, dim):
        is_static = device == "cpu" or not is_padded
        return part.to(device, copy=True) if is_static else comparing.with_dynamic_size(part, dim, counts)

    def structure(part):  # jagged tensors combine only if they share it
        return part if part is None else shared.setdefault(id(part), part.to(device, copy=True))

    def move(x):
        if not isinstance(x, torch.Tensor):
            return x
        if x.is_nested:
            parts = entries(x._values, x._ragged_idx - 1), structure(x._offsets), structure(x._lengths)
            x = nested_view_from_values_offsets_lengths(*parts, x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen)
        elif x.layout == torch.sparse_coo:
            parts = entries(x._indices(), 1), entries(x._values(), 0)
            x = torch.sparse_coo_tensor(*parts, x.shape, is_coalesced=x.is_coalesced())
        else:
            x = x.to(device, copy=True)
        return x.detach().requires_grad_(grad and x.is_floating_point())

    return tree_map(move, sample)


def seen(x):
    """A result as plain data. The holes of a jagged tensor, and which zeros a sparse one stores, are left open."""
    if not isinstance(x, torch.Tensor):
        return x
    if x.is_nested:
        return [part.cpu() for part in x.detach().unbind()]
    return list(LAYOUTS.values()).index(x.layout) if x.layout in LAYOUTS.values() else -1, x.detach().cpu().to_dense()


def outcome(op, sample, grad):
    result = comparing.plain(op, sample)
    if not grad:
        return tree_map(seen, result)
    loss = sum((x.values() if x.is_nested else x.to_dense()).atan().sum() for x in tree_leaves(result))
    leaves = [x for x in comparing.tensors(sample) if x.requires_grad]
    return tree_map(seen, (result, torch.autograd.grad(loss, leaves, allow_unused=True)))


def verdict(op, sample, is_padded):
    """With gradients, where the CPU has them. None if the CPU refuses the call."""
    for grad in (True, False)[op.name in CRASH_IN_BACKWARD :]:
        with contextlib.suppress(Exception):
            want = outcome(op, moved(sample, "cpu", is_padded, grad), grad)
            break
    else:
        return None
    try:
        got = outcome(op, moved(sample, DEV, is_padded, grad), grad)
    except (NotImplementedError, TypeError) as error:
        assert re.match("limber (has no|computes with no|does not support) ", str(error))
        return "refused"
    if not comparing.has_open_values(op):
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)
    return "right"


def _aspects(name):
    op = comparing.WITH_SPARSE.get(name)
    sparse = [aspect for aspect, layout in LAYOUTS.items() if op and op.supports_sparse_layout(layout)]
    return sparse + ["jagged"] * (name in comparing.WITH_JAGGED)


@for_each({name: _aspects(name) for name in comparing.WITH_SPARSE | comparing.WITH_JAGGED}, QUICK, {})
def test_each_sample_is_right_or_refused(name, aspect, poison, record_property):
    with warnings.catch_warnings(action="ignore"):
        (op, samples), fallbacks = samples_of(name, aspect), torch_limber.metrics().fallbacks
        verdicts = (verdict(op, sample, bool(position % 2)) for position, sample in enumerate(samples[: 3 * SAMPLES]))
        verdicts = list(itertools.islice(filter(None, verdicts), SAMPLES))
    assert torch_limber.metrics().fallbacks == fallbacks
    record_property("verdicts", [("jagged" if aspect == "jagged" else "sparse", found) for found in verdicts])
    if not verdicts:
        pytest.skip("the database has no such call that the CPU accepts")
