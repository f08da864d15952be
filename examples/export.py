"""Exports a model for CPU, CUDA and TPU, and then runs the file in a process that has no PyTorch.

python examples/export.py model.jax
"""

import argparse
import pathlib
import subprocess
import sys

import jax
import numpy as np
import torch
from torch import nn

import torch_limber

SERVE = """
import pathlib, sys
sys.modules["torch"] = None  # any import of it fails
import jax, numpy as np
model = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
points = np.sin(np.arange(96, dtype=np.float32)).reshape(32, 3)
print("for", *model.platforms, "without PyTorch:", *model.call(points))
"""


class PointCloudClassifier(nn.Module):
    """It drops the points below the ground, so the number of rows depends on data."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(3, 16), nn.LayerNorm(16), nn.ReLU())
        self.classify = nn.Linear(16, 3)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.classify(self.encode(points[points[:, 2] > 0]).mean(0)).softmax(0)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=pathlib.Path, help="the file to write")
    path = parser.parse_args(arguments).path

    torch.manual_seed(0)
    model, points = PointCloudClassifier().eval(), np.sin(np.arange(96, dtype=np.float32)).reshape(32, 3)
    exported = jax.export.export(jax.jit(torch_limber.to_jax(model)), platforms=("cpu", "cuda", "tpu"))(points)
    path.write_bytes(exported.serialize())

    print("with PyTorch:", *model(torch.from_numpy(points)).detach().numpy())
    print(subprocess.check_output([sys.executable, "-c", SERVE, path], text=True), end="")


if __name__ == "__main__":
    main()
