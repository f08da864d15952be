"""What only a real GPU can show. Run with `JAX_PLATFORMS=cuda,cpu`."""

import os

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, in_new_process, noise, to_host

import torch_limber

pytestmark = pytest.mark.skipif("cuda" not in os.environ["JAX_PLATFORMS"], reason="needs an NVIDIA GPU")

MASKS = {
    "none": lambda queries, keys: None,
    "of keys": lambda queries, keys: noise(3, 1, 1, keys) > -0.5,
    "with blind rows": lambda queries, keys: (noise(3, 1, queries, keys) > 0) & (noise(3, 1, queries, 1) > -1),
    "of a window": lambda queries, keys: (torch.arange(queries)[:, None] - torch.arange(keys)).abs() < 40,
}


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 64), (torch.float16, 40)])
@pytest.mark.parametrize(("mask", "is_causal"), [*((name, False) for name in MASKS), ("none", True)])
def test_cudnns_attention_gives_the_cpus_answers(mask, is_causal, dtype, width):
    def attend(device, queries, keys, scale):
        sizes = (4, queries), (2, keys), (2, keys), (4, queries)
        *inputs, grad = (noise(3, *s, width, seed=i).to(dtype) for i, s in enumerate(sizes))
        inputs = [x.to(device, dtype if device == DEV else torch.float32).requires_grad_() for x in inputs]
        seen = MASKS[mask](queries, keys)
        seen = seen if seen is None else seen.to(device)
        result = F.scaled_dot_product_attention(*inputs, seen, is_causal=is_causal, scale=scale, enable_gqa=True)
        return [x.float() for x in to_host([result, *torch.autograd.grad(result, inputs, grad.to(result))])]

    torch_limber.reset_metrics()
    for call in [(150, 150, None), (201, 333, 0.1), (205, 131, 0.07)]:
        torch.testing.assert_close(attend(DEV, *call), attend("cpu", *call), atol=0.04, rtol=0.04)
    assert "cudnn" in "".join(torch_limber.explain().hlo())


def test_quotients_and_roots_are_rounded_correctly():
    x = noise(50_000).abs() * 100
    assert_like_cpu(lambda a, b: (a / b, a / 49, a.reciprocal()), x, x.flip(0), rtol=0, atol=0)
    assert torch.equal(x.to(DEV).sqrt().cpu(), x.double().sqrt().float())


def test_the_import_starts_no_driver_and_all_memory_can_be_used():
    program = """
        import os
        if not os.fork():
            print(torch.ones(2, device=DEV).sum().item(), flush=True)
            os._exit(0)
        os.wait()
        print(torch.limber.get_device_properties().total_memory / torch.cuda.get_device_properties().total_memory > 0.9)
    """
    assert in_new_process(program).split() == ["2.0", "True"]


TRAINING = {
    "accelerate": """
        accelerator = __import__("accelerate").Accelerator()
        model = accelerator.prepare(torch.nn.Linear(2, 2))
        accelerator.backward(model(torch.ones(2, device=accelerator.device)).sum())
        print("trained on", model.weight.device.type)
    """,
    "trainer": """
        import tempfile, transformers
        sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
        arguments = transformers.TrainingArguments(tempfile.mkdtemp(), max_steps=1, report_to=[], save_strategy="no")
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
        print("trained on", model.device.type)
    """,
    "lightning": """
        import lightning, os
        from lightning.pytorch.demos.boring_classes import BoringModel
        from torch_limber.lightning import LimberStrategy
        strategy = LimberStrategy() if "ACCELERATE_TORCH_DEVICE" in os.environ else "auto"
        trainer = lightning.Trainer(strategy=strategy, max_steps=1, barebones=True)
        trainer.fit(BoringModel())
        print("trained on", trainer.strategy.root_device.type)
    """,
}


@pytest.mark.parametrize("library", TRAINING)
def test_a_library_that_chose_cuda_is_told_what_to_add(library):
    with pytest.raises(AssertionError, match="ACCELERATE_TORCH_DEVICE=limber"):
        in_new_process(TRAINING[library])


@pytest.mark.parametrize("library", TRAINING)
def test_it_trains_on_limber_once_that_is_added(library):
    assert "trained on limber" in in_new_process(TRAINING[library], ACCELERATE_TORCH_DEVICE=DEV)
