"""Which cases `make test` runs. `make test-long` runs them all."""

import collections

import pytest


def long_unless(is_quick):
    """The marks for a case of `pytest.param`."""
    return [] if is_quick else [pytest.mark.long]


def covering(cases, n):
    """The positions of one in `n` of the cases, or of more if each value of each parameter needs more to be among them.

    A case is a dict of parameters. Their values are told apart by identity, since some are tensors.
    """
    left = {position: {(name, id(value)) for name, value in case.items()} for position, case in enumerate(cases)}
    uses, kept = dict.fromkeys(set().union(*left.values()), 0), []
    while len(kept) * n < len(cases) or not all(uses.values()):
        counts = {position: [uses[value] for value in values] for position, values in left.items()}
        kept.append(min(left, key=lambda position: (-counts[position].count(0), sum(counts[position]))))
        for value in left.pop(kept[-1]):
            uses[value] += 1
    return sorted(kept)


def quick(items):
    """Leaves out what is marked `long`, and thins what is marked `one_in`."""
    tests = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("long"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        if marker := cases[0].get_closest_marker("one_in"):
            yield from (cases[i] for i in covering([case.callspec.params for case in cases], *marker.args))
        else:
            yield from cases
