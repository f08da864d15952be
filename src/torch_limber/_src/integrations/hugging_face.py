"""Hugging Face's libraries take this device for the accelerator, even in code that never asked for it."""

import os
import sys
from types import TracebackType
from typing import Any

import torch
from torch.compiler import is_compiling

from ..record.naming import NAME
from ..record.traces import standalone
from ..torch_internals.imports import when_imported

_HAS_BF16 = "is_torch_bf16_gpu_available"
_IS_CAPTURING = "is_cuda_stream_capturing"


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


def _serve_safetensors() -> None:
    """PEFT loads adapters onto the accelerator, and safetensors knows only a fixed list of devices."""
    module: Any = sys.modules["safetensors.torch"]
    safe_open = module.safe_open

    def open_anywhere(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != NAME:
            return safe_open(filename, framework, device, **options)
        return _File(safe_open(filename, framework, "cpu", **options), torch.device(device))

    module.safe_open = open_anywhere


def _serve_trainer() -> None:
    """Trainer uses this device only if a variable says so, but Accelerate, which moves its model, does regardless."""
    module: Any = sys.modules["transformers.training_args"]
    post_init, has_bf16 = module.TrainingArguments.__post_init__, getattr(module, _HAS_BF16, bool)

    def agree_on_a_device(self: Any) -> None:
        post_init(self)
        state = getattr(self, "distributed_state", None)
        if state is not None and state.device.type == NAME:
            state.device = self.device

    module.TrainingArguments.__post_init__ = agree_on_a_device
    setattr(module, _HAS_BF16, lambda: NAME in os.environ.get("ACCELERATE_TORCH_DEVICE", "") or has_bf16())


def _serve_to_jax() -> None:
    """A model looks at its masks for a shortcut, unless it is told that values cannot be read, as in a CUDA graph."""
    module = sys.modules["transformers.utils.import_utils"]
    is_capturing = getattr(module, _IS_CAPTURING, bool)
    setattr(module, _IS_CAPTURING, lambda: (not is_compiling() and standalone.current() is not None) or is_capturing())


def register() -> None:
    when_imported("transformers.utils.import_utils", _serve_to_jax)
    when_imported("transformers.training_args", _serve_trainer)
    when_imported("safetensors.torch", _serve_safetensors)
