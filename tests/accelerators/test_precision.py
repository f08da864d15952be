"""The precision that products and convolutions are lowered at."""

import re

import pytest
import torch
import torch.nn.functional as F
from accelerators import crossing
from support import DEV

ones = lambda *sizes, **options: torch.ones(sizes, device=DEV, **options)  # noqa: E731
CALLS = {
    "matmul": lambda **options: ones(3, 3, **options) @ ones(3, 3, **options),
    "linear": lambda **options: F.linear(ones(3, 3, **options), ones(3, 3, **options)),
    "attention": lambda **options: F.scaled_dot_product_attention(*[ones(1, 2, 3, 4, **options)] * 3),
    "conv": lambda **options: F.conv1d(ones(1, 2, 5, **options), ones(2, 2, 3, **options)),
}


@pytest.fixture(autouse=True)
def switches_restored():
    switches = [(backend, family) for backend in ("cuda", "mkldnn") for family in ("matmul", "conv", "rnn")]
    before = [torch._C._get_fp32_precision_getter(*switch) for switch in switches]
    with torch.backends.__allow_nonbracketed_mutation():
        yield
        torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
    for switch, value in zip(switches, before):
        if torch._C._get_fp32_precision_getter(*switch) != value:  # once set, it stops following the general ones
            torch._C._set_fp32_precision_setter(*switch, value)


def contractions(work):
    lines = "".join(crossing.text(plan, "cuda") for plan in crossing.plans_of(work)).splitlines()
    return [line for line in lines if re.search(r"stablehlo\.(dot_general|convolution)", line)]


def precisions(work):
    return [re.search("HIGHEST|HIGH|DEFAULT|$", line)[0] or "DEFAULT" for line in contractions(work)]


@pytest.mark.parametrize(
    ("switch", "call", "wanted"),
    [
        ("pass", "matmul", "HIGHEST"),
        ("torch.set_float32_matmul_precision('high')", "linear", "HIGH"),
        ("torch.set_float32_matmul_precision('medium')", "attention", "DEFAULT"),
        ("torch.backends.cuda.matmul.allow_tf32 = True", "matmul", "HIGH"),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", "matmul", "HIGH"),
        ("torch.backends.fp32_precision = 'tf32'", "matmul", "HIGH"),
        ("torch.backends.cudnn.allow_tf32 = True", "conv", "HIGH"),
        ("torch.backends.cudnn.allow_tf32 = False", "conv", "HIGHEST"),
        ("torch.backends.cudnn.conv.fp32_precision = 'ieee'", "conv", "HIGHEST"),
    ],
)
def test_each_switch_is_honoured(switch, call, wanted):
    exec(switch)
    assert set(precisions(CALLS[call])) == {wanted}


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile], ids=["recorded", "traced"])
def test_each_call_keeps_the_precision_that_it_was_recorded_under(wrap):
    def work():
        results, x = [], ones(3, 3)
        for setting in ("highest", "highest", "medium", "high", "highest"):
            torch.set_float32_matmul_precision(setting)
            results.append(square(x))
        return results

    square = wrap(lambda x: (x + 1) @ x)
    assert precisions(work) == ["HIGHEST", "HIGHEST", "DEFAULT", "HIGH", "HIGHEST"]


@pytest.mark.parametrize("call", CALLS)
def test_bfloat16_is_not_widened(call):
    lines = contractions(lambda: CALLS[call](dtype=torch.bfloat16))
    assert lines and all(re.search(r"xbf16>, tensor<\S*xbf16>\)", line) and "HIGH" not in line for line in lines)
    assert call != "conv" or lines[0].endswith("xbf16>")


def test_float64_follows_no_switch():
    torch.set_float32_matmul_precision("medium")
    assert precisions(lambda: CALLS["matmul"](dtype=torch.float64)) == ["HIGHEST"]
