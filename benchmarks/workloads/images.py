"""A workload on images of one size, in which nothing changes shape."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Workload


def _normalized_convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class _Stage(nn.Module):
    """A residual block that halves the resolution when it widens."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.shortcut = nn.Sequential(*_normalized_convolution(inputs, outputs, 1, stride) if stride > 1 else ())
        self.body = nn.Sequential(
            *_normalized_convolution(inputs, outputs, stride=stride),
            nn.ReLU(inplace=True),
            *_normalized_convolution(outputs, outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


class StaticConvnet(Workload):
    """A small residual network with batch norm, in the channels-last format."""

    learning_rate = 0.002
    #: Of each block.
    widths: tuple[int, ...] = (32, 64, 128)
    images = 24

    def __init__(self) -> None:
        super().__init__()
        first = self.widths[0]
        stem = [*_normalized_convolution(3, first), nn.ReLU(inplace=True), nn.MaxPool2d(3, stride=2, padding=1)]
        self.features = nn.Sequential(*stem, *map(_Stage, (first, *self.widths), self.widths))
        self.classify = nn.Linear(self.widths[-1], 10)
        self.to(memory_format=torch.channels_last)

    def batch(self) -> tuple[Tensor, ...]:
        labels = torch.randint(10, (self.images,))
        pixels = torch.randn(self.images, 32, 32, 3) + labels[:, None, None, None] / 5
        return pixels.movedim(3, 1), labels

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.classify(F.adaptive_avg_pool2d(self.features(images), 1).flatten(1)), labels)
