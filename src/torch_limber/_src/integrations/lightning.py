"""An accelerator and two strategies for Lightning, which would otherwise train on the CPU without a word."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch.types import Device

from ..device import module as limber
from ..record.naming import NAME, device
from ..torch_internals import patches, patching

# The search for a batch size knows the error only by the word "CUDA".
patching.apply(
    patches.LIGHTNING_MEMORY,
    is_cuda_out_of_memory=patching.around(
        lambda usual, error: isinstance(error, torch.OutOfMemoryError) or usual(error)
    ),
)


class LimberAccelerator(Accelerator):
    """`devices=n` means n processes, each of which calls its device "limber:0"."""

    def setup_device(self, device: torch.device) -> None:
        limber.set_device(device)

    def teardown(self) -> None:
        limber.synchronize()

    def get_device_stats(self, device: Device) -> dict[str, int]:
        return limber.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> int:
        if not str(devices).isdigit() or int(str(devices)) < 1:
            raise ValueError(f"on limber, `devices` is the number of processes, and cannot be {devices!r}")
        return int(str(devices))

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [device()] * devices

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return NAME


def _set_precision(strategy: Strategy, plugin: Precision | None) -> None:
    """For `precision="bf16-mixed"`, Lightning casts on "cuda" whenever it does not know the accelerator."""
    if type(plugin) is MixedPrecision and plugin.device == "cuda":
        scaler = torch.amp.GradScaler(NAME) if plugin.precision == "16-mixed" else None
        plugin = MixedPrecision(plugin.precision, NAME, scaler)  # type: ignore[arg-type]
    Strategy.precision_plugin.fset(strategy, plugin)  # type: ignore[attr-defined]


_precision_plugin: Any = property(Strategy.precision_plugin.fget, _set_precision)  # type: ignore[attr-defined]


class LimberStrategy(SingleDeviceStrategy):
    """Trains in one process."""

    strategy_name = NAME
    precision_plugin = _precision_plugin

    def __init__(self, **options: Any) -> None:
        super().__init__(device(), LimberAccelerator(), **options)


class LimberDDPStrategy(DDPStrategy):
    """Trains in `devices` processes. It takes the options of `DDPStrategy`."""

    precision_plugin = _precision_plugin

    def __init__(self, **options: Any) -> None:
        super().__init__(LimberAccelerator(), process_group_backend=NAME, **options)

    def determine_ddp_device_ids(self) -> None:
        return None
