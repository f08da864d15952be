"""Recurrent layers, their cells, and packed sequences.

PyTorch walks through a sequence step by step, which would record another graph for each length. Here each direction
of a layer is one loop, and packing is one gather at positions that the host works out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...record.recorder import apply
from ...record.tensor import DynamicTensor, LimberTensor
from ...replay.calls import composite
from ...sizes import unwrapped
from ...torch_internals import torchscript
from ...torch_internals.symbolic import check
from ...torch_internals.watchers import FORMULA, KERNEL, watcher
from ...xla.rules.recurrence import GATES, cell_step, recurrence
from ..shortcut import alias, is_plain_call, is_unwatched, saved_if

aten = torch.ops.aten
Tensor = torch.Tensor


def _pulled_back(function: Callable[..., Sequence[Tensor]], count: int, *tensors: Tensor) -> list[Tensor]:
    """The gradients of a function's `count` operands, which come first, from those of its results.

    Autograd finds them term by term, so they can be batched and differentiated again.
    """
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        parts = [x.view_as(x) for x in tensors[:count]]  # so that none depends on another
        pairs = [pair for pair in zip(function(*parts), tensors[count:]) if pair[0].requires_grad]
    results, grads, wanted = [y for y, _ in pairs], [grad for _, grad in pairs], [x for x in parts if x.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, grads, create_graph=is_recorded, materialize_grads=True))
    return [next(found) if x.requires_grad else torch.zeros_like(x) for x in parts]


def _stepped(cell: str, inputs: Tensor, hidden: Tensor, state: Tensor) -> Sequence[Tensor]:
    """The rule `cell_step`, in PyTorch's operators."""
    if cell.startswith("rnn_"):
        return [getattr(inputs + hidden, cell.removeprefix("rnn_"))()]
    return (gru_cell if cell == "gru" else lstm_cell)(inputs, hidden, state)[:-1]


def _unrolled(
    lengths: Tensor | None, cell: str, names: list[str], reverse: bool, *tensors: Tensor
) -> tuple[Tensor, ...]:
    """The rule `recurrence`, in PyTorch's operators."""
    given, order = dict(zip(names, tensors)), -1 if reverse else 1
    weight, bias = given["weight"].flatten(0, 1), given["bias"].flatten() if "bias" in given else None
    state, outputs = [given[name] for name in "hc" if name in given], []
    for step, inputs in list(enumerate(given["inputs"].flatten(2).unbind()))[::order]:
        h, *c = _stepped(cell, inputs, F.linear(state[0], weight, bias), state[-1])
        new = [F.linear(h, given["projection"]) if "projection" in given else h, *c]
        state = new if lengths is None else [torch.where(step < lengths[:, None], *pair) for pair in zip(new, state)]
        outputs.append(state[0])
    return torch.stack(outputs[::order]), *state


