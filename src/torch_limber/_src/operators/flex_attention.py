"""Flex attention in terms of other operators, above autograd. XLA fuses the user's functions into the softmax."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ..layout.layout import Layout, innermost_first
from ..record.dispatch import Args, Kernel, Kwargs
from ..runtime import pending
from ..sizes import typical, unwrapped
from ..torch_internals import higher_order
from ..torch_internals.symbolic import check
from ..torch_internals.watchers import FORMULA, watcher
from ..xla.rules.scores import MOST_PAIRS

Tensor = torch.Tensor
#: A function of one score, or of none, and its batch, head, query and key.
Modifier: TypeAlias = Callable[..., Tensor]
_BLOCK = 256


class _IndexByTensors(TorchFunctionMode):
    """Python would read a position that has no dimensions, as each has under `vmap`."""

    def __torch_function__(self, func: Kernel, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func is Tensor.__getitem__:
            x, items = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(item, Tensor | int) for item in items):
                positions = [torch.full((), i, device=x.device) if isinstance(i, int) else i for i in items]
                return torch.ops.aten.index(x, positions)
        return func(*args, **kwargs or {})


def _everywhere(function: Modifier, scores: Sequence[Tensor], grid: Sequence[Tensor], captured: Args) -> Tensor:
    """A function's value for each score, given the positions along each of the four axes."""

    def at_one(*arguments: Tensor) -> Tensor:
        return function(*arguments, *captured)

    mapped: Modifier = at_one
    for axis in reversed(range(len(grid))):
        mapped = torch.vmap(mapped, (*[0] * len(scores), *[0 if a == axis else None for a in range(len(grid))]))
    with _IndexByTensors():
        return mapped(*scores, *grid)


class _Blocks(NamedTuple):
    """For each block of queries, how many blocks of keys it sees, and which."""

    counts: Tensor
    columns: Tensor

    def spread(self, queries: Tensor, keys: Tensor, height: int, width: int) -> Tensor:
        """For each query and key, whether their block is listed."""
        is_listed = torch.arange(self.columns.shape[-1], device=keys.device) < self.counts[..., None]
        columns = torch.arange((keys.shape[0] + width - 1) // width, device=keys.device)
        blocks = ((self.columns[..., None] == columns) & is_listed[..., None]).any(-2)
        return blocks.index_select(-1, keys // width).index_select(-2, queries // height)


def _seen(block_mask: Args, grid: Sequence[Tensor], captured: Args, is_compiled: bool) -> Tensor:
    """PyTorch's compiled kernels visit only the blocks that are listed. Uncompiled, it asks the function alone."""
    partial, full, (*sides, mask_mod) = _Blocks(*block_mask[2:4]), _Blocks(*block_mask[4:6]), block_mask[-3:]
    seen = _everywhere(mask_mod, (), grid, captured)
    if not is_compiled:
        return seen
    seen = seen & partial.spread(grid[2], grid[3], *sides)
    return seen if full.counts is None else seen | full.spread(grid[2], grid[3], *sides)


def _laid_out_like(query: Tensor, result: Tensor) -> Tensor:
    layout = Layout(*[list(map(unwrapped, numbers)) for numbers in (query.shape, query.stride())])
    order = [dim for dim in reversed(innermost_first(layout)) if dim != 3] + [3]
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def _by_blocks(attend: Callable[[Tensor, int], Sequence[Tensor]], query: Tensor, keys: int) -> Sequence[Tensor]:
    """A long query goes block by block, each a cut that backward repeats, so that one's scores exist at a time."""
    work, pairs = pending.current(), query.shape[2] * keys
    if typical(unwrapped(pairs)) <= MOST_PAIRS or not work.tape.is_real or watcher(FORMULA):
        return attend(query, 0)
    blocks = []
    for number, part in enumerate(query.split(_BLOCK, 2)):
        blocks.append(checkpoint(attend, part, number * _BLOCK, use_reentrant=False))
        work.cut("a block of flex attention", wait=False)
    return [torch.cat(parts, 2) for parts in zip(*blocks)]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modifier,
    block_mask: Args,
    scale: float,
    kernel_options: Mapping[str, object],
    score_mod_other_buffers: Args = (),
    mask_mod_other_buffers: Args = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives each query's log-sum-exp and its highest score, to the base 2 unless another kernel is asked for."""
    if key.shape[0] != 1:
        check(key.shape[0] == query.shape[0], RuntimeError, "the batches of the query and the key must broadcast")
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    wide = torch.float64 if query.dtype == torch.float64 else torch.float32
    key, value = key.to(wide), value.to(query.dtype)

    def attend(part: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        scores = part.to(wide) @ key.mT * scale
        grid = [torch.arange(size, device=query.device) for size in scores.shape]
        grid[2] = grid[2] + first
        seen = _seen(block_mask, grid, mask_mod_other_buffers, is_compiled)
        if scores.requires_grad:  # where a score is masked, the function's derivative may be anything
            scores = torch.where(seen, scores, scores.detach())
        scores = torch.where(seen, _everywhere(score_mod, [scores], grid, score_mod_other_buffers).to(wide), -math.inf)
        highest = scores.detach().amax(3, keepdim=True)
        is_blind = highest == -math.inf
        weights = (scores - highest.masked_fill(is_blind, 0)).exp()
        total = weights.sum(3, keepdim=True).masked_fill(is_blind, 1)
        return (weights / total).to(query.dtype) @ value, total.log() + highest, highest

    is_compiled = higher_order.is_compiled(block_mask[-1])
    result, log_total, highest = _by_blocks(attend, query, key.shape[2])
    unit = 1.0 if kernel_options.get("BACKEND") == "FLASH" else math.log(2)
    return _laid_out_like(query, result), log_total.squeeze(3) / unit, highest.squeeze(3) / unit
