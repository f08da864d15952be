import pytest

import torch_limber
from torch_limber._src import caches


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """No program in memory or on disk, and counters at zero, so that a test can count compiles."""
    monkeypatch.setenv("LIMBER_CACHE_DIR", str(tmp_path))
    caches.clear()
    torch_limber.reset_metrics()
