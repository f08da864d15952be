"""Transformers' language models, and PEFT's adapters on one."""

import torch
from torch import Tensor, nn

from ..base import Inference, Workload, between

_VOCABULARY = 256
_DECODER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


def _language_model(kind: str, **options: object) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, vocab_size=_VOCABULARY, num_hidden_layers=2, **options)
    return AutoModelForCausalLM.from_config(config)


def _sentences() -> tuple[Tensor, Tensor]:
    """Tokens, and which of them are not padding."""
    lengths = torch.randint(6, 33, (4, 1))
    present = (torch.arange(int(lengths.max())) < lengths).long()
    return torch.randint(3, _VOCABULARY, present.shape) * present, present


class _NextToken(Workload):
    learning_rate = 1e-2
    model: nn.Module

    def batch(self) -> tuple[Tensor, ...]:
        return _sentences()

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=present, labels=tokens.where(present > 0, -100)).loss


class Experts(_NextToken):
    """Qwen3 with 8 experts, training."""

    implementation = "grouped_mm"

    def __init__(self) -> None:
        super().__init__()
        experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        self.model = _language_model("qwen3_moe", **_DECODER, **experts, experts_implementation=self.implementation)


class ExpertsInALoop(Experts):
    """Qwen3 with a Python loop over its experts, training."""

    implementation = "eager"


class Mamba(_NextToken):
    """Mamba, training."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _language_model("mamba", hidden_size=32, state_size=8)


class Lora(_NextToken):
    """LoRA on Mistral, training."""

    def __init__(self) -> None:
        from peft import LoraConfig, get_peft_model

        super().__init__()
        adapters = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
        self.model = get_peft_model(_language_model("mistral", **_DECODER), adapters)


class Translation(Workload):
    """T5, training."""

    learning_rate = 1e-3

    def __init__(self) -> None:
        from transformers import T5Config, T5ForConditionalGeneration

        super().__init__()
        widths = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4}
        config = T5Config(vocab_size=_VOCABULARY, num_layers=1, dropout_rate=0.0, decoder_start_token_id=0, **widths)
        self.model = T5ForConditionalGeneration(config)

    def batch(self) -> tuple[Tensor, ...]:
        return (*_sentences(), _sentences()[0])

    def forward(self, tokens: Tensor, present: Tensor, translation: Tensor) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=present, labels=translation).loss


class BeamSearch(Inference):
    """Llama, beam search for 8 tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _language_model("llama", **_DECODER, initializer_range=0.3, pad_token_id=0)

    def batch(self) -> tuple[Tensor, ...]:
        return (torch.randint(3, _VOCABULARY, (2, between(5, 20))),)

    def forward(self, prompts: Tensor) -> Tensor:
        scored = {"return_dict_in_generate": True, "output_scores": True}
        return self.model.generate(prompts, max_new_tokens=8, num_beams=4, **scored).sequences_scores.sum()
