"""Compiles for the device, unless the disk has the executable already."""

import contextlib
import functools
import os
import platform
from pathlib import Path
from typing import Any

import jax
import jaxlib
import jaxlib.lapack
import numpy as np
from jaxlib import xla_client

from ...xla import backend
from ...xla.lowering import Lowering
from ...xla.plan import Plan
from ...xla.program import Executable, Interface
from ...xla.target import Options
from . import disk


@functools.cache
def environment() -> str:
    """All that machine code depends on, apart from the program."""
    device, cpu = backend.device(), Path("/proc/cpuinfo")
    features = (
        {line for line in cpu.read_text().splitlines() if line.startswith(("flags", "Features"))}
        if cpu.exists()
        else ()
    )
    software = jax.__version__, jaxlib.__version__, device.client.platform_version
    flags = os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")
    hardware = device.platform, device.device_kind, platform.machine(), os.cpu_count(), sorted(features)
    return repr((software, flags, hardware))


def load(name: str) -> Executable | None:
    code = disk.load(name)
    if code is None:
        return None
    if b"lapack_" in code:  # lowering binds LAPACK's functions, and without that a call to one is a segfault
        jaxlib.lapack.prepare_lapack_call("getrf_ffi", np.float32)
    device, options = backend.device(), xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))  # it may be another rank's
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return device.client.deserialize_executable(code, xla_client.DeviceList((device,)), options)
    return None


def build(plan: Plan, has_barriers_apart: bool = False) -> tuple[Executable, Interface, bool]:
    """Also tells whether it had to be compiled."""
    lowering, target = Lowering(plan), backend.target()
    options = target.compile_options(plan)
    with backend.tracing():
        lowered = lowering.lower(has_barriers_apart=has_barriers_apart)
        name = disk.digest(environment(), repr(options), text := lowered.as_text())
        with disk.claim(name):
            executable = load(name)
            if was_compiled := executable is None:
                executable = _compile_and_store(name, lowered, options)
    if was_compiled and not plan.is_draft:
        target.compiled(plan.grouping.graph.node_count)
    is_in_doubt = "optimization_barrier" in text and not has_barriers_apart
    if is_in_doubt and target.needs_barriers_apart(lambda: executable.hlo_modules()[0].to_string()):
        return build(plan, has_barriers_apart=True)
    leaves = [(leaf, array.shape) for leaf, array in lowering.leaves.items()]
    sizes = executable.get_compiled_memory_stats()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    footprint = held + sizes.temp_size_in_bytes
    interface = Interface(name, leaves, lowering.donations, lowering.checks, footprint, text.count("\n"))
    return executable, interface, was_compiled


def _compile_and_store(name: str, lowered: jax.stages.Lowered, options: Options) -> xla_client.LoadedExecutable:
    executable = _compile(lowered, options)
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # one that calls back into Python cannot be stored
        disk.store(name, backend.device().client.serialize_executable(executable))
    return executable


def _compile(lowered: jax.stages.Lowered, options: Options) -> Any:
    """The options only tune speed, and XLA retires them from one release to the next."""
    try:
        return lowered.compile(options).runtime_executable()  # type: ignore[arg-type]
    except jax.errors.JaxRuntimeError as error:
        known = {name: value for name, value in options.items() if name not in str(error)}
        if known == options:
            raise
        return _compile(lowered, known)
