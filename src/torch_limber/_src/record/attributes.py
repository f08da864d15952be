"""What `vars(tensor)` gives: the attributes that the user has set, and none of limber's own.

Both kinds lie in the tensor's real dictionary, where Python finds them quickest. Slots would be as quick, but a tensor
with slots could not change its class, as it does when it moves between devices.
"""

import collections
from collections.abc import MutableMapping
from typing import Any

import torch

#: The attributes that say which tensor this is. On the CPU its class and its C++ half do that.
_OWN = frozenset({"_form", "_storage", "_scope", "_born"})
_real = vars(torch.Tensor)["__dict__"]
real_dict = _real.__get__


def _own_names(tensor: torch.Tensor) -> frozenset[str]:
    """The mark of a parameter stands for its class. Only that of a tensor subclass is an attribute on the CPU too."""
    is_attribute = hasattr(type(tensor), "_host_class") and not issubclass(type(tensor), torch.nn.Parameter)
    return _OWN if is_attribute else _OWN | {"_is_param"}


class Attributes(dict[str, Any]):
    """A copy of the user's attributes, which passes each change on to the tensor."""

    __slots__ = ("_real",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._real, own = real_dict(tensor), _own_names(tensor)
        super().__init__({name: value for name, value in self._real.items() if name not in own})

    def __setitem__(self, name: str, value: Any) -> None:
        self._real[name] = value
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self._real.pop(name, None)

    def __ior__(self, other: Any) -> "Attributes":  # type: ignore[override, misc]
        self.update(other)
        return self

    def pop(self, name: str, *default: Any) -> Any:
        if name in self:
            self._real.pop(name, None)
        return super().pop(name, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a kind of dictionary that `weights_only` accepts."""
        return collections.OrderedDict, (), None, None, iter(self.items())

    # Unlike a dictionary's own, these go through the methods above.
    clear, popitem = MutableMapping.clear, MutableMapping.popitem
    setdefault, update = MutableMapping.setdefault, MutableMapping.update


def _own(tensor: torch.Tensor) -> dict[str, Any]:
    own = _own_names(tensor)
    return {name: value for name, value in real_dict(tensor).items() if name in own}


def _replace(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    _real.__set__(tensor, _own(tensor) | attributes)


#: A tensor class's `__dict__`.
of_the_user = property(Attributes, _replace)


def exchange_own(a: torch.Tensor, b: torch.Tensor) -> None:
    """Swaps limber's attributes between two tensors, and leaves each those of the user."""
    for tensor, old, new in ((a, one := _own(a), other := _own(b)), (b, other, one)):
        for name in old.keys() - new.keys():
            del real_dict(tensor)[name]
        real_dict(tensor).update(new)
