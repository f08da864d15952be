"""`torch.distributed`, `torch.compile`, Hugging Face, and Lightning, which is an extra and not imported here."""

import torch

from . import compiling, hugging_face

compiling.register()
hugging_face.register()
if torch.distributed.is_available():
    from . import distributed

    distributed.register()
