"""The switches of the whole process that change what an operator records: its precision, and its kind of attention."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import torch

from ..threads import context

Family: TypeAlias = Literal["matmul", "conv", "rnn"]
Reader: TypeAlias = Callable[[], Any]
#: In JAX's words.
FULL, _TF32, _BF16 = "highest", "tensorfloat32", "bfloat16"

is_deterministic = torch._C._get_deterministic_algorithms
_get = torch._C._get_fp32_precision_getter


def _setting(read: Reader) -> Reader:
    def ask() -> Any:
        answer = held[ask] if (held := context.held_settings) and ask in held else read()
        if (asked := context.asked_settings) is not None:
            asked[ask] = answer
        return answer

    return ask


@contextlib.contextmanager
def noting() -> Iterator[dict[Reader, Any]]:
    """Yields the settings that are asked about within the block, with the answers."""
    outer, asked = context.asked_settings, dict[Reader, Any]()
    try:
        context.asked_settings = asked
        yield asked
    finally:
        context.asked_settings = outer if outer is None else operator.ior(outer, asked)


def _precision(family: Family) -> str:
    """CUDA's switch decides. It has no word for bfloat16, so "medium" shows only in the CPU's."""
    cuda = _get("cuda", family)
    if cuda != "ieee" and _get("mkldnn", family) == "bf16":
        return _BF16
    return _TF32 if cuda == "tf32" else FULL


#: For float32 arithmetic. PyTorch's old switches write to the new, which are read here.
PRECISIONS = {family: _setting(functools.partial(_precision, family)) for family in ("matmul", "conv", "rnn")}
#: Whether `sdpa_kernel` allows the flash kernel, and the efficient one. It chooses for all devices.
attention_kernels = _setting(lambda: (torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()))


def precision_for(dtype: torch.dtype, asked: str | None) -> str:
    """The switches are about float32. bfloat16 has no more digits to keep, and XLA would widen it to look for them."""
    return (asked or FULL) if dtype == torch.float32 else _BF16 if dtype == torch.bfloat16 else FULL
