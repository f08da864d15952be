"""Makes a test of each entry of a database in each aspect. `make test` runs only the entries that are named."""

import os

import pytest
from sampling import long_unless

SEED = int(os.environ.get("OPINFO_SEED", "0"))


def for_each(aspects, quick, gaps):
    """Gives a test the parameters `name` and `aspect`, from a dict of the aspects that each name has.

    `quick` holds names, or pairs of a name and an aspect. `gaps` has the cause of each failure, by name and aspect.
    """

    def case(name, aspect):
        marks = long_unless(name in quick or (name, aspect) in quick)
        if cause := gaps.get(name, {}).get(aspect):
            # Another seed draws other samples, which may miss a gap.
            marks.append(pytest.mark.xfail(reason=cause, strict=SEED == 0))
        return pytest.param(name, aspect, marks=marks, id=f"{name}-{aspect}")

    named = [(name, aspect) for name in gaps for aspect in gaps[name]] + list(quick)
    pairs = [(name, aspect) for name in aspects for aspect in aspects[name]]
    assert set(named) <= {*aspects, *pairs}, f"there is no such case as {set(named) - {*aspects, *pairs}}"
    return pytest.mark.parametrize(("name", "aspect"), [case(*pair) for pair in pairs])


def conclude(notes, error):
    """Passes, fails or skips a test, by what `comparing.observe` has found."""
    if error is not None:
        raise error
    if not notes.calls:
        pytest.skip("the database has no such call that the CPU accepts")
