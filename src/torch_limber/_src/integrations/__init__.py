"""`torch.distributed`, `torch.compile`, Hugging Face, torchvision, and Lightning, which is not imported here."""

import torch

from . import compiling, hugging_face, vision

compiling.register()
hugging_face.register()
vision.register()
if torch.distributed.is_available():
    from . import distributed

    distributed.register()
