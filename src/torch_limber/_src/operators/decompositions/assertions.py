"""An assertion on a value is left to the device, and fails as any late error does."""

import torch

from ...record.dispatch import decomposes
from ...record.recorder import apply
from ...xla.rules import assertions

aten = torch.ops.aten


@decomposes(aten._assert_async.default, aten._assert_async.msg)
def assert_async(x: torch.Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    apply(assertions.ensure_nonzero, x, message)
