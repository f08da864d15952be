"""`reshape`, `contiguous` and their kin, where a size that only the device knows decides whether they copy.

An unread size is laid out as if it were above 1, so they copy where the CPU may give a view. Only a write can tell the
two apart. So if either tensor is written to while both exist, the size is read, and if need be the write is repeated.
"""

import functools
import weakref
from typing import Any, cast

import torch
from torch import Tensor

from ..graph import Form
from ..layout import views
from ..record.dispatch import Kernel, call
from ..record.sizes_as_ints import when_dynamic
from ..record.tensor import DynamicTensor, LimberTensor, settled_form, wrap
from ..torch_internals import tensors

aten = torch.ops.aten


class _Side:
    """One of the two tensors. It keeps no elements alive."""

    def __init__(self, tensor: LimberTensor) -> None:
        self.storage = weakref.ref(tensor._storage)
        #: Has the tensor's form, and shares its version.
        self.shell = cast(LimberTensor, tensor.detach())
        del self.shell._storage

    def form(self) -> Form:
        if (scope := self.shell._scope) is not None and not scope.is_settled:
            scope.read()
        return settled_form(self.shell)


class _Pair:
    def __init__(self, source: LimberTensor, copy: LimberTensor, is_reshape: bool) -> None:
        self._sides, self._is_reshape, self._is_busy = (_Side(source), _Side(copy)), is_reshape, False
        for tensor, (written, other) in ((source, self._sides), (copy, self._sides[::-1])):
            needed = [watcher for watcher in tensor._storage.watchers if watcher.args[1].storage()]  # type: ignore[attr-defined]
            tensor._storage.watchers = (*needed, functools.partial(self._repeat, written, other))

    def _is_one_tensor(self) -> bool:
        source, copy = (side.form().layout for side in self._sides)
        if not self._is_reshape:
            return all(a == b or size == 1 for size, a, b in zip(source.sizes, source.strides, copy.strides))
        try:
            return bool(views.view(source, copy.sizes))
        except RuntimeError:
            return False

    def _repeat(self, written: _Side, other: _Side) -> None:
        source, target = written.storage(), other.storage()
        if self._is_busy or not (source and target and self._is_one_tensor()):
            return
        self._is_busy = True
        try:
            with tensors.without_torch_function():
                new = call(aten.view.default, wrap(written.form(), source), other.form().sizes)
                call(aten.copy_.default, wrap(other.form(), target), new)
                torch.autograd.graph.increment_version(other.shell)
        finally:
            self._is_busy = False


def _watch(function: Kernel, is_reshape: bool) -> None:
    @when_dynamic(function)
    def watching(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = function(x, *args, **kwargs)
        if type(x) is DynamicTensor and x._form.symbolic and result._storage is not x._storage:
            _Pair(x, result, is_reshape)
        return result


_watch(Tensor.contiguous, is_reshape=False)
for _function in (
    Tensor.reshape,
    Tensor.reshape_as,
    Tensor.flatten,
    Tensor.ravel,
    torch.reshape,
    torch.flatten,
    torch.ravel,
):
    _watch(_function, is_reshape=True)
