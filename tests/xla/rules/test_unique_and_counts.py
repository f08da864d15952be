"""Searching and counting."""

import math

import pytest
import torch
from support import DEV, assert_like_cpu, noise, nothing_runs

import torch_limber

WHOLE = (noise(9, 3) * 1.5).long()
COUNTS = torch.tensor([2, 0, 0, 3, 1, 0, 5, 2, 0])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32, torch.bfloat16], ids=str)
def test_unique_elements(dtype, poison):
    def unique(x):
        everything = {"return_inverse": True, "return_counts": True}
        return x.unique(), x.unique(return_counts=True), x.unique(**everything), x.unique_consecutive(**everything)

    assert_like_cpu(unique, WHOLE.to(dtype), dynamic=0)


def test_every_nan_is_unique_and_the_zeros_are_one():
    x = torch.tensor([math.nan, 0.0, math.inf, -0.0, math.nan, -math.inf, 1.0, math.inf])
    assert_like_cpu(lambda x: x.unique(return_counts=True), x)


@pytest.mark.parametrize("dynamic", [None, 0, 1])
def test_unique_slices(dynamic, poison):
    def unique(x):
        functions = torch.unique, torch.unique_consecutive
        return [f(x, dim=dim, return_inverse=True, return_counts=True) for f in functions for dim in (0, -2)]

    assert_like_cpu(unique, WHOLE.sign().clamp(max=0)[:, [0, 1, 1, 2]].reshape(9, 2, 2), dynamic=dynamic)


@pytest.mark.parametrize("x", [torch.tensor(3), WHOLE[:0]], ids=["scalar", "empty"])
@pytest.mark.parametrize("dynamic", [None, 0])
def test_unique_of_almost_nothing(x, dynamic):
    assert_like_cpu(lambda x: x.unique(return_inverse=True, return_counts=True), x, dynamic=dynamic)


def test_counted_sizes_stay_lazy():
    x = COUNTS.to(DEV)
    with nothing_runs():
        results = x.unique(), x.unique_consecutive(), x.bincount(), x.repeat_interleave(x)
        assert all(map(torch_limber.is_dynamic, results))
        assert not torch_limber.is_dynamic(x.repeat_interleave(x, output_size=13))


@pytest.mark.parametrize("dynamic", [None, 0])
def test_bincount_and_repeat_interleave(dynamic, poison):
    def count(n, x):
        bins = n.bincount(), n.bincount(x[:, 0], minlength=9), n.to(torch.uint8).bincount(n, minlength=2)
        return bins, x.repeat_interleave(n, 0), torch.repeat_interleave(n.int()), x.repeat_interleave(n * 0, 0)

    assert_like_cpu(count, COUNTS, noise(9, 3), dynamic=dynamic)


def test_a_confusion_matrix_reads_no_size():
    assert_like_cpu(lambda n: n.bincount(minlength=9).reshape(3, 3).diag(), COUNTS)


REFUSED = {
    "more bins than a matrix has": lambda n: (n + 4).bincount(minlength=4).view(2, 2),
    "a negative bin": lambda n: (n - 1).bincount(),
    "too few weights": lambda n: n.bincount(n[1:]),
    "float bins": lambda n: n.float().bincount(),
    "a negative repeat": lambda n: torch.repeat_interleave(n - 1),
    "a wrong output size": lambda n: n.repeat_interleave(n, output_size=4),
    "a sorter out of range": lambda n: torch.searchsorted(n, n, sorter=n + 5),
    "an infinite range": lambda n: (1 / n).histc(),
    "a backward range": lambda n: n.float().histc(3, 2, 1),
    "a dim out of range": lambda n: n.unique(dim=1),
    "segments that do not add up": lambda n: torch.segment_reduce(n.float(), "sum", lengths=n),
}


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused_as_on_the_cpu(function):
    with pytest.raises((RuntimeError, IndexError)) as refusal:
        function(COUNTS)
    with pytest.raises(refusal.type):
        function(COUNTS.to(DEV)).cpu()


@pytest.mark.parametrize("dynamic", [None, -1])
def test_binary_search(dynamic, poison):
    def search(rows, x):
        ordered, order = rows.sort()
        return (
            torch.searchsorted(ordered, x),
            torch.searchsorted(rows, x, side="right", sorter=order, out_int32=True),
            torch.searchsorted(ordered[0], 0.5),
            torch.bucketize(x, ordered[1], right=True),
        )

    x = torch.tensor([math.nan, -math.inf, -1, 0, 0.5, 1, math.inf]).repeat(3, 1)
    assert_like_cpu(search, WHOLE.t().contiguous(), x, dynamic=dynamic)


@pytest.mark.parametrize("count", [0, 5, 300])
def test_isin(count, poison):
    x, among = (noise(4, 9) * 40).round(), (noise(count, seed=1) * 9).round()
    x[0, 0] = math.nan
    among[1::2] = math.nan

    def isin(x, among):
        return torch.isin(x, among), torch.isin(x, 3, invert=True), torch.isin(-9, among)

    assert_like_cpu(isin, x, among, dynamic=0)


@pytest.mark.parametrize("dynamic", [None, 0])
def test_histograms(dynamic, poison):
    def count(x, edges):
        return (
            (x.histc(7), x.histc(4, -1, 1), x.round().histc(4, -2, 2), (x * 0).histc(3)),
            (x.histogram(5), x.histogram(3, range=(-1.0, 1.0), weight=x.abs(), density=True), x.histogram(edges)),
            (torch.histogramdd(x, [2, 3]), torch.histogramdd(x, [edges, edges], weight=x[:, 0].abs(), density=True)),
        )

    assert_like_cpu(count, noise(40, 2), torch.tensor([-1.0, -0.2, 0.0, 1.5]), dynamic=dynamic)


@pytest.mark.parametrize("reduce", ["mean", "max", "prod"])
def test_segments(reduce, poison):
    def reduce_segments(x):
        lengths, offsets = torch.tensor([3, 0, 2, 4]).to(x.device), torch.tensor([1, 1, 5, 8]).to(x.device)
        return (
            torch.segment_reduce(x, reduce, lengths=lengths).nan_to_num(0, 0, 0),
            torch.segment_reduce(x, reduce, offsets=offsets, initial=0.5),
        )

    assert_like_cpu(reduce_segments, WHOLE.double(), dynamic=0, grad=True)


def test_histc_takes_integers_as_cuda_does():
    experts = torch.tensor([3, 0, 3, 7, 8], dtype=torch.int32)
    counts = torch.histc(experts.to(DEV), 8, 0, 7)
    assert counts.dtype == torch.int32 and counts.tolist() == [1, 0, 0, 2, 0, 0, 0, 1]
