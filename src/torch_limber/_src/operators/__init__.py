"""The tensor class, dispatch, result layouts, decompositions, fallback, the device module, RNG, autocast, saving."""

import importlib
import pkgutil

from ..torch_internals import registration
from . import copying, device
from .tensor import NAME

registration.register_device(NAME, device)

# Each module registers its handlers as it is imported.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

copying.register_kernels()
