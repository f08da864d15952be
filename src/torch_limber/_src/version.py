"""limber's version, and the oldest PyTorch that it accepts."""

import torch

OLDEST_TORCH = (2, 11)

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
    _oldest = ".".join(map(str, OLDEST_TORCH))
    raise ImportError(
        f"limber needs PyTorch {_oldest} or later, and found {torch.__version__}. "
        f"Upgrade it with: pip install 'torch>={_oldest}'"
    )

__version__ = "0.1.0"
