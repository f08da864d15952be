"""The ways to run a program on the device. A batch takes one from each group."""

import contextlib
import math
from unittest import mock

from fuzz import tracing

from torch_limber._src import debug
from torch_limber._src.device import backward
from torch_limber._src.runtime.plan import capacity, pieces
from torch_limber._src.xla import lowering

#: For each way, how often it is taken, and the settings that it changes. The rare ones are several times dearer.
GROUPS = [
    {
        "draft": (15, (capacity, "patience", lambda *_, **__: 1 << 30)),
        "optimised": (1, (capacity, "patience", lambda *_, **__: math.inf)),
    },
    {"plain": (7, (debug, "mode", "")), "poison": (1, (debug, "mode", "poison"))},
    {"kept": (1,), "donated": (1, (lowering, "LEAST_DONATION", 0), (pieces, "LEAST_DONATION", 0))},
    {"recorded": (23, (tracing, "IS_ON", False)), "traced": (1, (tracing, "IS_ON", True))},
    {"whole": (31, (debug, "unit", "program")), "pieces": (1, (debug, "unit", "pieces"))},
    {"engine": (1,), "replayed": (1, (backward._Patience, "is_due", lambda *_: True))},
]
_SETTINGS = {name: settings for group in GROUPS for name, (_, *settings) in group.items()}


def chosen(random):
    return tuple(random.choices(list(group), [way[0] for way in group.values()])[0] for group in GROUPS)


def plainer(ways):
    """The same ways, with one of them exchanged for the first of its group."""
    firsts = [next(iter(group)) for group in GROUPS]
    return [(*ways[:i], first, *ways[i + 1 :]) for i, first in enumerate(firsts[: len(ways)]) if ways[i] != first]


@contextlib.contextmanager
def running(*ways):
    with contextlib.ExitStack() as stack:
        for way in ways:
            for setting in _SETTINGS[way]:
                stack.enter_context(mock.patch.object(*setting))
        yield
