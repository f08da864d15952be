"""The device's random state: a seed, and how many draws have been made from it."""

import secrets
import struct
from typing import Any

import torch

from ..runtime import stream

_STATE = struct.Struct("<Qq")
_seed, _draws = torch.initial_seed(), 0


def next_draw() -> tuple[int, int]:
    """The seed, as a signed number, and the number of a draw. A draw of any size takes one number."""
    global _draws
    with stream.lock:
        _draws += 1
        return _seed - (_seed >> 63 << 64), _draws


def manual_seed(seed: int) -> None:
    global _seed, _draws
    with stream.lock:
        _seed, _draws = int(seed) % 2**64, 0


manual_seed_all = manual_seed


def seed() -> None:
    manual_seed(secrets.randbits(64))


def initial_seed() -> int:
    return _seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.frombuffer(bytearray(_STATE.pack(_seed, _draws)), dtype=torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    global _seed, _draws
    if new_state.dtype != torch.uint8 or new_state.numel() != _STATE.size:
        raise RuntimeError("this is not a limber RNG state: pass what torch.limber.get_rng_state() returned")
    _seed, _draws = _STATE.unpack(bytes(new_state.tolist()))
