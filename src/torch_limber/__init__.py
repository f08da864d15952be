"""limber: a lazy PyTorch device that compiles through XLA. Importing it registers the device "limber"."""

from . import layout
from ._src.frontend.methods import is_dynamic, static_shape
from ._src.runtime.report import metrics, reset_metrics, strict
from ._src.runtime.stream import sync
from ._src.sizes import DynamicShapeError, bounds

__all__ = [
    "DynamicShapeError",
    "bounds",
    "is_dynamic",
    "layout",
    "metrics",
    "reset_metrics",
    "static_shape",
    "strict",
    "sync",
]
