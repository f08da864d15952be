"""Pretrained models from Hugging Face's hub, at their real size. The first run downloads about 700 MB."""

from collections.abc import Callable

import torch
from torch import Tensor

from .base import Inference, Step, Workload, between
from .large import scoring

_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _loaded(kind: str, name: str, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=dtype)


def _texts(count: int, shortest: int, longest: int) -> tuple[Tensor, Tensor]:
    """Tokens, and which of them are not padding."""
    lengths = torch.randint(shortest, longest + 1, (count, 1))
    present = (torch.arange(int(lengths.max())) < lengths).long()
    return torch.randint(1000, 20000, present.shape) * present, present


class Generation(Workload):
    """SmolLM2 scores 8 tokens one at a time, and each score is read, after a prompt of 10 to 40."""

    dtype = torch.float32

    def __init__(self) -> None:
        super().__init__()
        self.model = _loaded("AutoModelForCausalLM", _CHAT, self.dtype)

    def batch(self) -> tuple[Tensor, ...]:
        return _texts(1, 10, 40)[0], torch.randint(1000, 20000, (8, 1, 1))

    def stepper(self, wrap: Callable[[Step], Step]) -> Step:
        return scoring(wrap(self.model.eval()))


class GenerationInBfloat16(Generation):
    dtype, tolerance = torch.bfloat16, 3e-2  # thirty layers, each rounded to 8 bits


class Embedding(Inference):
    """MiniLM embeds 8 to 16 texts of up to 80 tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _loaded("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")

    def batch(self) -> tuple[Tensor, ...]:
        return _texts(between(8, 16), 8, between(40, 80))

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        return (self.model(tokens, present).last_hidden_state * present[..., None]).sum(1).norm()


class Speech(Inference):
    """Whisper tiny hears 30 seconds, and scores a transcript of 10 to 40 tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _loaded("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")

    def batch(self) -> tuple[Tensor, ...]:
        return torch.randn(1, 80, 3000) / 2, _texts(1, 10, 40)[0]

    def forward(self, sound: Tensor, tokens: Tensor) -> Tensor:
        return self.model(sound, labels=tokens, use_cache=False).loss


class Vision(Inference):
    """ResNet-50 classifies 2 to 4 images."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _loaded("AutoModelForImageClassification", "microsoft/resnet-50")

    def batch(self) -> tuple[Tensor, ...]:
        return (torch.randn(between(2, 4), 3, 224, 224),)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits.log_softmax(1).mean()


class FineTuning(Workload):
    """LoRA on SmolLM2, with AdamW, on 2 texts of up to 64 tokens."""

    learning_rate = 1e-4

    def __init__(self) -> None:
        import peft

        super().__init__()
        self.model = peft.get_peft_model(_loaded("AutoModelForCausalLM", _CHAT), peft.LoraConfig(task_type="CAUSAL_LM"))

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.learning_rate)

    def batch(self) -> tuple[Tensor, ...]:
        return _texts(2, 24, 64)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        return self.model(tokens, present, labels=tokens.where(present > 0, -100), use_cache=False).loss
