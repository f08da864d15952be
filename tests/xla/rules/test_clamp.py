"""A bound that the dtype cannot hold is refused, wrapped or ignored, as the installed PyTorch's CPU does it."""

import pytest
import torch
import torch.nn.functional as F
from support import DEV, to_host

FORMS = [
    lambda x, n: x.clamp(max=n),
    lambda x, n: x.clip(min=n),
    lambda x, n: x.clamp(n, 50),
    lambda x, n: x.clamp_max(n),
    lambda x, n: x.clone().clamp_min_(n),
    lambda x, n: torch.clamp(x, 5, n, out=torch.empty_like(x)),
    lambda x, n: F.hardtanh(x, *sorted([5, n])),
    lambda x, n: F.hardtanh(x, *sorted([5.0, float(n)])),
    lambda x, n: torch._foreach_clamp_max([x, x + 1], n),
    lambda x, n: torch._foreach_maximum([x, x + 1], [n, 7]),
    lambda x, n: x.clamp(max=torch.tensor(n)),
]


def outcomes(forms, x, bound):
    found = []
    for form in forms:
        try:
            found.append(form(x, bound))
        except RuntimeError:
            found.append(None)
    return to_host(found)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.uint8, 256), (torch.int8, 200), (torch.int32, 1 << 40)])
def test_a_bound_beyond_the_dtype(dtype, bound):
    x = torch.tensor([1, 100], dtype=dtype)
    for n in (bound, bound + 1, bound + 2, -1, -2, -bound):  # the first is a constant, and later ones are arguments
        torch.testing.assert_close(outcomes(FORMS, x.to(DEV), n), outcomes(FORMS, x, n))


def test_a_count_as_a_bound_beyond_the_dtype():
    def clamped(device):
        x = torch.arange(300, device=device)
        return outcomes(FORMS[:2], x.byte(), x[x > 9].shape[0])

    torch.testing.assert_close(clamped(DEV), clamped("cpu"))
