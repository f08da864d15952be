"""The ways to run a workload. Each imports its own library, so that a process holds no other's."""

import resource
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from .workloads import WORKLOADS, Workload
from .workloads.base import Step


class Eager:
    """PyTorch as it is. The other back ends say how they differ."""

    #: The variable that names the folder in which compiled programs are kept between runs.
    cache_variable: ClassVar[str | None] = None
    workloads: ClassVar[tuple[str, ...]] = tuple(WORKLOADS)

    def __init__(self, hardware: str) -> None:
        self.hardware = self.device = hardware

    def wrap(self, step: Step) -> Step:
        return step

    def stepper(self, workload: Workload) -> Callable[..., Any]:
        """A function from a batch on the host to a scalar on the device."""
        step = workload.to(self.device).stepper(self.wrap)
        return lambda *batch: step(*(tensor.to(self.device) for tensor in batch))

    def compiles(self) -> int:
        return 0

    def start_steady_part(self) -> None:
        """Marks where `split` starts to count."""

    def split(self) -> dict[str, float]:
        """Where the time has gone, if the back end can tell."""
        return {}

    def peak_bytes(self) -> int:
        """The peak of the whole process on a CPU, and of the allocator on a GPU."""
        if self.hardware != "cpu":
            return self.peak_gpu_bytes()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def peak_gpu_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()


class _OnJax(Eager):
    def peak_gpu_bytes(self) -> int:
        import jax

        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


class Limber(_OnJax):
    cache_variable = "LIMBER_CACHE_DIR"

    def __init__(self, hardware: str) -> None:
        import torch_limber

        self.hardware, self.device = hardware, "limber"
        self._limber, self._earlier_compiles = torch_limber, 0

    def compiles(self) -> int:
        return self._earlier_compiles + self._limber.metrics().compiles

    def start_steady_part(self) -> None:
        self._earlier_compiles = self.compiles()
        self._limber.reset_metrics()

    def split(self) -> dict[str, float]:
        explanation, metrics = self._limber.explain(), self._limber.metrics()
        counts = {"size reads": metrics.size_reads, "fallbacks": sum(metrics.fallbacks.values())}
        counts |= {"compiles": metrics.compiles, "value reads": metrics.value_reads}
        return {**explanation.seconds, "padding waste": explanation.padding_waste, **counts}


class LimberCompiled(Limber):
    """The same step under `torch.compile` as Inductor gets."""

    def wrap(self, step: Step) -> Step:
        return torch.compile(step)


class Inductor(Eager):
    cache_variable = "TORCHINDUCTOR_CACHE_DIR"

    def wrap(self, step: Step) -> Step:
        return torch.compile(step)

    def compiles(self) -> int:
        from torch._dynamo.utils import counters

        return counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_bypass"]


class TorchXla(Eager):
    cache_variable = "XLA_PERSISTENT_CACHE_PATH"

    def __init__(self, hardware: str) -> None:
        import torch_xla

        self.hardware, self.device, self._xla = hardware, torch_xla.device(), torch_xla

    def wrap(self, step: Step) -> Step:
        def marked(*inputs: Any) -> Any:
            result = step(*inputs)
            self._xla.sync()
            return result

        return marked

    def compiles(self) -> int:
        from torch_xla.debug.metrics import counter_value

        return counter_value("UncachedCompile") or 0

    def peak_gpu_bytes(self) -> int:
        from torch_xla.core.xla_model import get_memory_info

        return get_memory_info(self.device)["peak_bytes_used"]


class JaxByHand(_OnJax):
    cache_variable = "JAX_COMPILATION_CACHE_DIR"
    workloads: ClassVar[tuple[str, ...]] = ("filtered_mlp", "moe", "static_gpt")

    def loss(self, workload: Workload) -> Callable[..., Any] | None:
        """What takes the place of the loss that is written by hand."""
        return None

    def stepper(self, workload: Workload) -> Callable[..., Any]:
        import jax

        from . import by_hand

        step, self._events = by_hand.stepper(workload, self.loss(workload)), []
        jax.monitoring.register_event_listener(lambda event, **_: self._events.append(event))
        return step

    def compiles(self) -> int:
        return sum(event.endswith("cache_misses") for event in self._events)


class Converted(JaxByHand):
    """The same step, with the PyTorch model for its loss. Each expert of "moe" would run on every token."""

    workloads = ("filtered_mlp", "static_gpt")

    def loss(self, workload: Workload) -> Callable[..., Any]:
        import torch_limber

        return torch_limber.to_jax(lambda weights, *batch: torch.func.functional_call(workload, weights, batch))


BACKENDS: dict[str, type[Eager]] = {
    "eager": Eager,
    "limber": Limber,
    "limber+compile": LimberCompiled,
    "inductor": Inductor,
    "torch_xla": TorchXla,
    "jax": JaxByHand,
    "to_jax": Converted,
}
