"""Tensor methods that never reach the dispatcher, and the public questions about a tensor's shape."""

from typing import Any

import torch

from ..sizes import DynamicShapeError, node_of
from ..torch_internals import tensors
from .subclasses import host_class
from .tensor import DynamicTensor, LimberTensor
from .transfer import download, peek


def is_dynamic(tensor: torch.Tensor) -> bool:
    """Whether any of a tensor's sizes is symbolic. A size stops being so once a cut has found it."""
    return any(node is not None and node.scope is not None for node in map(node_of, _sizes(tensor)))


def static_shape(tensor: torch.Tensor) -> torch.Size:
    """A tensor's sizes as plain ints. If only the device knows one, `DynamicShapeError` says where it comes from."""
    for dim, node in enumerate(map(node_of, _sizes(tensor))):
        if node is not None and node.scope is not None:
            raise DynamicShapeError(
                f"the size of dimension {dim} depends on data: it comes from {node.scope.origin(node.expr)}. "
                "Use int(size) to wait for its value, or torch_limber.bounds(size) for its range."
            )
    return torch.Size(map(int, _sizes(tensor)))


def _sizes(tensor: torch.Tensor) -> torch.Size:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}")
    return tensor.shape


def _tolist(self: LimberTensor) -> Any:
    return peek(self).resolve_conj().resolve_neg().tolist()


def _numpy(self: LimberTensor, *, force: bool = False) -> Any:
    if not force:
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() to copy it first.")
    return download(self).numpy()


def _dlpack(self: LimberTensor, **_: Any) -> Any:
    raise BufferError("a limber tensor has no memory to share through DLPack. Use Tensor.cpu() to copy it first.")


def _repr(self: LimberTensor, *, tensor_contents: str | None = None) -> str:
    with tensors.without_torch_function():
        text = tensors.describe(self, download(self), host_class(self).__name__)
    is_bare_parameter = host_class(self) is torch.nn.Parameter
    return f"Parameter containing:\n{text}" if is_bare_parameter else text


def _format(self: LimberTensor, spec: str) -> str:
    return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)


LimberTensor.tolist = _tolist  # type: ignore[method-assign, assignment]
LimberTensor.numpy = _numpy  # type: ignore[method-assign, assignment]
LimberTensor.__dlpack__ = LimberTensor.__dlpack_device__ = _dlpack  # type: ignore[method-assign, assignment]
LimberTensor.__repr__ = _repr  # type: ignore[method-assign, assignment]
LimberTensor.__format__ = _format  # type: ignore[method-assign, assignment]
tensors.prefer_foreach([LimberTensor, DynamicTensor])
