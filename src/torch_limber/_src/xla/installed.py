"""What the installed PyTorch's CPU does where releases differ. Each is found out by one small call, at import."""

import torch


def _on_cpu(number: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.tensor(number, dtype=dtype, device="cpu")


#: Whether a bound of `clamp` beyond an integer dtype is no bound. Until 2.14 it is refused, or wrapped if unsigned.
BOUNDS_SATURATE = _on_cpu(0, torch.uint8).clamp(min=-1).item() == 0
#: Whether the angle of `-0.0` is pi.
ANGLE_FOLLOWS_THE_SIGN_BIT = _on_cpu(-0.0).angle().item() != 0
#: Whether a denormal goes to the nearest `float8_e8m0fnu`. Otherwise any above the least goes up.
BARE_EXPONENTS_ARE_NEAREST = _on_cpu(1.25 * 2.0**-127).to(torch.float8_e8m0fnu).view(torch.uint8).item() == 0
