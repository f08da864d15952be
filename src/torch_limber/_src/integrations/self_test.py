"""`python -m torch_limber --self-test`: small programs on the device beside the CPU, and a report to send us."""

import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..record.naming import NAME
from ..runtime.report import metrics

#: Takes a device's name, and gives results that every device should agree on.
Trial: TypeAlias = Callable[[str], Sequence[Tensor]]


def _noise(device: str, *sizes: int) -> Tensor:
    return torch.randn(sizes).to(device).requires_grad_()


def _with_gradients(result: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [result, *torch.autograd.grad(result.sin().sum(), inputs)]


def products(device: str) -> list[Tensor]:
    a, b = _noise(device, 64, 256), _noise(device, 256, 48)
    return _with_gradients(a @ b, a, b)


def convolution(device: str) -> list[Tensor]:
    x, weight = _noise(device, 4, 3, 20, 20), _noise(device, 8, 3, 3, 3)
    return _with_gradients(F.max_pool2d(F.conv2d(x, weight, padding=1), 2), x, weight)


def bfloat16(device: str) -> list[Tensor]:
    x = torch.randint(-2, 3, (2, 4, 8, 8)).to(device, torch.bfloat16)
    return [x @ x, F.conv2d(x, x[:, :, :2, :2])]


def masks(device: str) -> list[Tensor]:
    x = _noise(device, 500, 16)
    return _with_gradients(x[x[:, 0] > 0].softmax(0), x)


def ordering(device: str) -> list[Tensor]:
    x = torch.randn(3, 2000).index_fill(1, torch.tensor([7]), torch.nan).to(device)
    return [*x.topk(8), *x.topk(8, largest=False), *x.sort(stable=True), x[x > 0].long().unique()]


def wide_numbers(device: str) -> list[Tensor]:
    whole, real = torch.randint(1 << 50, (99,)).to(device), torch.randn(99, dtype=torch.float64).to(device)
    return [whole.cumsum(0) % 1000, real.exp().sum()]


def linear_algebra(device: str) -> list[Tensor]:
    x = torch.randn(12, 12).to(device)
    matrix = x @ x.T + 12 * torch.eye(12, device=device)
    return [torch.linalg.cholesky(matrix), torch.linalg.solve(matrix, x), torch.linalg.eigvalsh(matrix)]


def long_attention(device: str) -> list[Tensor]:
    q, k, v = (_noise(device, 1, 2, 1500, 64) for _ in range(3))
    return _with_gradients(F.scaled_dot_product_attention(q, k, v, is_causal=True), q, k, v)


def growing_cache(device: str) -> list[Tensor]:
    cache, seen = torch.zeros(2, 4, 2, 256, device=device), []
    for _ in range(20):
        cache = torch.cat([cache, torch.randn(2, 4, 1, 256).to(device)], 2)
        seen.append(cache[1, 2, -2:, :4].cpu())
    return seen


def training(device: str) -> list[Tensor]:
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True).to(device)
    optimizer, losses = torch.optim.SGD(layer.parameters(), 0.05, momentum=0.9), []
    for length in (9, 14, 11, 16, 12, 10):
        optimizer.zero_grad()
        loss = layer(torch.randn(4, length, 32).to(device)).sin().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().cpu())
    return losses


def late_error(device: str) -> list[Tensor]:
    x = torch.arange(6.0, device=device)
    try:
        x[torch.tensor([9]).to(device)].cpu()
    except IndexError:
        return [x + 1]
    raise AssertionError("an index out of range went unnoticed")


TRIALS: Sequence[Trial] = (
    *(products, convolution, bfloat16, masks, ordering, wide_numbers, linear_algebra),
    *(long_attention, growing_cache, training, late_error),
)


def _fault(trial: Trial) -> str | None:
    def results(device: str) -> list[Tensor]:
        torch.manual_seed(0)
        return [result.detach().cpu() for result in trial(device)]

    try:
        with torch.backends.flags(fp32_precision="ieee"):
            torch.testing.assert_close(results(NAME), results("cpu"), rtol=1e-3, atol=1e-3, equal_nan=True)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return None


def report(trials: Sequence[Trial]) -> bool:
    """Prints a line for each trial as it ends, so that a crash shows where it was. True if all passed."""
    print(f"\n{'trial':16}{'seconds':>8}{'compiles':>10}{'uploaded':>12}{'downloaded':>12}  result")
    failed = 0
    for trial in trials:
        print(f"{trial.__name__:16}", end="", flush=True)
        start, before = time.perf_counter(), metrics()
        fault = _fault(trial)
        seconds, after = time.perf_counter() - start, metrics()
        up, down = after.uploaded_bytes - before.uploaded_bytes, after.downloaded_bytes - before.downloaded_bytes
        print(f"{seconds:8.1f}{after.compiles - before.compiles:10}{up:12,}{down:12,}  {fault or 'ok'}", flush=True)
        failed += fault is not None
    print(f"\n{len(trials) - failed} of {len(trials)} passed. Please send us all of this output.")
    return not failed
