"""What is installed, and what it can run on."""

import platform

import jax
import jaxlib
import torch

from .. import tuning
from ..version import __version__
from ..xla import backend
from .cache import disk


def describe() -> str:
    rows = {
        "limber": __version__,
        "torch": torch.__version__,
        "jax": f"{jax.__version__} (jaxlib {jaxlib.__version__})",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "device": f"limber:0 is {backend.device()} ({backend.device().device_kind})",
        "devices": ", ".join(map(str, jax.local_devices())),
        "cache": f"{disk.directory()} ({disk.size() / 2**20:,.1f} MiB of at most {tuning.MOST_BYTES_ON_DISK >> 20:,})",
    }
    return "\n".join(f"{name:8} {text}" for name, text in rows.items())
