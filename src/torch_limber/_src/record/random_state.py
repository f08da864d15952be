"""The device's random state: a seed, and how many draws have been made from it."""

import hashlib
import secrets
import struct
from typing import Any

import torch

from ..runtime import pending
from ..torch_internals import operators

_STATE = struct.Struct("<Qq")
#: Every key has this top bit, so that calls that differ only in their keys have one signature.
LEAST_KEY = 1 << 62
_seed, _draws = torch.initial_seed(), 0


def next_key(generator: torch.Generator | None = None) -> int:
    """The key for one draw, of any size. A generator, which is one of the CPU's, gives it in place of the device."""
    global _draws
    if generator is not None:
        options = {"generator": generator, "device": generator.device}
        return LEAST_KEY + int(operators.call_on_cpu(torch.randint, (LEAST_KEY, ()), options))
    with pending.lock:
        _draws += 1
        return key_of(_seed, _draws)


def key_of(seed: int, draw: int) -> int:
    return LEAST_KEY + int.from_bytes(hashlib.blake2s(_STATE.pack(seed, draw), digest_size=8).digest()) % LEAST_KEY


def position() -> tuple[int, int]:
    return _seed, _draws


def move_to(seed: int, draws: int) -> None:
    global _seed, _draws
    with pending.lock:
        _seed, _draws = seed, draws


def manual_seed(seed: int) -> None:
    move_to(int(seed) % 2**64, 0)


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def seed() -> None:
    manual_seed(secrets.randbits(64))


def initial_seed() -> int:
    return _seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.frombuffer(bytearray(_STATE.pack(_seed, _draws)), dtype=torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if not isinstance(new_state, torch.Tensor) or new_state.dtype != torch.uint8:
        raise TypeError("RNG state must be a torch.ByteTensor")
    if new_state.shape != (_STATE.size,):
        raise RuntimeError("this is not a limber RNG state: pass what torch.limber.get_rng_state() returned")
    move_to(*_STATE.unpack(bytes(new_state.tolist())))
