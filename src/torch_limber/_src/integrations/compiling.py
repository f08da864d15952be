"""`torch.compile` on this device: Dynamo decides whether the Python would do the same again, and a trace replays it.

The back end and its options are for code that stays on other devices, which is compiled as ever.
"""

import os
from collections.abc import Collection, Mapping
from types import CodeType

import torch
from torch.fx import GraphModule

from .. import sites
from ..graph import Storage, Value
from ..layout import Layout
from ..record.naming import NAME
from ..record.sizes_as_ints import Mode
from ..record.tensor import DynamicTensor, LimberTensor, wrap
from ..runtime import report
from ..sizes import Expr, node_of
from ..torch_internals import dynamo
from ..torch_internals.watchers import TRACE, watcher
from .captured import Captured


class _Device:
    tensors: Collection[type] = (LimberTensor, DynamicTensor)
    package = __name__.partition(".")[0]
    folder = os.path.dirname(sites.__file__) + os.sep
    length_name = "_form.length_name"

    def is_ours(self, value: object) -> bool:
        if isinstance(value, torch.Tensor):
            return isinstance(value, LimberTensor) or value.device.type == NAME
        return node_of(value) is not None or (isinstance(value, torch.device) and value.type == NAME)

    def is_given(self, variables: Mapping[str, object]) -> bool:
        ours = [found for value in variables.values() for found in self._ours_in(value, 3)]
        if isinstance(optimizer := variables.get("self"), torch.optim.Optimizer):
            groups = vars(optimizer).get("param_groups", ())
            if any(self._ours_in(group["params"], 1) for group in groups):
                raise dynamo.Declined("")  # its update is a trace as it is
        for found in ours:
            if isinstance(found, torch.Tensor):
                _require_plain(found)
        return bool(ours)

    def _ours_in(self, item: object, depth: int) -> list[object]:
        if isinstance(item, torch.nn.Module):
            item = next(torch.nn.Module.parameters(item), None) if "_modules" in vars(item) else None
        if type(item) is list or type(item) is tuple or type(item) is dict:
            parts = zip(item.values() if type(item) is dict else item, range(16 * bool(depth)))
            return [found for part, _ in parts for found in self._ours_in(part, depth - 1)]
        return [item] if self.is_ours(item) else []

    def watcher(self) -> str | None:
        return watcher(TRACE)

    def shown(self, tensor: torch.Tensor) -> torch.Tensor:
        """A length that the device finds is one that Dynamo may ask nothing about, so that it never has to be read."""
        _require_plain(tensor)
        if not isinstance(tensor, DynamicTensor):
            return tensor
        layout = tensor._form.layout
        form = tensor._form.with_layout(Layout((2, *layout.sizes[1:]), layout.strides, layout.offset))
        like = wrap(form, Storage(Value(form.base, sites.here()))).requires_grad_(tensor.requires_grad)
        with torch.enable_grad():
            like = like if tensor.is_leaf else like.detach().requires_grad_().clone()
        like.__class__ = DynamicTensor
        return like

    def compile(self, module: GraphModule) -> dynamo.Compiled:
        return Captured(module).__call__

    def declined(self, code: CodeType, reason: str) -> None:
        if reason:
            report.log.note("untraced", reason, (code, 0))


def _require_plain(tensor: torch.Tensor) -> None:
    if type(tensor) is DynamicTensor:
        form = tensor._form
        if Expr in map(type, (*form.sizes[1:], *form.layout.strides)) or not (form.ndim and form is form.base):
            raise dynamo.Declined("it uses a view whose size only the device knows, or such a size past the first")
    elif type(tensor) is not LimberTensor:
        raise dynamo.Declined("it uses a tensor of a subclass")


def register() -> None:
    dynamo.see_through(Mode)  # it acts only on our sizes, and no capture is given one
    dynamo.serve(_Device())
