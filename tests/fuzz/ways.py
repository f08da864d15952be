"""The ways to run a program on the device. A batch takes one from each group."""

import contextlib
from unittest import mock

from fuzz import tracing

from torch_limber._src import debug
from torch_limber._src.runtime.plan import capacity
from torch_limber._src.xla import lowering

#: For each way, how often it is taken, and the setting that it changes.
GROUPS = [
    {"draft": (5, capacity, "DRAFT", float("inf")), "optimised": (1, capacity, "DRAFT", 0)},
    {"plain": (4, debug, "mode", ""), "poison": (1, debug, "mode", "poison")},
    {"kept": (1, lowering, "LEAST_DONATION", 1 << 20), "donated": (1, lowering, "LEAST_DONATION", 0)},
    {"recorded": (5, tracing, "IS_ON", False), "traced": (1, tracing, "IS_ON", True)},
]
_SETTINGS = {name: setting for group in GROUPS for name, (_, *setting) in group.items()}


def chosen(random):
    return tuple(random.choices(list(group), [way[0] for way in group.values()])[0] for group in GROUPS)


def plainer(ways):
    """The same ways, with one of them exchanged for the first of its group."""
    firsts = [next(iter(group)) for group in GROUPS]
    return [(*ways[:i], first, *ways[i + 1 :]) for i, first in enumerate(firsts) if ways[i] != first]


@contextlib.contextmanager
def running(*ways):
    with contextlib.ExitStack() as stack:
        for way in ways:
            stack.enter_context(mock.patch.object(*_SETTINGS[way]))
        yield
