import re
from pathlib import Path

import jaxlib
import pytest

from torch_limber._src import caches
from torch_limber._src.xla import backend


@pytest.fixture(autouse=True)
def compiled_anew(cold):
    """A program's key does not say which guards it was made with."""
    yield
    caches.clear()


@pytest.fixture
def oldest_xla():
    """For a test that a guard is still needed. That is so for as long as the oldest allowed release needs it."""
    oldest = re.search(r'"jax>=(\d+\.\d+)', (Path(__file__).parents[3] / "pyproject.toml").read_text())[1]
    if backend.device().platform != "cpu" or not jaxlib.__version__.startswith(f"{oldest}."):
        pytest.skip(f"needs the CPU back end of jaxlib {oldest}")
