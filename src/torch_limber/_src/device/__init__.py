"""`torch.limber`, and all else that makes PyTorch take limber for a device. Importing this registers it."""

from .. import interrupts
from ..record.naming import NAME
from ..record.random_state import default_generator
from ..torch_internals import patches, patching, registration
from ..xla import startup
from . import (
    assignment,
    autocast,
    backward,
    clipping,
    higher_order,
    module,
    recovery,
    saving,
    sending,
    training,
    updates,
)

__all__ = [
    "assignment",
    "autocast",
    "backward",
    "clipping",
    "higher_order",
    "module",
    "recovery",
    "saving",
    "sending",
    "training",
    "updates",
]

registration.register_device(NAME, module, default_generator)
patching.apply(patches.UNRAISABLE, unraisablehook=interrupts.raising_signals_again)
startup.allocate_on_demand()
