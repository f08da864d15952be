"""The ways to run a program on the device. A batch takes one from each group."""

import contextlib
from unittest import mock

from fuzz import tracing

from torch_limber._src import debug, tuning
from torch_limber._src.device import backward
from torch_limber._src.policy import budget
from torch_limber._src.policy.tightening import Proposals
from torch_limber._src.runtime import pieces

_EAGER_TO_TIGHTEN = [
    (tuning, "FREE_SECONDS", 1e-12),
    (tuning, "FREE_SHARE", 0),
    (tuning, "FIRST_STAKE", 0),
    (pieces.Variant, "_proposals", property(lambda variant: Proposals(variant._plan.grouping))),
]

#: For each way, how often it is taken, and the settings that it changes. The rare ones are several times dearer.
GROUPS = [
    {
        "draft": (15, (budget, "starts_as_draft", lambda *_: True)),
        "optimised": (1, (budget, "starts_as_draft", lambda *_: False)),
    },
    {"plain": (7, (debug, "mode", "")), "poison": (1, (debug, "mode", "poison"))},
    {"kept": (1,), "donated": (1, (tuning, "LEAST_DONATION", 0))},
    {"recorded": (23, (tracing, "IS_ON", False)), "traced": (1, (tracing, "IS_ON", True))},
    {
        "whole": (8, (debug, "unit", "program")),
        "pieces": (5, (debug, "unit", "pieces")),
        "calls": (1, (debug, "unit", "calls")),
        "haste": (2, (debug, "unit", "haste")),
        "tight pieces": (1, (debug, "unit", "pieces"), *_EAGER_TO_TIGHTEN),
    },
    {"engine": (1,), "replayed": (1, (backward._ReplayBudget, "is_due", lambda *_: True))},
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
