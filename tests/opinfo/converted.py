"""Runs the operator database through `jax.jit(to_jax(op))`, and prints the share that is right.

The argument is how many samples of each entry to take.
"""

import collections
import contextlib
import itertools
import sys
import warnings
import zlib

import conftest  # noqa: F401
import jax
import numpy as np
import torch
from opinfo import comparing
from support import DEV
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import torch_limber
from torch_limber._src.xla.dtypes import JAX_DTYPE

_OF_A_SIZE_FROM_DATA = ("the size of a result depends on data", "has no bound")


def _accepted(op):
    """Each sample that the CPU takes, with its result. JAX's arrays have no strides, so the tensors are contiguous."""
    for sample in comparing.samples_of(op, comparing.main_dtype(op), 0):
        sample = tree_map_only(torch.Tensor, torch.Tensor.contiguous, sample)
        with contextlib.suppress(Exception):
            yield sample, comparing.plain(op, comparing.moved(op, sample, "cpu"))


def _as_tensor(array, like):
    if not isinstance(like, torch.Tensor):
        return array.item()
    assert array.dtype == jax.dtypes.canonicalize_dtype(JAX_DTYPE[like.dtype])
    return torch.from_numpy(np.array(array, np.float32 if like.dtype == torch.bfloat16 else None)).to(like.dtype)


def compare(op, sample, want):
    leaves, structure = tree_flatten(sample)
    arrays = {i: leaf.resolve_conj().numpy() for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    leaves = [DEV if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf for leaf in leaves]

    def function(tensors):
        """The tensors are returned too, since some operators write to one."""
        result = comparing.plain(op, structure.unflatten([tensors.get(i, leaf) for i, leaf in enumerate(leaves)]))
        return [leaf for leaf in tree_leaves(result) if leaf is not None], tensors

    got, _ = jax.jit(torch_limber.to_jax(function))(arrays, key=jax.random.key(0))
    want = [leaf for leaf in tree_leaves(want) if leaf is not None]
    got = [_as_tensor(*pair) for pair in zip(got, want, strict=True)]
    comparing.assert_same(op, got, want, 1e-3, with_strides=False)


def verdict(name, number):
    """For one of an entry's samples: "right", "left out", "no sample", or what went wrong."""
    op = comparing.OPERATORS[name]
    with warnings.catch_warnings(action="ignore"):
        for sample, want in itertools.islice(_accepted(op), number, number + 1):
            try:
                compare(op, sample, want)
            except Exception as error:
                return "left out" if any(text in str(error) for text in _OF_A_SIZE_FROM_DATA) else f"{error!r:.250}"
            return "right"
    return "no sample"


def main(samples="2"):
    verdicts = collections.defaultdict(set)
    for number in range(int(samples)):
        for name in sorted(
            comparing.OPERATORS, key=lambda name: zlib.crc32(name.encode())
        ):  # any part is a fair sample
            verdicts[name].add(found := verdict(name, number))
            print(f"{name}, sample {number}: {found}", flush=True)
        counted = [seen - {"left out", "no sample"} for seen in verdicts.values()]
        right, total = counted.count({"right"}), sum(map(bool, counted))
        print(f"With {number + 1} of each: {right} of {total} entries are right ({right / total:.1%})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
