"""The `torch.distributed` back end "limber": a process group whose collectives are XLA's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from ..record.dispatch import handles
from ..record.naming import NAME
from ..runtime import exchanges, locking
from ..runtime.distributed import cluster, collectives
from ..torch_internals import distributed, operators, pinning, sparse
from ..xla import backend
from .channel import Channel, length_of

_Op = dist.ReduceOp
_Tensors: TypeAlias = Tensor | list[Tensor]
_Reducing: TypeAlias = c10d.AllreduceOptions | c10d.ReduceOptions | c10d.ReduceScatterOptions | dist.ReduceOp
_Rooted: TypeAlias = c10d.BroadcastOptions | c10d.GatherOptions | c10d.ReduceOptions | c10d.ScatterOptions
_REDUCTIONS = {
    **{_Op.SUM: "sum", _Op.AVG: "avg", _Op.PRODUCT: "product", _Op.MIN: "min", _Op.MAX: "max"},
    **{_Op.BAND: "band", _Op.BOR: "bor", _Op.BXOR: "bxor"},
}


def _collective(method: Callable[..., _Tensors]) -> Callable[..., dist.Work]:
    """A result can be used at once, as that of any other call can. So there is nothing to wait for."""

    @functools.wraps(method)
    def run(self: ProcessGroup, *args: Any, **kwargs: Any) -> dist.Work:
        self.deliver()
        with distributed.unseen_by_autograd():
            return distributed.done(method(self, *args, **kwargs))

    return run


class ProcessGroup(distributed.NamedGroup):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel.rank, channel.size)  # type: ignore[call-arg]
        self._channel = channel
        #: The sends and receives that nobody has waited for: (source, target, tag, tensor).
        self._posted: list[tuple[int, int, int, Tensor]] = []

    def getBackendName(self) -> str:
        return NAME

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        self.deliver()
        return super()._end_coalescing(device)

    def set_timeout(self, timeout: timedelta) -> None:
        self._channel.seconds = timeout.total_seconds()

    @_collective
    def allreduce(self, tensors: _Tensors, opts: _Reducing | None = None) -> _Tensors:
        for tensor in _listed(tensors):
            if tensor.is_sparse:
                self._sum_sparse(tensor, opts)
            else:
                self._reduce("all_reduce", collectives.all_reduce, [tensor], tensor, opts)
        return tensors

    allreduce_coalesced = allreduce

    @_collective
    def reduce(self, tensors: list[Tensor], opts: c10d.ReduceOptions) -> _Tensors:
        for tensor in tensors:
            result = tensor if self._root(opts) == self.rank() else torch.empty_like(tensor)
            self._reduce(f"reduce to rank {opts.rootRank}", collectives.all_reduce, [tensor], result, opts)
        return tensors

    @_collective
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Reducing | None = None
    ) -> _Tensors:
        for output, parts in zip(outputs, inputs, strict=True):
            self._reduce("reduce_scatter", collectives.reduce_scatter, self._one_each(parts), output, opts)
        return outputs

    @_collective
    def reduce_scatter_single(self, outputs: _Tensors, inputs: _Tensors, opts: _Reducing | None = None) -> _Tensors:
        for output, whole in zip(_listed(outputs), _listed(inputs), strict=True):
            self._reduce("reduce_scatter", collectives.reduce_scatter, self._split(whole), output, opts)
        return outputs

    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _reduce_scatter_base = reduce_scatter_single

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: _Rooted) -> _Tensors:
        for tensor in tensors:
            given, wanted = (tensor, None) if self._root(opts) == self.rank() else (None, tensor)
            lengths = [length_of(tensor)] * self.size()
            what = self._named(f"broadcast from rank {opts.rootRank}")
            self._channel.exchange(what, collectives.broadcast, [given], [wanted], lengths=(lengths, lengths))
        return tensors

    @_collective
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions | None = None
    ) -> _Tensors:
        for parts, tensor in zip(outputs, inputs, strict=True):
            self._channel.exchange(self._named("all_gather"), collectives.all_gather, [tensor], self._one_each(parts))
        return [part for parts in outputs for part in parts]

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.AllgatherOptions | None = None
    ) -> dist.Work:
        """Its outputs go by rank, and then by input."""
        return self.allgather(list(map(list, zip(*outputs, strict=True))), inputs, opts)

    @_collective
    def all_gather_single(
        self, outputs: _Tensors, inputs: _Tensors, opts: c10d.AllgatherOptions | None = None
    ) -> _Tensors:
        for whole, tensor in zip(_listed(outputs), _listed(inputs), strict=True):
            dense = whole if whole.is_contiguous() else torch.empty_like(whole, memory_format=torch.contiguous_format)
            parts = self._split(dense)
            self._channel.exchange(self._named("all_gather"), collectives.all_gather, [tensor], parts, whole=dense)
            if dense is not whole:
                whole.copy_(dense)
        return outputs

    all_gather_single_coalesced = allgather_into_tensor_coalesced = _allgather_base = all_gather_single

    @_collective
    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: c10d.AllToAllOptions | None = None
    ) -> _Tensors:
        self._shuffle("all_to_all", self._one_each(inputs), self._one_each(outputs))
        return outputs

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: c10d.AllToAllOptions | None = None,
    ) -> _Tensors:
        self._shuffle("all_to_all", self._rows(input, input_splits), self._rows(output, output_splits))
        return [output]

    alltoall_base = all_to_all_single

    @_collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Rooted) -> _Tensors:
        wanted = self._one_each(outputs[0]) if self._root(opts) == self.rank() else [None] * self.size()
        self._shuffle(f"gather to rank {opts.rootRank}", self._only(opts.rootRank, inputs[0]), wanted)
        return [part for parts in outputs for part in parts]

    def gather_single(self, output: Tensor, input: Tensor, opts: _Rooted) -> dist.Work:
        is_root = self._root(opts) == self.rank()
        if is_root and not output.is_contiguous():
            raise ValueError("the output of gather_single must be contiguous")
        return self.gather([self._split(output.detach())] if is_root else [], [input], opts)

    gather_into_tensor = gather_single

    @_collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Rooted) -> _Tensors:
        given = self._one_each(inputs[0]) if self._root(opts) == self.rank() else [None] * self.size()
        self._shuffle(f"scatter from rank {opts.rootRank}", given, self._only(opts.rootRank, outputs[0]))
        return outputs

    @_collective
    def barrier(self, opts: c10d.BarrierOptions | None = None) -> _Tensors:
        self._channel.barrier(self._named("barrier"))
        return []

    def monitored_barrier(self, *_: object, **__: object) -> None:
        raise NotImplementedError("limber has no monitored_barrier: use barrier, which keeps the group's timeout")

    def shutdown(self) -> None:
        """The other ranks count on what this one has started."""
        locking.unlocked(exchanges.worker.drain)

    def send(self, tensors: list[Tensor], target: int, tag: int) -> dist.Work:
        self._posted += [(self.rank(), self._peer(target), tag, tensor.detach().clone()) for tensor in tensors]
        return _Delivery(self)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> dist.Work:
        self._posted += [(self._peer(source), self.rank(), tag, tensor) for tensor in tensors]
        return _Delivery(self)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        raise NotImplementedError("limber cannot receive from any rank: say which one with src=")

    def deliver(self) -> None:
        """Runs what has been posted, in an order that all ranks share, so that a ring of them does not deadlock."""
        posted, self._posted = sorted(self._posted, key=lambda message: message[:3]), []
        for source, target, tag, tensor in posted:
            pair, lengths = self._channel.pair(source + target - self.rank()), [length_of(tensor)] * 2
            given, wanted = (tensor, None) if source == self.rank() else (None, tensor)
            what = self._named(f"a send from rank {source} to rank {target} with tag {tag}")
            with distributed.unseen_by_autograd():
                pair.exchange(what, collectives.broadcast, [given], [wanted], lengths=(lengths, lengths))

    def _reduce(
        self,
        name: str,
        collective: collectives.Collective,
        given: Sequence[Tensor],
        result: Tensor,
        opts: _Reducing | None,
    ) -> None:
        op = _Op.SUM if opts is None else getattr(opts, "reduceOp", opts)
        how = _REDUCTIONS.get(getattr(op, "op", op))  # type: ignore[arg-type]
        is_inexact = result.is_floating_point() or result.is_complex()
        if how is None or (how.startswith("b") and is_inexact) or (result.is_complex() and how not in ("sum", "avg")):
            raise RuntimeError(f"limber cannot reduce {result.dtype} by {getattr(op, 'op', op)}")
        self._channel.exchange(self._named(f"{name} by {how}"), collective, given, [result], how)

    def _sum_sparse(self, x: Tensor, opts: _Reducing | None) -> None:
        """Each rank gets the entries of all. The hosts wait for each other, to learn how many those are."""
        if opts is not None and getattr(opts, "reduceOp", opts) != _Op.SUM:
            raise RuntimeError("a sparse all_reduce can only sum")
        indices, values = sparse.parts(x)
        counts, what = torch.empty(self.size(), dtype=torch.int64, device="cpu"), f"sparse all_reduce of {x.shape}"
        own, gathered = torch.tensor(length_of(indices[0]), device="cpu"), []
        self._channel.exchange(self._named(what), collectives.all_gather, [own], counts.unbind())
        for part in (indices.T, values):
            whole = part.new_empty(int(counts.sum()), *part.shape[1:])
            self._channel.exchange(self._named(what), collectives.all_gather, [part], whole.split(counts.tolist()))
            gathered.append(whole)
        x.copy_(sparse.from_parts([gathered[0].T.contiguous(), gathered[1]], x.shape, sparse.COO, False).coalesce())

    def _shuffle(self, name: str, given: Sequence[Tensor | None], wanted: Sequence[Tensor | None]) -> None:
        self._channel.exchange(self._named(name), collectives.all_to_all, given, wanted)

    def _named(self, collective: str) -> str:
        return f"{collective} in group {self.group_name!r}"

    def _root(self, opts: _Rooted) -> int:
        if not 0 <= opts.rootRank < self.size():
            raise ValueError(f"invalid root rank {opts.rootRank} for a group of {self.size()}")
        return opts.rootRank

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self.size() or rank == self.rank():
            raise ValueError(f"rank {self.rank()} of a group of {self.size()} cannot exchange with rank {rank}")
        return rank

    def _only(self, rank: int, tensor: Tensor) -> list[Tensor | None]:
        return [tensor if other == rank else None for other in range(self.size())]

    def _one_each(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(parts) != self.size():
            raise ValueError(f"expected a tensor for each of the {self.size()} ranks, but got {len(parts)}")
        return parts

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        numel = length_of(whole) // (1 + whole.is_complex())
        if numel % self.size():
            raise RuntimeError(f"a tensor of {numel} elements cannot be split equally between {self.size()} ranks")
        return whole.reshape(self.size(), numel // self.size()).unbind()

    def _rows(self, whole: Tensor, splits: Sequence[int] | None) -> Sequence[Tensor]:
        length_of(whole)
        if not splits and len(whole) % self.size():
            raise RuntimeError(f"{len(whole)} rows cannot be split equally between {self.size()} ranks")
        return self._one_each(whole.split(list(splits or [len(whole) // self.size()] * self.size())))


class _Delivery(dist.Work):
    def __init__(self, group: ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._group.deliver()
        return True

    is_completed = wait


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    """The first group of several ranks decides which processes JAX knows. Later ones may be any part of it."""
    seconds, device_ids = timeout.total_seconds(), (0,)
    pinning.serve_backward()
    if size > 1:
        if not cluster.is_joined():
            host = cluster.own_address(store)
            if rank == 0:
                store.set("invitation", cluster.start_coordinator(host, size, seconds))
            cluster.join(store.get("invitation").decode(), host, rank, size, seconds)
        store.set(f"device {rank}", str(backend.device().id))
        device_ids = tuple(int(store.get(f"device {other}")) for other in range(size))  # type: ignore[assignment]
    channel = Channel(store, device_ids, rank, seconds)
    channel.open()
    return ProcessGroup(channel)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, devices=[NAME, "cpu"])
    for op in distributed.functional_collectives():
        if kernel := operators.explicit_kernel(op):  # it calls the group's methods
            handles(op)(kernel)
