"""`copy`, `deepcopy`, pickle and `torch.save`. What they write is what a CPU tensor would have written."""

import copy
from typing import Any, cast

import torch

from ..graph import form_of
from ..runtime import stream
from ..torch_internals import storages, tensors
from .dispatch import run
from .storages import of
from .subclasses import become, host_class
from .tensor import NAME, STATE, LimberTensor, forms, wrap


def _attributes(self: LimberTensor) -> dict[str, Any]:
    """What the user has set on a tensor."""
    return {name: value for name, value in vars(self).items() if name not in (*STATE, "_is_param")}


def _reduce(self: LimberTensor, _protocol: int) -> Any:
    with tensors.without_subclass_function():
        return storages.reduced(self, host_class(self), cast(dict[str, Any], self.__getstate__()))


def _deepcopy(self: LimberTensor, memo: dict[Any, Any]) -> torch.Tensor:
    with tensors.without_subclass_function():
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol"
            )
        if isinstance(self, torch.nn.Parameter):  # which, on the CPU too, shares with nothing and keeps no gradient
            return torch.nn.Parameter(self.detach().clone(), self.requires_grad)
        storage = copy.deepcopy(of(self), memo)

        def over_the_copy(*_: Any) -> LimberTensor:
            tape = stream.current().tape
            form = forms(self, tape)[0]
            return wrap(form, storage._storage, tape if self._scope else None, storage._handle())

        new = memo[id(self)] = become(run(over_the_copy, (), {}).requires_grad_(self.requires_grad), type(self))
        new.grad = copy.deepcopy(self.grad, memo)
    vars(new).update(copy.deepcopy(_attributes(self), memo))
    return new


def _take_signs(tensor: torch.Tensor) -> None:
    if isinstance(tensor, LimberTensor):
        tensor._form = form_of(tensor.dtype, tensor._form.layout, tensor.is_conj(), tensor.is_neg())


LimberTensor.__getstate__ = _attributes  # type: ignore[method-assign, assignment]
LimberTensor.__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
LimberTensor.__deepcopy__ = _deepcopy  # type: ignore[method-assign, assignment]
storages.save_as_host_data(NAME, _take_signs)
