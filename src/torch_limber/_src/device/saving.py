"""`torch.save` and `torch.load`. A file holds what CPU tensors would have written."""

import torch

from ..graph import form_of
from ..record.naming import NAME
from ..record.tensor import LimberTensor
from ..torch_internals import storages


def _take_signs(tensor: torch.Tensor) -> None:
    if isinstance(tensor, LimberTensor):
        tensor._form = form_of(tensor.dtype, tensor._form.layout, tensor.is_conj(), tensor.is_neg())


storages.save_as_host_data(NAME, _take_signs)
