"""Assertions on values."""

from ...graph import Form
from ...sizes import require_equal
from ..checks import ensure
from ..padded import Padded
from ..rule import rule


def _no_results(x: Form) -> list[Form]:
    require_equal(x.numel, 1, "Boolean value of Tensor is ambiguous unless it has exactly one element")
    return []


@rule(forms=_no_results, weight=0)
def ensure_nonzero(x: Padded, message: str) -> None:
    ensure(x.array != 0, RuntimeError, message, over=x)
