"""Times what the host spends on one call, beside eager PyTorch on tensors so small that it spends no more than that.

The calls are those that Transformers', timm's and torchvision's models make most often. Nothing is compiled or run:
each batch of calls is recorded on a tape that is then thrown away.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from tabulate import tabulate

from torch_limber._src.runtime import pending
from torch_limber._src.threads import context

WIDTH = 16
CALLS: dict[str, Callable[[SimpleNamespace], object]] = {
    "x + y": lambda t: t.x + t.y,
    "x - y": lambda t: t.x - t.y,
    "x * y": lambda t: t.x * t.y,
    "x * 0.5": lambda t: t.x * 0.5,
    "x / y": lambda t: t.x / t.y,
    "-x": lambda t: -t.x,
    "x > 0": lambda t: t.x > 0,
    "add_": lambda t: t.scratch.add_(t.y),
    "pow": lambda t: t.x.pow(2),
    "rsqrt": lambda t: torch.rsqrt(t.x),
    "sigmoid": lambda t: t.x.sigmoid(),
    "clamp": lambda t: t.x.clamp(min=0),
    "relu": lambda t: F.relu(t.x),
    "gelu": lambda t: F.gelu(t.x),
    "silu": lambda t: F.silu(t.x),
    "where": lambda t: torch.where(t.mask, t.x, t.y),
    "masked_fill": lambda t: t.x.masked_fill(t.mask, 0),
    "to(dtype)": lambda t: t.x.to(torch.float64),
    "clone": lambda t: t.x.clone(),
    "mean": lambda t: t.x.mean(-1, keepdim=True),
    "sum": lambda t: t.x.sum(),
    "softmax": lambda t: t.x.softmax(-1),
    "cat": lambda t: torch.cat([t.x, t.y], -1),
    "stack": lambda t: torch.stack([t.x, t.y]),
    "view": lambda t: t.x.view(-1, 2, WIDTH // 2),
    "reshape": lambda t: t.heads.reshape(1, -1, WIDTH),
    "transpose": lambda t: t.x.transpose(0, 1),
    "permute": lambda t: t.heads.permute(0, 2, 1, 3),
    "unsqueeze": lambda t: t.x.unsqueeze(1),
    "expand": lambda t: t.x.expand(2, -1, -1),
    "x[..., :8]": lambda t: t.x[..., :8],
    "x[rows]": lambda t: t.weight[t.rows],
    "linear": lambda t: F.linear(t.x, t.weight, t.bias),
    "x @ w": lambda t: t.heads @ t.square,
    "embedding": lambda t: F.embedding(t.rows, t.weight),
    "layer_norm": lambda t: F.layer_norm(t.x, (WIDTH,), t.bias, t.shift),
    "batch_norm": lambda t: F.batch_norm(t.x, t.mean, t.variance, t.bias, t.shift, training=True),
    "conv2d": lambda t: F.conv2d(t.images, t.kernel, padding=1),
    "dropout": lambda t: F.dropout(t.x, 0.1),
    "attention": lambda t: F.scaled_dot_product_attention(t.heads, t.heads, t.heads),
}
LENGTHS = ("known", "new", "symbolic")
_REPEATS = 40
_new_lengths = itertools.count(20)


def operands(device: str, rows: int, needs_grad: bool, is_symbolic: bool) -> SimpleNamespace:
    def made(*sizes: int) -> torch.Tensor:
        return torch.ones(sizes).to(device).requires_grad_(needs_grad)

    x = made(rows, WIDTH)
    x = x[torch.ones(rows, dtype=torch.bool).to(device)] if is_symbolic else x * 1
    return SimpleNamespace(
        **{"x": x, "y": x * 2, "scratch": x * 3, "mask": x > 0, "rows": x[:, 0].long()},
        **{"heads": x.view(1, -1, 2, WIDTH // 2).transpose(1, 2), "images": x.view(-1, 1, 4, 4)},
        **{"weight": made(WIDTH, WIDTH), "square": made(WIDTH // 2, WIDTH // 2), "kernel": made(1, 1, 3, 3)},
        **{"bias": made(WIDTH), "shift": made(WIDTH), "mean": made(WIDTH).detach(), "variance": made(WIDTH).detach()},
    )


def microseconds(call: Callable[[SimpleNamespace], object], device: str, needs_grad: bool, length: str) -> float:
    """The best of a few batches. A new length is met by one call only."""
    times = []
    for _ in range(6):
        context.pending = pending.Pending()
        if length == "new":
            batch = [operands(device, next(_new_lengths), needs_grad, False) for _ in range(3)]
        else:
            batch = [operands(device, 12, needs_grad, length == "symbolic")] * _REPEATS
        start = time.perf_counter()
        for given in batch:
            call(given)
        times.append((time.perf_counter() - start) / len(batch))
    return min(times) * 1e6


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--only", default="", help="time the calls whose name holds this text")
    only, rows = parser.parse_args(arguments).only, []
    torch.set_num_threads(1)
    sides = [("cpu", "known"), *(("limber", length) for length in LENGTHS)]
    for name, call in CALLS.items():
        if only in name:
            rows.append([name, *(microseconds(call, d, grad, length) for grad in (False, True) for d, length in sides)])
    rows.sort(key=lambda row: row[1] + row[5] - row[2] - row[6])
    rows.append(["geometric mean", *map(statistics.geometric_mean, list(zip(*rows))[1:])])
    headers = ["call", "eager", *LENGTHS, "with gradients: eager", *LENGTHS]
    print(f"Microseconds for one call, worst first\n\n{tabulate(rows, headers, 'pipe', floatfmt='.1f')}")


if __name__ == "__main__":
    main()
