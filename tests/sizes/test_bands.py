"""A scalar that a dtype cannot hold is refused, whichever values have come before it."""

import math

import pytest
import torch
from support import DEV, counting

from torch_limber._src.sizes.bands import EDGES


def filled(x, value):
    try:
        return x.clone().fill_(value)
    except RuntimeError:
        return None


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.half, torch.bfloat16])
def test_the_cpu_and_the_device_refuse_the_same_values(dtype):
    near = [
        n + step for n in (0, 1, 2**7, 2**8, 2**15, 65504, 2**16, 2**31, 2**32) for step in (-2, -1.5, -1, -0.5, 0, 1)
    ]
    values = [*near, *map(float, near), *EDGES, *(math.nextafter(edge, -math.inf) for edge in EDGES)]
    x = torch.zeros(2, dtype=dtype)
    ours = x.to(DEV)
    for value in [*values, *(-value for value in values)]:
        assert (filled(ours, value) is None) == (filled(x, value) is None), value


def test_a_count_is_read_only_if_the_dtype_may_not_hold_it():
    def count(kept, bound):
        return (torch.arange(bound, device=DEV) < kept).nonzero().shape[0]

    x = torch.zeros(2, dtype=torch.int8, device=DEV)
    with counting() as counts:
        assert filled(x, count(5, 100)).tolist() == filled(x.float(), count(5, 400)).tolist() == [5, 5]
    assert counts["size_reads"] == 0
    assert filled(x, count(5, 400)).tolist() == [5, 5]
    assert filled(x, count(300, 400)) is None
