"""JAX's coordination service, as a script that runs in a process of its own.

A JAX process aborts when it loses the service, so the service must not die with rank 0. Each rank holds a connection
to this process open, and sends nothing on it; when the last one closes, the process ends.
"""

import contextlib
import os
import socket
import sys

from jaxlib import _jax


def serve(host: str, size: int, seconds: float) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    lifeline = socket.create_server((host, 0), family=family, backlog=size)
    with socket.create_server((host, 0), family=family) as spare:
        port = spare.getsockname()[1]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    # Unless it is recoverable, the service answers one rank's death by aborting all the others.
    _service = _jax.get_distributed_runtime_service(address, size, recoverable=True)
    print(address, host, lifeline.getsockname()[1], flush=True)
    ranks: list[socket.socket] = []
    lifeline.settimeout(seconds)
    with contextlib.suppress(TimeoutError):
        while len(ranks) < size:
            ranks.append(lifeline.accept()[0])
    for rank in ranks:
        rank.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with contextlib.suppress(OSError):
            rank.recv(1)
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
