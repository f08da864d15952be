"""The demo and each example, run briefly as a user runs them."""

import functools
import re

import pytest
import torch
from support import IS_LONG

import torch_limber
from examples import finetune, generate
from torch_limber import demo


def numbers(pattern, text):
    return [float(number) for number in re.search(pattern, text).groups()]


def on_both(example, arguments, capsys):
    """What an example prints on limber and on the CPU. Nothing may fall back."""
    printed = []
    for device in ("limber", "cpu"):
        torch_limber.reset_metrics()
        example.main([*arguments, "--device", device])
        printed.append(capsys.readouterr().out)
        assert not torch_limber.metrics().fallbacks
    return printed


def load_with(monkeypatch, models, depth, **settings):
    """But for the long tests, a pretrained model keeps only its first layer. `depth` is the setting that says so."""
    settings |= {} if IS_LONG else {depth: 1}
    monkeypatch.setattr(models, "from_pretrained", functools.partial(models.from_pretrained, **settings))


def test_the_demo_learns_what_the_cpu_learns(capsys):
    demo.main(["--steps", "120" if IS_LONG else "4"])
    printed = capsys.readouterr().out
    on_limber, on_cpu, without_context = numbers(r"limber (\S+) +CPU (\S+) .* give ([\d.]+)", printed)
    assert on_limber == pytest.approx(on_cpu, abs=0.02)
    shapes, reads, fallbacks = numbers(r"(?s)met +(\d+).*host +(\d+).*CPU +(\d+)", printed)
    assert shapes > 20 and reads == fallbacks == 0
    if IS_LONG:
        assert shapes > 100 and on_limber < without_context - 0.1


def test_generation_gives_the_cpus_text(capsys, monkeypatch):
    load_with(monkeypatch, generate.AutoModelForCausalLM, "n_layer")
    on_limber, on_cpu = on_both(generate, ["The first program that I wrote", "--tokens", "8"], capsys)
    assert on_limber.splitlines()[:-1] == on_cpu.splitlines()[:-1]
    assert "8 tokens" in on_limber


@pytest.mark.long
def test_a_detector_learns_and_finds_what_it_does_on_the_cpu(capsys, monkeypatch):
    pytest.importorskip("torchvision")
    from examples import detect

    # The samplers draw from another random stream on each device.
    monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count, device=device))
    printed = on_both(detect, ["--steps", "2", "--tests", "1"], capsys)
    got, want = (numbers(r"loss (\S+)\nfound (\d+) of (\d+) shapes, with (\d+)", text) for text in printed)
    torch.testing.assert_close(got, want, rtol=0, atol=2e-3)


def test_fine_tuning_gives_the_cpus_loss(capsys, monkeypatch):
    # Dropout draws from another random stream on each device.
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    load_with(monkeypatch, finetune.AutoModelForSequenceClassification, "num_hidden_layers", **no_dropout)
    printed = on_both(finetune, ["--texts", "16", "--epochs", "1"], capsys)
    got, want = (numbers(r"loss (\S+)\nright on (\d+) of 4", text) for text in printed)
    torch.testing.assert_close(got, want, rtol=0, atol=2e-3)
