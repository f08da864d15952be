"""`torch.jit.trace` and `torch.jit.script`. They know no symbolic sizes, so each is read while they run."""

from typing import Any

import torch

from ..record.dispatch import ahead_of, call, decomposes
from ..record.naming import NAME
from ..record.tensor import DynamicTensor
from ..torch_internals import tensors, torchscript

aten = torch.ops.aten
#: What `_convolution` takes besides: whether cuDNN may benchmark, must be deterministic, may be used and may use TF32.
_SWITCHES = (False, False, True, True)


@ahead_of(aten.convolution.default)
def _where_the_tracer_sees_it(*args: Any) -> torch.Tensor:
    """It does not record `convolution`, but counts on the kernel to call `_convolution`."""
    if not torchscript.is_tracing():
        return NotImplemented
    with torch.overrides.enable_reentrant_dispatch(), torch.no_grad():
        return aten._convolution.default(*args, *_SWITCHES)


@decomposes(aten._convolution.default)
def _convolution(*args: Any) -> torch.Tensor:
    return call(aten.convolution.default, *args[: -len(_SWITCHES)])


def _read_sizes(arguments: object) -> None:
    for leaf in tensors.tree_leaves(arguments):
        if isinstance(leaf, DynamicTensor):
            leaf._make_static()


torchscript.serve(NAME, _read_sizes)
