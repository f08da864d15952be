"""Comparing the device with the CPU."""

import contextlib
import os
import subprocess
import sys
import textwrap
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_limber
from torch_limber._src import tuning
from torch_limber._src.device import backward
from torch_limber._src.runtime import report

DEV = "limber"
#: Whether this is `make test-long`, which runs every case at its full size.
IS_LONG = os.environ.get("LONG_TESTS") == "1"


def noise(*sizes, seed=0, dtype=torch.float32):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def to_host(tree):
    return tree_map(lambda leaf: leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf, tree)


def strides(tensor):
    """The strides that matter: those of dimensions with more than one element."""
    return [int(stride) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1] if tensor.numel() else []


def through_mask(tensor, dim, device, masks):
    """The same tensor on `device`, where its size along `dim` depends on data. Equal sizes share a mask in `masks`."""
    if tensor.dim() == 0:
        return tensor.to(device)
    rows = tensor.movedim(dim, 0)
    garbage = torch.full_like(rows.new_empty(1, *rows.shape[1:]), 1) * (torch.nan if rows.is_floating_point() else 1)
    padded = torch.cat([garbage.to(rows.dtype), rows, garbage.to(rows.dtype)])
    if len(rows) not in masks:
        masks[len(rows)] = torch.tensor([False, *[True] * len(rows), False]).to(device)
    return padded.to(device)[masks[len(rows)]].movedim(0, dim)


def assert_like_cpu(function, *inputs, dynamic=None, grad=False, reads=0, **tolerance):
    """Compares values, dtypes and strides, and with `grad` the gradients of the float inputs.

    With `dynamic`, each input's size along that dim depends on data. Nothing may fall back, or read more than `reads`.
    """

    def run(device):
        masks = {}
        placed = [x.clone().to(device) if dynamic is None else through_mask(x, dynamic, device, masks) for x in inputs]
        leaves = [x.requires_grad_() for x in placed if grad and x.is_floating_point()]
        result = function(*placed)
        if not grad:
            return result
        outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
        return result, torch.autograd.grad(sum(t.sin().sum() for t in outputs), leaves, allow_unused=True)

    want, before = run("cpu"), torch_limber.metrics()
    got = run(DEV)
    after = torch_limber.metrics()
    torch.testing.assert_close(to_host(got), to_host(want), equal_nan=True, **tolerance)
    assert dict(after.fallbacks) == dict(before.fallbacks)
    assert after.size_reads - before.size_reads <= reads
    if dynamic is None:
        pairs = [(a, b) for a, b in zip(tree_leaves(got), tree_leaves(want)) if isinstance(b, torch.Tensor)]
        assert [strides(a) for a, _ in pairs] == [strides(b) for _, b in pairs]


@contextlib.contextmanager
def counting():
    """Yields a dict that, once the block ends, says how many compiles, executions and size reads it took."""
    before, counts = torch_limber.metrics(), {}
    yield counts
    after = torch_limber.metrics()
    counts.update(
        {name: getattr(after, name) - getattr(before, name) for name in ("compiles", "executions", "size_reads")}
    )


@contextlib.contextmanager
def nothing_runs():
    with counting() as counts:
        yield
    assert counts == {"compiles": 0, "executions": 0, "size_reads": 0}


@contextlib.contextmanager
def replaying():
    """Within the block, each `backward()` is tried as a trace, however small or new its graph."""
    is_due = mock.patch.object(backward._ReplayBudget, "is_due", lambda *_: True)
    with is_due, mock.patch.object(tuning, "LEAST_BETWEEN_PAUSES", 0):
        yield


def refusals():
    """Why calls or passes were left untraced."""
    return " ".join(event.why for event in report.log.events.values() if event.what == "untraced")


def in_new_process(program, imports="torch, torch_limber", **variables):
    """Runs a program in a process of its own, after some imports, and returns what it prints."""
    command = [sys.executable, "-c", f"import {imports}\nDEV = {DEV!r}\n{textwrap.dedent(program)}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
