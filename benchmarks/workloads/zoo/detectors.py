"""torchvision's detectors, on pairs of pictures of any size with a few boxes each."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..base import Inference, Workload, between

_CLASSES, _CHANNELS = 5, 16


def _picture() -> tuple[Tensor, Tensor, Tensor]:
    height, width, count = between(70, 120), between(70, 120), between(2, 6)
    centres, reach = 25 + torch.rand(count, 2) * 20, 8 + torch.rand(count, 2) * 16
    boxes = torch.cat([centres - reach, centres + reach], 1)
    return torch.rand(3, height, width), boxes, torch.randint(1, _CLASSES, (count,))


def _layers() -> Iterator[nn.Module]:
    for inputs in (3, _CHANNELS, _CHANNELS):
        convolution = nn.Conv2d(inputs, _CHANNELS, 3, stride=2, padding=1)
        nn.init.kaiming_normal_(convolution.weight)
        yield from (convolution, nn.ReLU())


def _detector(name: str, **options: object) -> nn.Module:
    from torchvision.models import detection

    backbone = nn.Sequential(*_layers())
    backbone.out_channels = _CHANNELS
    anchors = detection.rpn.AnchorGenerator(sizes=[[24, 48]], aspect_ratios=[[0.6, 1.6]])
    options["anchor_generator" if name == "RetinaNet" else "rpn_anchor_generator"] = anchors
    return getattr(detection, name)(backbone, _CLASSES, min_size=96, max_size=128, **options)


def _two_stages(name: str, **options: object) -> nn.Module:
    """Its samplers may take more candidates than there are, so they take all."""
    from torchvision.models.detection.faster_rcnn import TwoMLPHead

    head = TwoMLPHead(_CHANNELS * 7 * 7, 1024)
    proposals = {f"rpn_post_nms_top_n_{mode}": 32 for mode in ("train", "test")}
    model = _detector(name, box_head=head, rpn_batch_size_per_image=1 << 13, **proposals, **options)
    for layer in (model.rpn.head.conv[0][0], model.rpn.head.cls_logits):  # or rounding would rank the proposals
        nn.init.kaiming_normal_(layer.weight)
    return model


class _Detection(Workload):
    learning_rate = 1e-4
    model: nn.Module

    def batch(self) -> tuple[Tensor, ...]:
        return (*_picture(), *_picture())

    def forward(self, *batch: Tensor) -> Tensor:
        targets = [{"boxes": boxes, "labels": labels} for boxes, labels in zip(batch[1::3], batch[2::3])]
        return sum(self.model(list(batch[::3]), targets).values())


class FasterRCNN(_Detection):
    """Faster R-CNN, training."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _two_stages("FasterRCNN")


class RetinaNet(_Detection):
    """RetinaNet, training."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _detector("RetinaNet")


class MaskRCNN(Inference):
    """Mask R-CNN, detecting."""

    def __init__(self) -> None:
        from torchvision.models.detection.mask_rcnn import MaskRCNNHeads

        super().__init__()
        head = MaskRCNNHeads(_CHANNELS, [256], dilation=1)
        self.model = _two_stages("MaskRCNN", mask_head=head, box_detections_per_img=6)

    def batch(self) -> tuple[Tensor, ...]:
        return _picture()[0], _picture()[0]

    def forward(self, *pictures: Tensor) -> Tensor:
        return sum(found["scores"].sum() + found["masks"].mean() for found in self.model(list(pictures)))
