import os
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, the workers share its memory
os.environ.setdefault("LIMBER_CACHE_DIR", tempfile.mkdtemp(prefix="limber-tests-"))

import pytest
from hypothesis import settings

import torch_limber
from torch_limber._src import debug
from torch_limber._src.runtime.run import forget_programs

debug.verify = True
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def nothing_pending():
    """An error that a test leaves on the device fails that test, and not the next."""
    yield
    torch_limber.sync()


@pytest.fixture
def debugging(monkeypatch):
    """Switches to a LIMBER_DEBUG mode for one test."""

    def switch(mode):
        torch_limber.sync()
        forget_programs()
        monkeypatch.setattr(debug, "mode", mode)

    yield switch
    torch_limber.sync()
    forget_programs()


@pytest.fixture
def poison(debugging):
    debugging("poison")


@pytest.fixture(params=["", "poison"], ids=["plain", "poison"])
def plain_and_poison(request, debugging):
    debugging(request.param)


@pytest.fixture
def unit(monkeypatch):
    """Makes every cut run as a "program", or as "pieces"."""
    return lambda way: monkeypatch.setattr(debug, "unit", way)
