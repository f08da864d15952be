"""Other libraries' models as they come, small and with random weights. Each imports its library only when it is made.

The sizes of a batch change on every step. No result depends on the device's random numbers, so each can be checked.
"""

from ..base import Workload
from .detectors import FasterRCNN, MaskRCNN, RetinaNet
from .graphs import Attention, Pooling
from .metrics import Metrics
from .text import BeamSearch, Experts, ExpertsInALoop, Lora, Mamba, Translation
from .vision import ConvNeXt, Denoising, Diffusion, Swin

#: By the library that a workload needs, and then by its name.
LIBRARIES: dict[str, dict[str, type[Workload]]] = {
    "torchvision": {"faster_rcnn": FasterRCNN, "mask_rcnn": MaskRCNN, "retinanet": RetinaNet},
    "transformers": {
        "qwen3_moe": Experts,
        "qwen3_moe_loop": ExpertsInALoop,
        "mamba": Mamba,
        "t5": Translation,
        "beam_search": BeamSearch,
    },
    "peft": {"lora": Lora},
    "torch_geometric": {"gat": Attention, "top_k_pooling": Pooling},
    "diffusers": {"diffusion": Diffusion, "denoising": Denoising},
    "timm": {"convnext": ConvNeXt, "swin": Swin},
    "torchmetrics": {"metrics": Metrics},
}
