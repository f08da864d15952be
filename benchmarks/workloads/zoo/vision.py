"""timm's classifiers, and a UNet and two schedulers from diffusers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Inference, Workload, between

_CLASSES = 10


class _Classifier(Workload):
    learning_rate = 1e-3
    #: The least and the greatest side of a picture, in units of 8 pixels.
    sides: tuple[int, int]

    def __init__(self, name: str, **options: object) -> None:
        import timm

        super().__init__()
        self.model = timm.create_model(name, num_classes=_CLASSES, drop_path_rate=0.0, **options)

    def batch(self) -> tuple[Tensor, ...]:
        count, side = between(4, 8), 8 * between(*self.sides)
        return torch.randn(count, 3, side, side), torch.randint(_CLASSES, (count,))

    def forward(self, pictures: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(pictures), labels)


class ConvNeXt(_Classifier):
    """ConvNeXt, training."""

    sides = 8, 12

    def __init__(self) -> None:
        super().__init__("convnext_atto", depths=(1, 1, 1, 1), dims=(16, 32, 64, 64))


class Swin(_Classifier):
    """Swin, training."""

    sides = 8, 8

    def __init__(self) -> None:
        shape = {"img_size": 64, "window_size": 8, "embed_dim": 24, "depths": (2, 1), "num_heads": (2, 4)}
        super().__init__("swin_tiny_patch4_window7_224", **shape)


def _unet() -> nn.Module:
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return UNet2DModel(block_out_channels=[16, 32], layers_per_block=1, norm_num_groups=8, **blocks)


def _noise(count: int) -> Tensor:
    return torch.randn(count, 3, 4 * between(4, 8), 4 * between(4, 8))


class Diffusion(Workload):
    """UNet, training."""

    learning_rate = 1e-3

    def __init__(self) -> None:
        from diffusers import DDPMScheduler

        super().__init__()
        self.model, self.scheduler = _unet(), DDPMScheduler()

    def batch(self) -> tuple[Tensor, ...]:
        noise = _noise(between(2, 4))
        return torch.rand_like(noise), noise, torch.randint(1000, noise.shape[:1])

    def forward(self, pictures: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        return F.mse_loss(self.model(self.scheduler.add_noise(pictures, noise, times), times).sample, noise)


class Denoising(Inference):
    """UNet, 6 steps of DPM-Solver."""

    def __init__(self) -> None:
        from diffusers import DPMSolverMultistepScheduler

        super().__init__()
        self.model, self.scheduler = _unet(), DPMSolverMultistepScheduler()

    def batch(self) -> tuple[Tensor, ...]:
        return (_noise(1),)

    def forward(self, picture: Tensor) -> Tensor:
        self.scheduler.set_timesteps(6, picture.device)
        for time in self.scheduler.timesteps:
            picture = self.scheduler.step(self.model(picture, time).sample, time, picture).prev_sample
        return picture.abs().mean()
