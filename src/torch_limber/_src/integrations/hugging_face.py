"""Hugging Face's libraries take this device for the accelerator, even in code that never asked for it."""

import importlib
import os
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
from torch.compiler import is_compiling

from ..record.naming import NAME
from ..replay import standalone
from ..torch_internals import patches, patching


class _File:
    """An open safetensors file whose tensors arrive on a device."""

    def __init__(self, file: Any, device: torch.device) -> None:
        self._file, self._device = file, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_File":
        return _File(self._file.__enter__(), self._device)

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._file.__exit__(*error)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self._device) for name, tensor in self._file.get_tensors().items()}


def _open_anywhere(
    safe_open: Callable[..., Any], filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    """PEFT loads adapters onto the accelerator, and safetensors knows only a fixed list of devices."""
    if str(device).partition(":")[0] != NAME:
        return safe_open(filename, framework, device, **options)
    return _File(safe_open(filename, framework, "cpu", **options), torch.device(device))


def _agree_on_a_device(post_init: Callable[[Any], None], arguments: Any) -> None:
    """Trainer takes CUDA, or else what a variable names. Accelerate, which moves its model, has another order."""
    post_init(arguments)
    state = getattr(arguments, "distributed_state", None)
    if state is not None and state.device.type == NAME:
        if arguments.device.type == "cuda":
            vars(arguments).update(_setup_devices=state.device, _n_gpu=0)
        state.device = arguments.device


def _has_bf16(usual: Callable[[], bool]) -> bool:
    return NAME in os.environ.get("ACCELERATE_TORCH_DEVICE", "") or usual()


def _without_kernels(kernelize: Callable[..., Any], model: Any, *, device: Any = None, **options: Any) -> Any:
    """`kernels` refuses a device that it does not know. With no mapping, it gives each layer its own code back."""
    if device != NAME:
        return kernelize(model, device=device, **options)
    with importlib.import_module("kernels").use_kernel_mapping({}, inherit_mapping=False):
        return kernelize(model, device="cpu", **options)


def _is_capturing(usual: Callable[[], bool]) -> bool:
    """A model looks at its masks for a shortcut, unless it is told that values cannot be read, as in a CUDA graph."""
    return (not is_compiling() and standalone.current() is not None) or usual()


def register() -> None:
    around = patching.around
    patching.apply(patches.SAFETENSORS, safe_open=around(_open_anywhere))
    patching.apply(
        patches.TRAINER, __post_init__=around(_agree_on_a_device), is_torch_bf16_gpu_available=around(_has_bf16)
    )
    patching.apply(patches.TRANSFORMERS_KERNELS, _kernels_kernelize=around(_without_kernels))
    patching.apply(patches.TRANSFORMERS_CAPTURE, is_cuda_stream_capturing=lambda usual: lambda: _is_capturing(usual))
