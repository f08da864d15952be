"""limber: a lazy PyTorch device that compiles through XLA. Importing it registers the device "limber"."""

from ._src.version import __version__  # first, since it refuses a PyTorch that the rest could not import

# isort: split

from . import layout
from ._src import device as _device  # noqa: F401
from ._src import integrations as _integrations  # noqa: F401
from ._src import operators as _operators  # noqa: F401
from ._src.integrations.from_jax import from_jax
from ._src.integrations.to_jax import to_jax
from ._src.record.shapes import is_dynamic, static_shape
from ._src.runtime.explain import explain, time_calls
from ._src.runtime.pending import sync
from ._src.runtime.report import metrics, reset_metrics, strict
from ._src.sizes import DynamicShapeError, bounds

__all__ = [
    "DynamicShapeError",
    "__version__",
    "bounds",
    "explain",
    "from_jax",
    "is_dynamic",
    "layout",
    "metrics",
    "reset_metrics",
    "static_shape",
    "strict",
    "sync",
    "time_calls",
    "to_jax",
]
