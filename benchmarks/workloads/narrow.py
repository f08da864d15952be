"""Models of a real depth and a tiny width. A step costs what the host does, as it would on a quick accelerator."""

import torch

from .images import StaticConvnet
from .language import Decoding, VarlenBert


class DeepBert(VarlenBert):
    """BERT's 12 layers, with AdamW and clipped gradients."""

    depth, width = 12, 16
    learning_rate = 1e-4
    most_gradient_norm = 1.0

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


class DeepDecoding(Decoding):
    depth, width, vocabulary, most_tokens = 16, 16, 128, 4


class DeepConvnet(StaticConvnet):
    """The 16 blocks of ResNet-34."""

    # With fewer than 8 channels, eager's backward through a shortcut corrupts memory on AVX2 (oneDNN#6035).
    widths = (8,) * 3 + (16,) * 4 + (32,) * 6 + (64,) * 3
    images = 6
    learning_rate = 1e-5
