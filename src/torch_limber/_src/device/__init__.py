"""`torch.limber`, and all else that makes PyTorch take limber for a device. Importing this registers it."""

from ..record.naming import NAME
from ..torch_internals import registration
from . import autocast, module, parameters, recovery, saving, training, updates

__all__ = ["autocast", "module", "parameters", "recovery", "saving", "training", "updates"]

registration.register_device(NAME, module)
