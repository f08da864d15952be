"""What only some releases of PyTorch have. Each call is done, or refused, as the installed one does on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from opinfo.comparing import outcome
from sampling import long_unless
from support import DEV, assert_like_cpu, noise


def _area(**options):
    return lambda x: F.interpolate(x, mode="inter-area", **options)


def _spd(x):
    return x @ x.mH + torch.eye(x.shape[-2], device=x.device)


CALLS = {
    "polar": lambda x: [*torch.linalg.polar(x.mT)],
    "complex polar": lambda x: [*torch.linalg.polar(torch.complex(x, x.cos()).mT)],
    "polar of a wide matrix": lambda x: torch.linalg.polar(x),
    "polar of integers": lambda x: torch.linalg.polar(x.mT.long()),
    "square root": lambda x: torch.linalg.matrix_sqrth(_spd(x).tril()),
    "square root of a negative matrix": lambda x: torch.linalg.matrix_sqrth(-_spd(x)),
    "tricubic": lambda x: F.grid_sample(x[None], x[None, ..., :3], "bicubic", "reflection", False),
    "group norm of no channels": lambda x: torch.group_norm(x[:, :0], 1),
    "group norm of no places": lambda x: torch.group_norm(x[:, :, :0], 1),
    "area, smaller": lambda x: [_area(size=size)(x) for size in ((3, 4), (1, 1), (7, 3), (7, 9))],
    "area, larger": lambda x: [_area(size=size)(x) for size in ((10, 13), (14, 18), (3, 20), (9, 4), (7, 10))],
    "area, by a factor": lambda x: [_area(scale_factor=factor)(x) for factor in (0.5, 0.37, 1.05, (1.7, 0.6), 2.0)],
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=long_unless(name != "tricubic")) for name in CALLS])
def test_a_call_is_done_or_refused_as_on_the_cpu(name, poison):
    x = noise(2, 3, 7, 9)
    if isinstance(refusal := outcome(CALLS[name], x), type):
        assert outcome(CALLS[name], x.to(DEV)) is refusal
    else:
        assert_like_cpu(CALLS[name], x, grad=name.startswith(("polar", "tricubic")), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_frexp_takes_a_denormal_apart(dtype):
    info = torch.finfo(dtype)
    numbers = [info.tiny * info.eps, -info.tiny / 4, info.tiny * 0.75, info.tiny, 0, -3, torch.inf, torch.nan]
    assert_like_cpu(torch.frexp, torch.tensor(numbers, dtype=dtype), rtol=0, atol=0)
