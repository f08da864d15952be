"""Finds the numbers among operators' arguments that enter a graph's key, and so cost a compile for each value.

The database's samples run on the CPU, to gather aten calls. Each call is then recorded twice on the device, forward
and backward, with two values for one number, and the keys are compared. That needs no compile.
"""

import collections
import contextlib
import dataclasses
import itertools
import re
import warnings
from unittest import mock

import torch
from opinfo import comparing
from support import DEV
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import torch_limber
from torch_limber._src.graph.key import Key
from torch_limber._src.replay import Traced
from torch_limber._src.runtime import pending
from torch_limber._src.threads import context

#: These name axes or pick from a menu, though their type is a number's.
_CHOICES = re.compile(r"\w*(dims?|axis|mode|expand)(\d|_\w+)?|dimension|source|destination|reduction|normalization")
_NUMBERS = re.compile(r"(Optional\[|List\[)*(int|SymInt|float|number|Tensor)\]*")
_SAMPLES, _TRIALS = 12, 4
_ODD_VALUES = (-0.3, 0.0, 1.7)


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        named = dict(zip((a.name for a in op._schema.arguments), args)) | (kwargs or {})
        self.calls.append((op, tree_map_only(torch.Tensor, torch.clone, named)))
        return op(*args, **(kwargs or {}))


def _calls(entry):
    """In inference mode, the operators that PyTorch would break up above autograd show too."""
    for sample in itertools.islice(comparing.samples_of(entry, comparing.main_dtype(entry), 0), _SAMPLES):
        for mode in (torch.inference_mode, torch.no_grad):
            seen = _Calls()
            with contextlib.suppress(Exception), mode(), seen:
                comparing.plain(entry, tree_map_only(torch.Tensor, torch.clone, sample))
            # A gradient's kernel trusts its numbers, and others would take it outside its memory.
            yield from (call for call in seen.calls if "backward" not in call[0].name())


def _neighbours(value, kind):
    """Pairs of values to put in a number's place, the likeliest to be ordinary first."""
    if isinstance(value, list | tuple):
        return [tuple(map(list, zip(*pairs))) for pairs in zip(*(_neighbours(item, kind) for item in value))]
    if value is None:
        return {"Optional[int]": [(3, 4)], "Optional[float]": [(0.3, 0.4)], "Optional[number]": [(3, 4)]}.get(kind, [])
    if type(value) is int and "int" in kind:
        steps = [(3, 4), (2, 3), (1, 2), (0, 1), *[(-1, 0)] * (value > 1)]
        return [(value + a, value + b) for a, b in steps]
    if type(value) is int:
        return [(abs(value) + 3.3, abs(value) + 3.4), (abs(value) + 3, abs(value) + 4), (0.3, 0.4)]
    if type(value) is float and abs(value) < 1e30:
        return [(value * 1.1 + 0.013, value * 1.11 + 0.017), (value * 0.8, value * 0.9), (0.3, 0.4)]
    return []


def _placed(op, arguments, device):
    placed = tree_map_only(torch.Tensor, lambda t: t.clone().to(device), arguments)
    if any(a.name == "device" for a in op._schema.arguments):
        placed["device"] = torch.device(device)
    return placed


def _forward_and_backward(op, arguments, device):
    placed = _placed(op, arguments, device)
    first = [t for t in tree_leaves(placed) if torch.is_tensor(t)][:1]
    inputs = [t.requires_grad_() for t in first if t.is_floating_point() and not op._schema.is_mutable]
    results = [t.clone() for t in tree_leaves(op(**placed)) if torch.is_tensor(t)]  # a view alone records nothing
    with contextlib.suppress(RuntimeError):  # not all have a derivative
        results += [t.clone() for t in comparing.gradients(results, inputs) if t is not None]
    return results


def _outline(op, arguments):
    """What the CPU's results have that is bound to be in a key, or None if the CPU refuses the call."""
    try:
        return [(t.dtype, [min(size, 2) for size in t.shape]) for t in _forward_and_backward(op, arguments, "cpu")]
    except Exception:
        return None


class _Cut(BaseException):
    """The call wants a value, so it has no one key."""


@contextlib.contextmanager
def _thrown_away():
    """Yields this thread's pending work, and at the end drops what is left on its tape."""
    current = pending.current()
    try:
        yield current
    finally:
        current.tape.close()
        context.pending = None


def _key(op, arguments):
    # Where a value means nothing the CPU may go on, and limber refuse it.
    with _thrown_away() as current, contextlib.suppress(_Cut, RuntimeError):
        with mock.patch.object(current, "close", side_effect=_Cut):
            _forward_and_backward(op, arguments, DEV)
        return Key.of(current.tape.calls).flattened()[0] if current.tape.calls else ()
    return None


def _is_accepted(op, arguments):
    with _thrown_away(), contextlib.suppress(Exception):
        _forward_and_backward(op, arguments, DEV)
        torch_limber.sync()
        return True
    return False


def _is_replayed(op, good, odd):
    """Whether a trace that was made from the good arguments takes the odd ones."""
    spec = tree_flatten(_placed(op, odd, DEV))[1]
    traced = Traced(lambda *leaves: tree_leaves(op(**spec.unflatten(leaves))))
    with _thrown_away(), contextlib.suppress(Exception):
        for arguments in (*good, odd):
            _results = traced(*tree_leaves(_placed(op, arguments, DEV)))
        torch_limber.sync()
        return True
    return False


def _verdicts(op, arguments, parameter):
    """For each pair of values that the CPU takes, whether the two share a key, and the two sets of arguments."""
    for pair in _neighbours(arguments.get(parameter.name, parameter.default_value), str(parameter.type)):
        one, other = (arguments | {parameter.name: value} for value in pair)
        if (outline := _outline(op, one)) and outline == _outline(op, other):
            keys = _key(op, one), _key(op, other)
            if None not in keys:
                yield keys[0] == keys[1], (one, other)


@dataclasses.dataclass
class Findings:
    """Each number goes by the name "operator.argument"."""

    tried: set = dataclasses.field(default_factory=set)
    in_key: set = dataclasses.field(default_factory=set)
    #: With a value that the CPU refuses, and that the device or a trace took once it had seen a good one.
    unchecked: set = dataclasses.field(default_factory=set)

    def try_number(self, op, arguments, parameter):
        """False if the CPU takes no two values of it here."""
        name, verdicts = f"{op.overloadpacket.__name__}.{parameter.name}", _verdicts(op, arguments, parameter)
        if (first := next(verdicts, None)) is None:
            return False
        self.tried.add(name)
        is_shared, good = first
        # One pair may differ in a size of 1 along the way.
        if not (is_shared or any(later for later, _ in verdicts)):
            self.in_key.add(name)
        for value in _ODD_VALUES if re.search("float|number", str(parameter.type)) else ():
            odd = arguments | {parameter.name: value}
            if _outline(op, odd) is None and (_is_accepted(op, odd) or _is_replayed(op, good, odd)):
                self.unchecked.add(f"{name}={value}")
        return True


def sweep(entries):
    torch_limber.sync()
    findings, trials = Findings(), collections.Counter()
    with warnings.catch_warnings(action="ignore"):
        for op, arguments in itertools.chain.from_iterable(map(_calls, entries)):
            for parameter in op._schema.arguments:
                is_number = _NUMBERS.fullmatch(str(parameter.real_type)) and not _CHOICES.fullmatch(parameter.name)
                if is_number and trials[op, parameter.name] < _TRIALS:
                    trials[op, parameter.name] += findings.try_number(op, arguments, parameter)
    return findings
