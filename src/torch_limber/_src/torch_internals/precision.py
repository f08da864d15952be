"""PyTorch's switches for the precision of float32 arithmetic. The old ones write to the new, which are read here."""

from typing import Literal, TypeAlias

import torch

Family: TypeAlias = Literal["matmul", "conv", "rnn"]
#: In JAX's words.
FULL, _TF32, _BF16 = "highest", "tensorfloat32", "bfloat16"

_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_BACKENDS, _FAMILIES = ("cuda",) * 3 + ("mkldnn",) * 3, ("matmul", "conv", "rnn") * 2


def of(family: Family) -> str:
    """CUDA's switch decides. It has no word for bfloat16, so "medium" shows only in the CPU's."""
    cuda = _get("cuda", family)
    if cuda != "ieee" and _get("mkldnn", family) == "bf16":
        return _BF16
    return _TF32 if cuda == "tf32" else FULL


def for_dtype(dtype: torch.dtype, asked: str | None) -> str:
    """The switches are about float32. bfloat16 has no more digits to keep, and XLA would widen it to look for them."""
    return (asked or FULL) if dtype == torch.float32 else _BF16 if dtype == torch.bfloat16 else FULL


def switches() -> tuple[str, ...]:
    return tuple(map(_get, _BACKENDS, _FAMILIES))


def set_switches(values: tuple[str, ...]) -> None:
    """One that is already right is not set, since it would stop following the more general ones."""
    for backend, family, value in zip(_BACKENDS, _FAMILIES, values):
        if _get(backend, family) != value:
            _set(backend, family, value)
