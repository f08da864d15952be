"""PyTorch's operator database against the CPU: a seeded slice of it, or with `make opinfo` all of it."""

import functools
import os
import zlib

import pytest
from opinfo import comparing
from opinfo.gaps import GAPS
from support import IS_LONG

SEED = int(os.environ.get("OPINFO_SEED", "0"))
#: One entry in this many is run.
EVERY = int(os.environ.get("OPINFO_EVERY", 12 if IS_LONG else 24))
ASPECTS = ("static", "dynamic", "replayed", "writing", "dtypes", "errors")

observe = functools.lru_cache(maxsize=len(ASPECTS))(comparing.observe)


def _cases():
    for name in comparing.OPERATORS:
        if (zlib.crc32(name.encode()) + SEED) % EVERY == 0:
            for aspect in (*ASPECTS, "device"):
                cause = GAPS.get(name, {}).get(aspect)
                # Another seed draws other samples, which may miss a gap.
                marks = [pytest.mark.xfail(reason=cause, strict=SEED == 0)] if cause else []
                if _applies(comparing.OPERATORS[name], aspect):
                    yield pytest.param(name, aspect, marks=marks, id=f"{name}-{aspect}")


def _applies(op, aspect):
    writes = op.inplace_variant or op.supports_out
    return {"replayed": op.supports_autograd, "writing": writes, "errors": op.error_inputs_func}.get(aspect, True)


@pytest.mark.parametrize(("name", "aspect"), list(_cases()))
def test_operator_behaves_as_on_the_cpu(name, aspect, debugging, record_property):
    def notes_on(aspect):
        debugging("poison" if aspect == "dynamic" else "")
        return observe(name, getattr(comparing, aspect), SEED)

    if aspect == "device":
        (static, _), (dynamic, _) = notes_on("static"), notes_on("dynamic")
        fallbacks = sorted(static.fallbacks | dynamic.fallbacks)
        if static.calls:
            record_property("operator", [name, bool(static.fallbacks), fallbacks, sorted(dynamic.reads)])
        assert not fallbacks
        return
    notes, error = notes_on(aspect)
    if error is not None:
        raise error
    if not notes.calls:
        pytest.skip("the database has no such call that the CPU accepts")


def test_every_gap_names_an_entry_and_a_test():
    assert set(GAPS) <= set(comparing.OPERATORS)
    assert {aspect for gaps in GAPS.values() for aspect in gaps} <= {*ASPECTS, "device"}
