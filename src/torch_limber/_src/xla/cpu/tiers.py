"""Lets a matrix product skip the rows that are padding.

A capacity has to hold the largest size to come, so a usual run leaves much of it empty. A product is therefore compiled
for a few smaller numbers of rows as well, its *tiers*, and each run takes the smallest that holds its own.
"""

import functools
import math
from collections.abc import Callable, Sequence

from jax import lax

from .padded import Extent, Padded, regroup
from .rule import Array, is_for_cpu

#: With fewer multiplications than this, a product is not worth a branch.
_LEAST_PRODUCT = 1 << 24
#: A tier copies its rows in and out. To copy an element costs as much as this many multiplications.
_COPY = 40
#: Tiers take longer to compile, so the emptiest run so far has to gain at least this share from them.
_LEAST_GAIN = 0.18
_MOST_TIERS = 6
_STEP = 1.15


def tiers_for(x: Padded, width: int, fill: float) -> list[int]:
    """The numbers of rows for a product of `x` that is `width` wide. Runs have used as few as `fill` of them."""
    *leading, depth = x.capacities
    rows = math.prod(leading)
    gain = 1 - fill - _COPY * (1 / depth + 1 / width)
    # A GPU would have to stop, and tell the host which branch to take.
    if not is_for_cpu() or rows * depth * width < _LEAST_PRODUCT or gain < _LEAST_GAIN:
        return []
    fill = max(fill, 1 / 16) * math.sqrt(_STEP)
    steps = min(round(math.log(1 / fill, _STEP)), _MOST_TIERS - 1)
    return [*sorted({min(math.ceil(rows * fill ** (i / steps) / 8) * 8, rows - 1) for i in range(1, steps + 1)}), rows]


def by_rows(work: Callable[..., list[Array]], operands: Sequence[Padded], tiers: list[int], count: int) -> list[Array]:
    """Calls `work` with each operand as a matrix, whose rows are all axes but the last, and whose padding is zero.

    Its first `count` results have a row for each of theirs, and get those axes back.
    """
    lead = operands[0]
    sizes, capacities, real = lead.sizes[:-1], lead.capacities[:-1], lead.count(range(lead.ndim - 1))
    if not tiers:  # the padding between the rows stays where it is
        results = work(*(x.filled(0).reshape(-1, x.capacities[-1]) for x in operands))
        return [y.reshape(*capacities, -1) for y in results[:count]] + results[count:]

    def packed(x: Padded, rows: int) -> Array:
        matrix = Extent(x.dtype, (real, x.sizes[-1]), (rows, x.capacities[-1]))
        return matrix.where_real(regroup(x, matrix, [(len(sizes), 1), (1, 1)]), 0)

    def unpacked(y: Array) -> Array:
        whole = Extent(y.dtype, (*sizes, y.shape[1]), (*capacities, y.shape[1]))
        return regroup(Padded(y, (real, y.shape[1])), whole, [(1, len(sizes)), (1, 1)])

    def tier(rows: int) -> list[Array]:
        results = work(*(packed(x, rows) for x in operands))
        return [*map(unpacked, results[:count]), *results[count:]]

    return lax.switch(sum(real > rows for rows in tiers[:-1]), [functools.partial(tier, rows) for rows in tiers])
