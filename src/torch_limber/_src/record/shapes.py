"""The public questions about a tensor's shape."""

import torch

from ..sizes import DynamicShapeError, node_of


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
