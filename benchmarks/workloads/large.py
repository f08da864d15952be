"""Transformers' language models at a real width, in bfloat16. These are for accelerators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .base import Step, Workload, between


class LlamaTraining(Workload):
    """Four layers of the width of Llama 3.2 1B, with AdamW, on padded batches of 4 texts of up to 1,024 tokens."""

    learning_rate, tolerance = 1e-5, 2**-7  # one step between two bfloat16 numbers
    family, layers, vocabulary = "llama", 4, 32000
    sizes = (("hidden_size", 2048), ("intermediate_size", 8192), ("num_attention_heads", 32))

    def __init__(self) -> None:
        import transformers

        super().__init__()
        options = {"num_hidden_layers": self.layers, "vocab_size": self.vocabulary, "num_key_value_heads": 8}
        config = transformers.AutoConfig.for_model(self.family, **options, **dict(self.sizes))
        self.model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, fused=True)

    def batch(self) -> tuple[Tensor, ...]:
        longest = between(900, 1024)
        lengths = torch.tensor([longest, *(between(512, longest - 1) for _ in range(3))])
        return torch.randint(self.vocabulary, (4, longest)), torch.arange(longest) < lengths[:, None]

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        return self.model(tokens, present, labels=tokens.masked_fill(~present, -100), use_cache=False).loss


class MixtralTraining(LlamaTraining):
    """Two layers of 8 experts, of which each token takes 2."""

    family, layers = "mixtral", 2
    sizes = (("hidden_size", 1024), ("intermediate_size", 3584), ("num_attention_heads", 16))


class LlamaDecoding(LlamaTraining):
    """Scores 16 tokens one at a time, and reads each score, after 4 prompts of 130 to 230 tokens."""

    def batch(self) -> tuple[Tensor, ...]:
        return torch.randint(self.vocabulary, (4, between(130, 230))), torch.randint(self.vocabulary, (16, 4, 1))

    def stepper(self, wrap: Callable[[Step], Step]) -> Step:
        return scoring(wrap(self.model.eval()))


def scoring(model: Callable[..., Any]) -> Step:
    """Feeds a language model a prompt, and then one token at a time. The tokens are given, so all back ends agree."""

    @torch.no_grad()
    def step(tokens: Tensor, following: Tensor) -> Tensor:
        cache, total = None, 0.0
        for wanted in following:
            output = model(tokens, past_key_values=cache, logits_to_keep=1)
            cache, tokens = output.past_key_values, wanted.clone()
            total -= output.logits[:, -1].float().log_softmax(1).gather(1, wanted).mean().item()
        return torch.tensor(total)

    return step
