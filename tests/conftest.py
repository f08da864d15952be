import gc
import os
import tempfile
import zlib

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # on a GPU, the workers share its memory
os.environ.setdefault("LIMBER_CACHE_DIR", tempfile.mkdtemp(prefix="limber-tests-"))

import pytest
import torch
from hypothesis import settings
from sampling import quick
from support import IS_LONG

import torch_limber
from torch_limber._src import caches, debug
from torch_limber._src.record import sizes_as_ints
from torch_limber._src.runtime import compiler
from torch_limber._src.threads import context
from torch_limber._src.torch_internals import gathering

debug.verify = True
torch.backends.cudnn.allow_tf32 = False  # or an accelerator's convolutions would not match the CPU's
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not IS_LONG:
        kept = set(quick(items))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks PyTorch's operator database and all of Transformers


@pytest.fixture(autouse=True)
def nothing_pending():
    """A test starts with nothing learned, whichever ran before it. An error that it leaves fails it, not the next."""
    sizes_as_ints._escaped.clear()  # an earlier test's garbage may still hold an unread size
    sizes_as_ints._retire()
    caches.clear()
    gathering._switch.forget()
    torch_limber.reset_metrics()
    context.has_new_grad_setter = False
    yield
    torch_limber.sync()


@pytest.fixture(autouse=True)
def either_unit(request, monkeypatch):
    """Half of the tests run each cut as one program, and the rest as users do, which is mostly in pieces."""
    marker = request.node.get_closest_marker("unit")
    by_name = (None, "program")[(zlib.crc32(request.node.name.encode()) + int(os.environ.get("UNIT_SEED", 0))) % 2]
    monkeypatch.setattr(debug, "unit", marker.args[0] if marker else by_name)


@pytest.fixture(autouse=True)
def seeded():
    """Or a module's weights would depend on which tests the worker has run before."""
    torch.default_generator.manual_seed(0)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """No program in memory or on disk, and counters at zero, so that a test can count compiles."""
    compiler.drain()  # or an earlier test's compile would write to the new folder
    monkeypatch.setenv("LIMBER_CACHE_DIR", str(tmp_path))
    caches.clear()
    torch_limber.reset_metrics()


@pytest.fixture
def debugging(monkeypatch):
    """Switches to a LIMBER_DEBUG mode for one test."""

    def switch(mode):
        torch_limber.sync()
        caches.clear()
        monkeypatch.setattr(debug, "mode", mode)

    yield switch
    torch_limber.sync()
    caches.clear()


@pytest.fixture
def poison(debugging):
    debugging("poison")


@pytest.fixture(params=["poison", ""], ids=["poison", "plain"])
def plain_and_poison(request, debugging):
    debugging(request.param)


@pytest.fixture
def unit(monkeypatch):
    """Makes every cut run in one of the ways of `debug.unit`."""
    return lambda way: monkeypatch.setattr(debug, "unit", way)


@pytest.fixture
def deterministic():
    """Gives the function that turns deterministic mode on, and turns it off after the test."""

    def turn_on(*, fills=True, warn_only=False):
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        torch.utils.deterministic.fill_uninitialized_memory = fills

    yield turn_on
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True
