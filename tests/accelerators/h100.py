"""Compiles for an H100 with no GPU, through JAX's CUDA plug-in. Nothing is autotuned, and nothing runs."""

import dataclasses
import functools
import math
import re
import time

import jax
from jax.experimental import topologies
from jaxlib import _jax

from torch_limber._src.xla import backend
from torch_limber._src.xla.accelerators import Cuda
from torch_limber._src.xla.lowering import Lowering

#: The card's figures, as XLA lists them.
_DEVICE = {
    **{"core_count": 132, "fpus_per_core": 128, "clock_rate_ghz": 1.98, "threads_per_warp": 32},
    **{"device_memory_size": 84942979072, "memory_bandwidth": 3352320000000, "l2_cache_size": 50 << 20},
    **{"threads_per_block_limit": 1024, "threads_per_core_limit": 2048},
    **{f"thread_dim_limit_{axis}": most for axis, most in zip("xyz", (1024, 1024, 64))},
    **{f"block_dim_limit_{axis}": most for axis, most in zip("xyz", (2**31 - 1, 65535, 65535))},
    **{"shared_memory_per_block": 48 << 10, "shared_memory_per_block_optin": 227 << 10},
    **{"shared_memory_per_core": 228 << 10, "registers_per_core_limit": 65536, "registers_per_block_limit": 65536},
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'),
    **{"dnn_version": '"9.19.0"', "cub_version": '"3.1.2"'},
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_KERNELS = {"fusion", "custom-call", "while", "conditional", "sort", "copy", "scatter"}
_INSTRUCTION = re.compile(r"(%[\w.-]+) = (.*?) ([a-z-]+)\(([^)]*)\)")
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@functools.cache
def _place():
    jax.devices()  # which loads the plug-in
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    card = 'platform_name: "CUDA" dnn_version_info { major: 9 minor: 19 } device_description_str: "NVIDIA H100"'
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=f"gpu_device_info {{ {fields} }} {card}", topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def placed(arrays):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_place()), arrays)


@dataclasses.dataclass
class Cost:
    kernels: int = 0
    #: Before optimisation, with a loop's body counted once and nothing for cuDNN's attention.
    flops: float = 0
    #: In bytes.
    moved: float = 0
    scratch: int = 0
    seconds: float = 0
    #: Those whose number of turns only the device knows, each of which blocks the host.
    loops: tuple = ()

    def __add__(self, other):
        total = Cost(*(a + b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(other))))
        return dataclasses.replace(total, scratch=max(self.scratch, other.scratch))


def _kernels(text):
    """For each kernel outside loops, the bytes of its operands and results."""
    sizes, found = {}, []
    for name, result, kind, operands in _INSTRUCTION.findall(text.partition("\nENTRY")[2]):
        arrays = [(int(bits or 8), re.findall(r"\d+", axes)) for bits, axes in _ARRAY.findall(result)]
        sizes[name] = [bits // 8 * math.prod(map(int, axes)) for bits, axes in arrays]
        if kind in _KERNELS:
            written = sizes[name][:-1] if kind == "custom-call" and len(arrays) > 1 else sizes[name]  # but its scratch
            found.append(sum(written) + sum(sum(sizes.get(x, ())) for x in re.findall(r"%[\w.-]+", operands)))
    return found


def cost_of(lowered):
    start = time.perf_counter()
    compiled = lowered.compile(Cuda().compile_options())
    seconds, text = time.perf_counter() - start, compiled.as_text()
    loops = [line for line in text.splitlines() if " while(" in line and "known_trip_count" not in line]
    names = [name[1] if (name := re.search(r'op_name="(?:jit\(\w+\)/)?([^"]*)', line)) else "a loop" for line in loops]
    analysis = _jax.hlo_module_cost_analysis(jax.devices()[0].client, lowered.compiler_ir("hlo").as_hlo_module())
    kernels, scratch = _kernels(text), compiled.memory_analysis().temp_size_in_bytes
    return Cost(len(kernels), analysis.get("flops", 0), sum(kernels), scratch, seconds, tuple(names))


def cost_of_plan(plan):
    with backend.tracing(Cuda()):
        lowering = Lowering(plan)
        lowering.leaves = dict(zip(lowering.leaves, placed(list(lowering.leaves.values()))))
        with jax.default_device(None if lowering.leaves else next(iter(_place().device_set))):
            return cost_of(lowering.lower())
