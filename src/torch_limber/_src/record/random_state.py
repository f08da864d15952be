"""The device's generators. The state of one is a seed, and how many draws have been made from it."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch.types import Device

from ..runtime import pending
from ..threads import Context, context
from ..torch_internals import generators, operators
from . import naming

_STATE = struct.Struct("<Qq")
#: Every key has this top bit, so that calls that differ only in their keys have one signature.
LEAST_KEY = 1 << 62
#: A seed, an offset and a state, as PyTorch pickles them for any generator.
_Pickled: TypeAlias = tuple[int, int, torch.Tensor]


class Generator(torch.Generator):
    """What `torch.Generator("limber")` gives. To C++ it is one of the CPU's, which is the only kind Python can make."""

    def __new__(cls, device: Device = None) -> Generator:
        return super().__new__(cls)

    def __init__(self, device: Device = None) -> None:
        self._seed, self._draws = super().initial_seed(), 0
        _generators[generators.identity(self)] = self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return naming.device()

    def manual_seed(self, seed: int) -> Generator:
        super().manual_seed(seed)  # which refuses what is no seed, and wraps a negative one
        self._seed, self._draws = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(64))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._draws

    def set_offset(self, offset: int) -> Generator:
        if not (isinstance(offset, int) and 0 <= offset < 1 << 63):
            raise RuntimeError(f"an offset is a number of draws, but got {offset!r}")
        self._draws = offset
        return self

    def get_state(self) -> torch.Tensor:
        """If an operator on the CPU has drawn from this, the state of the CPU's engine follows."""
        own = torch.frombuffer(bytearray(_STATE.pack(self._seed, self._draws)), dtype=torch.uint8)
        on_host, unused = super().get_state(), torch.Generator()
        unused.manual_seed(self._seed)
        return own if torch.equal(on_host, unused.get_state()) else torch.cat([own, on_host])

    def set_state(self, new_state: torch.Tensor) -> Generator:
        if not isinstance(new_state, torch.Tensor) or new_state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.shape not in ((_STATE.size,), (_STATE.size + len(super().get_state()),)):
            raise RuntimeError("this is not a limber RNG state: pass what get_rng_state() or get_state() returned")
        seed, draws = _STATE.unpack(bytes(new_state[: _STATE.size].tolist()))
        self.manual_seed(seed)._draws = draws
        if len(new_state) > _STATE.size:
            super().set_state(new_state[_STATE.size :].to("cpu", copy=True))
        return self

    def clone_state(self) -> Generator:
        return Generator().set_state(self.get_state())

    def __reduce__(self) -> tuple[type[torch.Generator], tuple[torch.device], _Pickled]:
        return torch.Generator, (self.device,), (self._seed, self._draws, self.get_state())

    def __setstate__(self, state: tuple[int, int | None, torch.Tensor]) -> None:
        self.set_state(state[2])


#: An operator is handed another Python object for a generator than its caller passed.
_generators: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()
default_generator = Context.generator = Generator().manual_seed(torch.initial_seed())


@contextlib.contextmanager
def drawing_from(
    seed: int, draws: int, on_other: Callable[[torch.Generator | None], None] | None = None
) -> Iterator[None]:
    """Gives this thread a default generator of its own for a block. No other thread can tell."""
    outer = context.generator, context.on_other_generator
    try:
        context.generator, context.on_other_generator = Generator().manual_seed(seed).set_offset(draws), on_other
        yield
    finally:
        context.generator, context.on_other_generator = outer


def next_key(generator: torch.Generator | None = None) -> int:
    """The key for one draw, of any size. A generator of the CPU's gives one of its own numbers for it."""
    if generator is not None and context.on_other_generator:
        context.on_other_generator(generator)
    own = context.generator if generator is None else _generators.get(generators.identity(generator))
    if own is None:
        options = {"generator": generator, "device": "cpu"}
        return LEAST_KEY + int(operators.call_on_cpu(torch.randint, (LEAST_KEY, ()), options))
    with pending.lock:
        own._draws += 1
        return key_of(own._seed, own._draws)


def key_of(seed: int, draw: int) -> int:
    return LEAST_KEY + int.from_bytes(hashlib.blake2s(_STATE.pack(seed, draw), digest_size=8).digest()) % LEAST_KEY


def position() -> tuple[int, int]:
    return context.generator._seed, context.generator._draws


def manual_seed(seed: int) -> None:
    with pending.lock:
        context.generator.manual_seed(int(seed) % 2**64)


def manual_seed_all(seed: int) -> None:
    """`torch.manual_seed` calls this, and then seeds the CPU."""
    if context.on_other_generator:
        context.on_other_generator(default_generator)
    manual_seed(seed)


def seed() -> None:
    manual_seed(secrets.randbits(64))


def initial_seed() -> int:
    return context.generator._seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return context.generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    with pending.lock:
        context.generator.set_state(new_state)


generators.on_construction(naming.is_ours, Generator)
