"""`Module.to` keeps each parameter's identity, and so tied weights, hooks, attributes and optimizers."""

import torch

from ..record.dispatch import composite
from ..record.tensor import assign_data, crosses
from ..torch_internals import tensors


@composite(torch.ops.aten._has_compatible_shallow_copy_type.default)
def _can_assign(old: torch.Tensor, new: torch.Tensor) -> bool:
    """`Module.to` asks this, and if the answer is no it replaces the parameter with another object."""
    return isinstance(old, torch.nn.Parameter) if crosses(old, new) else NotImplemented


tensors.on_data_assigned(assign_data)
