"""`torch.distributed`, `torch.compile` and Lightning. The last is an optional extra, and is not imported here."""

import torch

from . import compiling

compiling.register()
if torch.distributed.is_available():
    from . import distributed

    distributed.register()
