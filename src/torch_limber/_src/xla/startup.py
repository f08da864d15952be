"""What has to be settled before JAX starts: which of the host's accelerators is this process's, and its memory."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax._src import hardware_utils, xla_bridge

#: How a TPU host's chips are arranged, by their number.
_CHIP_BOUNDS = {1: "1,1,1", 4: "2,2,1", 8: "4,2,1"}
_FIRST_TPU_PORT = 8476
_MEMORY_SETTINGS = {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"}

#: The index that `set_device` has picked.
chosen: int | None = None


def index() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if chosen is None else chosen


def allocate_on_demand() -> None:
    """JAX would take three quarters of a GPU at once, and leave little for `torch.cuda` or another process."""
    if not _MEMORY_SETTINGS & os.environ.keys():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def start() -> jax.Device:
    """Starts JAX, unless the user's own code has, and gives this process's device."""
    is_narrowed = not xla_bridge.backends_are_initialized() and _hide_other_devices()
    with _all_of_the_memory():
        devices = jax.local_devices()
    if index() < len(devices):
        return devices[index()]
    if chosen is not None and not (is_narrowed and devices[0].platform != "cpu"):
        raise RuntimeError(f"there is no device limber:{chosen}: JAX has only {', '.join(map(str, devices))}")
    return devices[0]


@contextlib.contextmanager
def _all_of_the_memory() -> Iterator[None]:
    """Where memory is taken on demand, JAX would still stop at three quarters. Other processes are not told."""
    with contextlib.ExitStack() as stack:
        if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false" and not _MEMORY_SETTINGS & os.environ.keys():
            os.environ["XLA_CLIENT_MEM_FRACTION"] = "1"
            stack.callback(os.environ.pop, "XLA_CLIENT_MEM_FRACTION")
        yield


def _hide_other_devices() -> bool:
    """Else each process would open them all. What the user has set stays."""
    if _has_tpu():
        if chosen is None and "LOCAL_RANK" not in os.environ:
            return False
        os.environ.update(tpu_settings(os.environ, index(), _has_chiplets()) | dict(os.environ))
        return os.environ["TPU_VISIBLE_DEVICES" if _has_chiplets() else "TPU_VISIBLE_CHIPS"] == str(index())
    visible = jax.config.values["jax_cuda_visible_devices"]
    if visible == "all" and "," in os.environ.get("CUDA_VISIBLE_DEVICES", ","):
        jax.config.update("jax_cuda_visible_devices", visible := str(index()))
    return visible == str(index())


def _has_tpu() -> bool:
    is_named = "TPU_ACCELERATOR_TYPE" in os.environ or "TPU_CHIPS_PER_HOST_BOUNDS" in os.environ
    return is_named or hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def _has_chiplets() -> bool:
    """A TPU v7 is two devices, which lie along a fourth axis."""
    version = hardware_utils.num_available_tpu_chips_and_device_id()[1]
    return "tpu7" in f"{getattr(version, 'name', '')} {os.environ.get('TPU_ACCELERATOR_TYPE')}"


def tpu_settings(environment: Mapping[str, str], chip: int, has_chiplets: bool) -> dict[str, str]:
    """libtpu's variables for one process on each device, from those of torchrun and of the TPU host."""
    local = int(environment.get("LOCAL_WORLD_SIZE", 1))
    hosts = int(environment.get("WORLD_SIZE", local)) // local
    names = environment.get("TPU_WORKER_HOSTNAMES", "").split(",") if hosts > 1 else ["localhost"]
    host = int(environment.get("TPU_WORKER_ID", environment.get("GROUP_RANK", 0))) if hosts > 1 else 0
    ports = range(_FIRST_TPU_PORT, _FIRST_TPU_PORT + local)
    one, visible = ("1,1,1,1", "TPU_VISIBLE_DEVICES") if has_chiplets else ("1,1,1", "TPU_VISIBLE_CHIPS")
    own = {visible: str(chip), "TPU_CHIPS_PER_PROCESS_BOUNDS": one, "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    if local * hosts == 1:
        return own | {"TPU_PROCESS_BOUNDS": one}
    if len(names) != hosts and "TPU_PROCESS_ADDRESSES" not in environment:
        raise RuntimeError(f"limber needs the TPU's {hosts} hosts, in order, in TPU_WORKER_HOSTNAMES")
    bounds = environment.get("TPU_PROCESS_BOUNDS")
    return own | {
        "TPU_PROCESS_BOUNDS": bounds
        or _process_bounds(environment, local >> has_chiplets, hosts) + ",2" * has_chiplets,
        "TPU_PROCESS_ADDRESSES": ",".join(f"{name}:{port}" for name in names for port in ports),
        "TPU_PROCESS_PORT": str(_FIRST_TPU_PORT + chip),
        "CLOUD_TPU_TASK_ID": str(host * local + chip),
    }


def _process_bounds(environment: Mapping[str, str], local: int, hosts: int) -> str:
    of_chips = _bounds(environment.get("TPU_CHIPS_PER_HOST_BOUNDS") or _CHIP_BOUNDS.get(local, "1,1,1"))
    of_hosts = _bounds(environment.get("TPU_HOST_BOUNDS", "1,1,1") if hosts > 1 else "1,1,1")
    if (math.prod(of_chips), math.prod(of_hosts)) != (local, hosts):
        raise RuntimeError(
            f"limber cannot use {local} chips on each of {hosts} TPU hosts. Start a process for each device, and set "
            "TPU_CHIPS_PER_HOST_BOUNDS and TPU_HOST_BOUNDS to the slice's, or set TPU_PROCESS_BOUNDS yourself."
        )
    return ",".join(str(a * b) for a, b in zip(of_chips, of_hosts, strict=True))


def _bounds(text: str) -> Sequence[int]:
    return [int(length) for length in text.split(",")]
