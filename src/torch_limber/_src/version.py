"""limber's version, and the releases of PyTorch that it accepts."""

import torch

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)

if not OLDEST_TORCH <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST_TORCH:
    _oldest, _newest = (".".join(map(str, release)) for release in (OLDEST_TORCH, NEWEST_TORCH))
    raise ImportError(
        f"limber needs PyTorch {_oldest} to {_newest}, and found {torch.__version__}. "
        f"Install one of those with: pip install 'torch=={_newest}.*'"
    )

__version__ = "0.2.0"
