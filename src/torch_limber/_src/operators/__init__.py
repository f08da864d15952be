"""What an aten call records. Importing a module registers its operators, and `resolution` finds a way for the rest."""

from ..record import dispatch
from ..replay import calls
from . import (
    copying,
    decompositions,
    fused_optimizers,
    jagged,
    like_cuda,
    linear,
    metadata,
    possible_views,
    resizing,
    resolution,
    sparse,
    torchscript,
    views,
)

__all__ = [
    "copying",
    "decompositions",
    "fused_optimizers",
    "jagged",
    "like_cuda",
    "linear",
    "metadata",
    "possible_views",
    "resizing",
    "resolution",
    "sparse",
    "torchscript",
    "views",
]

dispatch.handlers.resolve = resolution.resolve
copying.register_kernels()
calls.install()
