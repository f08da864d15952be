"""What an aten call records. Importing a module registers its operators, and `resolution` finds a way for the rest."""

from ..record import dispatch
from . import copying, decompositions, fused_optimizers, linear, metadata, resizing, resolution, views

__all__ = ["copying", "decompositions", "fused_optimizers", "linear", "metadata", "resizing", "resolution", "views"]

dispatch.handlers.resolve = resolution.resolve
copying.register_kernels()