class _Recurrence(torch.autograd.Function):
    """Its gradient is the same primitive, asked for one more derivative."""

    @staticmethod
    def forward(
        ctx: Any, options: tuple[Tensor | None, str, list[str], bool], counts: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.options, ctx.counts = options, [*counts, len(tensors)]
        ctx.save_for_backward(*tensors)
        return apply(recurrence, tensors, *options, counts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if is_plain_call(*grads):
            return None, None, *_Recurrence.apply(ctx.options, ctx.counts, *ctx.saved_tensors, *grads)
        function: Callable[..., Sequence[Tensor]] = functools.partial(_unrolled, *ctx.options)
        for count in ctx.counts:
            function = functools.partial(_pulled_back, function, count)
        return None, None, *function(*ctx.saved_tensors, *grads)


def _direction(
    cell: str, x: Tensor, lengths: Tensor | None, state: Sequence[Tensor], weights: dict[str, Tensor], reverse: bool
) -> tuple[Tensor, ...]:
    gates, weight = (GATES[cell], state[-1].shape[-1]), weights.pop("weight")
    inputs = F.linear(x, weights.pop("input_weight"), weights.pop("input_bias", None))
    for part in state:
        check(part.shape[0] == x.shape[1], RuntimeError, "the hidden state and the input differ in their batch size")
    named = {"inputs": inputs.unflatten(2, gates), **dict(zip("hc", state)), "weight": weight.unflatten(0, gates)}
    named |= {name: value.view(gates if name == "bias" else value.shape) for name, value in weights.items()}
    if not torch.is_autocast_enabled(x.device.type) and any(value.dtype != x.dtype for value in named.values()):
        raise RuntimeError(f"the hidden state and the weights must have the input's dtype, {x.dtype}")
    if not is_unwatched(*named.values()):
        is_carried = unwrapped(x.shape[0]) != 1 or state[0].requires_grad
        gates_vary = any(value.requires_grad for name, value in named.items() if name not in ("c", "projection"))
        on_cpu = {"h": weight.requires_grad, "weight": is_carried, "bias": False, "c": gates_vary}
        named = {name: saved_if(on_cpu.get(name, True), value) for name, value in named.items()}
    return _Recurrence.apply((lengths, cell, list(named), reverse), [], *named.values())


def _layers(
    cell: str,
    x: Tensor,
    lengths: Tensor | None,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    first, directions = hx if cell == "lstm" else [hx], 1 + bidirectional
    names = ["input_weight", "weight", *["input_bias", "bias"] * has_biases, "projection"]
    each, last = len(params) // (num_layers * directions), []
    for layer in range(num_layers):
        x, outputs = torch.dropout(x, dropout, train) if layer else x, []
        for i in range(layer * directions, (layer + 1) * directions):
            weights = dict(zip(names, params[i * each : (i + 1) * each]))
            output, *state = _direction(cell, x, lengths, [part[i] for part in first], weights, i % directions == 1)
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*last))


def _on_padded(cell: str, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *arguments, batch_first = arguments  # type: ignore[assignment]
    if watcher(FORMULA) or x.dtype.is_complex or unwrapped(x.shape[batch_first]) == 0:
        return NotImplemented
    output, *state = _layers(cell, x.transpose(0, 1) if batch_first else x, None, *arguments)
    return output.transpose(0, 1) if batch_first else output, *state


def _is_present(batch_sizes: Tensor) -> Tensor:
    """On the host, for each step and each sequence, whether the sequence lasts that long."""
    return torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]


def _packed(x: Tensor, is_present: Tensor) -> Tensor:
    return x[tuple(index.to(x.device) for index in is_present.nonzero(as_tuple=True))]


def _unpacked(data: Tensor, is_present: Tensor, value: float) -> Tensor:
    rows = (is_present.flatten().cumsum(0) - 1).view_as(is_present).to(data.device)
    is_absent = ~is_present.to(data.device)
    return data[rows].masked_fill(is_absent[(..., *[None] * (data.dim() - 1))], value)


def _on_packed(cell: str, data: Tensor, batch_sizes: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    if watcher(FORMULA) or data.dtype.is_complex:
        return NotImplemented
    is_present = _is_present(batch_sizes)
    output, *state = _layers(cell, _unpacked(data, is_present, 0), is_present.sum(0).to(data.device), *arguments)
    return _packed(output, is_present), *state


for _cell in GATES:
    composite(getattr(aten, _cell).input)(functools.partial(_on_padded, _cell))
    composite(getattr(aten, _cell).data)(functools.partial(_on_packed, _cell))


@composite(aten._pack_padded_sequence.default)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.dim() != 1 or lengths.device.type != "cpu" or lengths.dtype != torch.int64:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    check(x.shape[1] == len(lengths), RuntimeError, "Expected `len(lengths)` to be equal to batch_size")
    if not len(lengths) or lengths[-1] <= 0 or (lengths.diff() > 0).any():
        raise RuntimeError("`lengths` must be greater than 0, and sorted in decreasing order if `enforce_sorted`")
    check(x.shape[0] >= int(lengths[0]), RuntimeError, "a length exceeds that of the padded sequences")
    is_present = torch.arange(int(lengths[0]), device="cpu")[:, None] < lengths
    return _packed(x, is_present), is_present.sum(1)


@composite(aten._pad_packed_sequence.default)
def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    is_present = _is_present(F.pad(batch_sizes, (0, max(total_length - len(batch_sizes), 0))))
    padded = _unpacked(data, is_present, value)
    return padded.transpose(0, 1) if batch_first else padded, is_present.sum(0)


class _Step(torch.autograd.Function):
    """Takes the gates from the input, those from h, and an LSTM's c or a GRU's h."""

    @staticmethod
    def forward(ctx: Any, cell: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.cell = cell
        ctx.save_for_backward(*tensors)
        return apply(cell_step, tensors, cell, [])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if is_unwatched(*saved, *grads):
            return None, *apply(cell_step, saved, ctx.cell, grads)
        return None, *_pulled_back(functools.partial(_stepped, ctx.cell), len(saved), *saved, *grads)


def _whole_cell(
    cell: str,
    x: Tensor,
    state: Sequence[Tensor],
    input_weight: Tensor,
    weight: Tensor,
    input_bias: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...] | None:
    """Three operators, where PyTorch's way takes twenty and twice as many for the gradient. None leaves it that way."""
    if watcher(KERNEL) or torch.is_autocast_enabled(x.device.type) or not x.dtype.is_floating_point:
        return None
    if torchscript.is_tracing():  # it records a cell by its parts
        return None
    for part in (x, *state):
        if type(part) is not LimberTensor and type(part) is not DynamicTensor:
            return None
        if not (part._form.ndim == 2 and part._form.dtype == x.dtype and (part is x or part._form.is_contiguous)):
            return None
    gates = F.linear(x, input_weight, input_bias), F.linear(state[0], weight, bias)
    kept: Any = state[-1]
    if not is_unwatched(*gates, kept):  # on the CPU only the forget gate saves c, and only `linear` saves a GRU's h
        is_saved = any(gate.requires_grad for gate in gates) if cell == "lstm" else weight.requires_grad
        kept = saved_if(is_saved, kept if cell == "lstm" else alias(kept))
    return _Step.apply(cell, *gates, kept)


@composite(aten.lstm_cell.default)
def whole_lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
    return (len(state) == 2 and _whole_cell("lstm", x, state, *weights)) or NotImplemented


@composite(aten.gru_cell.default)
def whole_gru_cell(x: Tensor, h: Tensor, *weights: Tensor) -> Tensor:
    return (_whole_cell("gru", x, [h], *weights) or [NotImplemented])[0]


def _biased(gates: Tensor, bias: Tensor | None, count: int) -> tuple[Tensor, ...]:
    return (gates if bias is None else gates + bias).unflatten(1, (count, -1)).unbind(1)


@composite(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    inputs: Tensor, hidden: Tensor, c: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The third result would be a workspace for the gradient, which autograd finds without one."""
    bias = None if input_bias is None or hidden_bias is None else input_bias + hidden_bias
    enter, forget, new, leave = _biased(inputs + hidden, bias, 4)
    c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * c.tanh(), c, c.new_empty(0)


@composite(aten._thnn_fused_gru_cell.default)
def gru_cell(
    inputs: Tensor, hidden: Tensor, h: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    reset, keep, new = _biased(inputs, input_bias, 3)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden, hidden_bias, 3)
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (keep + hidden_keep).sigmoid() * (h - new), h.new_empty(0)
