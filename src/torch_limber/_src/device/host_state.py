"""Saves what an object keeps on the host, so that a roll-back can put it back."""

import collections
import enum
import itertools
import operator
from types import FunctionType, NoneType
from typing import Any

import numpy as np
import torch

from ..record.tensor import LimberTensor
from ..torch_internals import tensors

#: What never changes, and what the tape looks after.
_SAFE = (NoneType, int, float, complex, str, bytes, np.generic, enum.Enum, torch.dtype, torch.device, LimberTensor)
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
_LISTS = (list, set, collections.deque)
_MOST_LEVELS = 8
_IS_CPU = operator.attrgetter("is_cpu")


class HostState:
    """An object's attributes, the plain containers under them, and the CPU scalars in those.

    One is made on every step, so it walks a level at a time, and looks at each type there once.
    """

    def __init__(self, owner: torch.optim.Optimizer | torch.amp.GradScaler) -> None:
        #: False if there is more than that: another object, an array, or a hook that might do anything.
        self.is_complete = True
        self._containers: list[tuple[Any, Any]] = []
        self._scalars: list[tuple[torch.Tensor, complex]] = []
        level = [vars(owner)]
        for _ in range(_MOST_LEVELS):
            kinds = [kind for kind in set(map(type, level)) if not issubclass(kind, _SAFE)]
            level = [item for kind in kinds for item in self._save(kind, [x for x in level if type(x) is kind])]
        self.is_complete &= not level

    def _save(self, kind: type, items: list[Any]) -> list[Any]:
        """Saves some objects of one type, and returns what they hold."""
        if kind in _DICTS or kind in _LISTS:
            self._containers += zip(items, map(operator.methodcaller("copy"), items))
        if kind in _DICTS or kind in _LISTS or issubclass(kind, tuple):
            return [*itertools.chain.from_iterable(map(dict.values, items) if kind in _DICTS else items)]
        if kind is torch.Tensor:
            with tensors.without_torch_function():
                if all(map(_IS_CPU, items)) and set(map(torch.Tensor.numel, items)) == {1}:
                    self._scalars += zip(items, map(torch.Tensor.item, items))
                    return []
        # A scheduler puts a wrapper around the optimizer's own `step`.
        self.is_complete &= kind is FunctionType and all(hasattr(item, "__wrapped__") for item in items)
        return []

    def restore(self) -> None:
        for container, contents in self._containers:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)
        with tensors.without_torch_function(), tensors.inference_mode(True):
            for scalar, number in self._scalars:
                scalar.fill_(number)
