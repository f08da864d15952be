"""PyTorch's switches for the precision of float32 arithmetic. The old ones write to the new, which are read here."""

import threading
from typing import Literal, TypeAlias

import torch

Family: TypeAlias = Literal["matmul", "conv", "rnn"]
#: In JAX's words.
FULL, _TF32, _BF16 = "highest", "tensorfloat32", "bfloat16"

_get = torch._C._get_fp32_precision_getter
_FAMILIES: tuple[Family, ...] = ("matmul", "conv", "rnn")


class _Local(threading.local):
    #: The precisions that this thread takes in place of the switches', which belong to the whole process.
    held: tuple[str, ...] = ()


local = _Local()


def of(family: Family) -> str:
    """CUDA's switch decides. It has no word for bfloat16, so "medium" shows only in the CPU's."""
    if local.held:
        return local.held[_FAMILIES.index(family)]
    cuda = _get("cuda", family)
    if cuda != "ieee" and _get("mkldnn", family) == "bf16":
        return _BF16
    return _TF32 if cuda == "tf32" else FULL


def for_dtype(dtype: torch.dtype, asked: str | None) -> str:
    """The switches are about float32. bfloat16 has no more digits to keep, and XLA would widen it to look for them."""
    return (asked or FULL) if dtype == torch.float32 else _BF16 if dtype == torch.bfloat16 else FULL


def of_all() -> tuple[str, ...]:
    return tuple(map(of, _FAMILIES))
