"""Runs an operator that has no rule on the CPU. It is counted, and the first time it is announced."""

import warnings
from typing import Any

import torch

from .. import sites
from ..graph import Storage
from ..layout.layout import Layout, preserved
from ..record.dispatch import Args, Handler, Kwargs, call
from ..record.naming import is_ours
from ..record.tensor import LimberTensor, final_form, upload
from ..record.transfer import over, storage_bytes
from ..runtime import pending, report
from ..sizes import concrete
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Op
from .resizing import resize

aten = torch.ops.aten
_announced: set[str] = set()


def on_cpu(op: Op) -> Handler:
    name, parameters = str(op), operators.parameters(op)

    def handler(args: Args, kwargs: Kwargs) -> Any:
        if op.is_view or op.namespace in ("c10d", "_c10d_functional"):
            raise NotImplementedError(f"limber has no rule for {name}, and this operator cannot run on the CPU instead")
        if report.is_strict():
            raise RuntimeError(f"limber has no rule for {name}, and strict mode forbids running it on the CPU")
        given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
        storages: dict[Storage, torch.Tensor] = {}
        with tensors.without_torch_function(), operators.without_dispatch_modes():
            hosts = tensors.tree_map(lambda leaf: _to_host(leaf, storages, f"{name} ran on the CPU"), given)
            positional = [hosts[parameter.name] for parameter in parameters[: len(args)]]
            results = operators.call_on_cpu(op, positional, {keyword: hosts[keyword] for keyword in kwargs})
            report.fell_back(name, sites.here())
            if name not in _announced:
                _announced.add(name)
                warnings.warn(
                    f"limber has no rule for {name}, so it runs on the CPU, which cuts the graph", stacklevel=1
                )
            written = [p.name for p in parameters if p.name in given and operators.may_write(op, p)]
            pairs = zip(*(tensors.tree_leaves([side[key] for key in written]) for side in (hosts, given)))
            originals = {id(host): _write_back(ours, host) for host, ours in pairs if isinstance(ours, LimberTensor)}
            return tensors.tree_map(lambda leaf: _to_device(leaf, originals), results)

    return handler


def _to_host(leaf: Any, storages: dict[Storage, torch.Tensor], reason: str) -> Any:
    """Whole storages are copied, so that the kernel sees the real strides and aliases."""
    if isinstance(leaf, LimberTensor):
        form = final_form(leaf, reason)
        if leaf._storage not in storages:
            storages[leaf._storage] = storage_bytes(leaf._storage, reason).clone()
        return over(storages[leaf._storage], form).resolve_conj().resolve_neg()
    return torch.device("cpu") if isinstance(leaf, torch.device) and is_ours(leaf) else concrete(leaf)


def _write_back(target: LimberTensor, host: torch.Tensor) -> LimberTensor:
    if target.shape != host.shape:
        resize(target, preserved(Layout.of(host)), pending.current().tape)
    return call(aten.copy_.default, target, host)


def _to_device(leaf: Any, originals: dict[int, LimberTensor]) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return originals[id(leaf)] if id(leaf) in originals else upload(leaf)
