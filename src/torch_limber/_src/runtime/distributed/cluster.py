"""Joins this process's JAX to those of the other ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend
import numpy as np
import torch.distributed as dist
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from ... import caches
from ...xla import backend
from .. import compiler, memory, pending
from ..cache import executables


def is_joined() -> bool:
    return jax.distributed.is_initialized()


def own_address(store: dist.Store) -> str:
    """This machine's address on the route to rank 0. Nothing is sent."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    toward = store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, target = min(socket.getaddrinfo(toward, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def start_coordinator(host: str, size: int, seconds: float) -> str:
    """Starts the service that JAX's processes find each other by, and returns the invitation that `join` takes."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("coordinator.py")), host, str(size), str(seconds)]
    reader, writer = os.pipe()
    with open(reader) as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": writer, "stderr": subprocess.DEVNULL}
        # In a session of its own, so that a signal to rank 0's process group does not take it from the others.
        _children.append(subprocess.Popen(command, start_new_session=True, **streams))
        os.close(writer)
        invitation = output.readline()
    if not invitation:
        raise RuntimeError(f"limber could not start JAX's coordination service. To see why, run: {' '.join(command)}")
    return invitation


_children: list[subprocess.Popen[bytes]] = []


def join(invitation: str, host: str, index: int, size: int, seconds: float) -> None:
    """What `jax.distributed.initialize` does, but with an address for gloo, and with no service in process 0."""
    address, coordinator, lifeline = invitation.split()
    socket.create_connection((coordinator, int(lifeline)), seconds).detach()  # open until this process ends
    with pending.lock:
        _stop_backend()
        client = _jax.get_distributed_runtime_client(address, index, init_timeout=max(int(seconds), 1))
        client.connect()
        state = distributed.global_state
        state.client, state.coordinator_address, state.process_id, state.num_processes = client, address, index, size
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        place = {"interface": interface} if interface else {"hostname": host}
        jax.extend.backend.register_backend_factory(
            "cpu",
            lambda: xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, **place)),
            fail_quietly=False,
        )
        backend.device()


def _stop_backend() -> None:
    """A back end that has started cannot learn of other processes, so tensors wait on the host while it restarts."""
    if not xla_bridge.backends_are_initialized():
        return
    pending.sync()
    compiler.drain()
    for value in memory.values():
        value.data = np.array(backend.get(value.data))
    caches.clear()
    backend.device.cache_clear()
    executables.environment.cache_clear()
    jax.extend.backend.clear_backends()
