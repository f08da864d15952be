"""Workloads on sequences of tokens."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Step, Workload, perceptron

HEADS = 4
#: One layer's keys and values.
Memory = tuple[Tensor, Tensor]


class MaskedLM(Workload):
    """An encoder whose large output layer runs only on the hidden tokens, about 15% of all."""

    learning_rate = 0.05
    vocabulary = 8000

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(self.vocabulary, 128)
        self.places = nn.Parameter(torch.empty(64, 128).normal_(std=0.02))
        layers = [nn.TransformerEncoderLayer(128, HEADS, 256, 0.0, "gelu", batch_first=True) for _ in range(2)]
        self.encoder = nn.Sequential(*layers)
        self.guess = nn.Linear(128, self.vocabulary)

    def batch(self) -> tuple[Tensor, ...]:
        zipf_like = (self.vocabulary - 1) ** torch.rand(16, 64)
        return zipf_like.long(), torch.rand(16, 64) < 0.15

    def forward(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        states = self.encoder(self.words(tokens.masked_fill(hidden, 0)) + self.places)
        return F.cross_entropy(self.guess(states[hidden]), tokens[hidden])


class VarlenBert(Workload):
    """Hugging Face's BERT as a classifier. Each batch is as long as its longest text, which has 32 to 128 tokens."""

    learning_rate = 0.02
    depth, width = 2, 128

    def __init__(self) -> None:
        import transformers  # here, so that its memory is not counted against the other workloads

        super().__init__()
        sizes = {"vocab_size": 2000, "hidden_size": self.width, "intermediate_size": 4 * self.width}
        sizes |= {"num_hidden_layers": self.depth, "num_attention_heads": HEADS, "max_position_embeddings": 128}
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(**sizes, **no_dropout)
        config.num_labels = 4
        self.bert = transformers.BertForSequenceClassification(config)

    def batch(self) -> tuple[Tensor, ...]:
        longest = int(torch.randint(32, 129, ()))
        lengths = [longest, *torch.randint(16, longest, (7,)).tolist()]
        tokens = nn.utils.rnn.pad_sequence([torch.randint(5, 2000, (n,)) for n in lengths], batch_first=True)
        tokens[:, 0] = torch.randint(1, 5, (8,))
        return tokens, tokens.sign(), tokens[:, 0] - 1

    def forward(self, tokens: Tensor, present: Tensor, labels: Tensor) -> Tensor:
        return self.bert(input_ids=tokens, attention_mask=present, labels=labels).loss


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = perceptron([width, 4 * width, width], nn.GELU)

    def forward(self, x: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        heads = self.project(self.before_attention(x)).unflatten(2, (3 * HEADS, -1)).transpose(1, 2)
        queries, keys, values = heads.split(HEADS, 1)
        if memory is not None:
            keys, values = torch.cat([memory[0], keys], 2), torch.cat([memory[1], values], 2)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=memory is None)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x)), (keys, values)


class _Decoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, depth: int = 3) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(128, width)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(depth))
        self.norm, self.guess = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor, cache: list[Memory] | None = None) -> tuple[Tensor, list[Memory]]:
        """Scores for each next token, and the cache. With a cache, takes one token of each sequence."""
        seen = cache[0][0].shape[2] if cache else 0
        x = self.words(tokens) + self.places(torch.arange(seen, seen + tokens.shape[1], device=tokens.device))
        grown = []
        for depth, layer in enumerate(self.layers):
            x, memory = layer(x, cache[depth] if cache else None)
            grown.append(memory)
        return self.guess(self.norm(x)), grown


class StaticGPT(Workload):
    """A three-layer decoder on sequences of one length, with AdamW and clipped gradients."""

    learning_rate = 1e-3
    most_gradient_norm = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.decoder = _Decoder(vocabulary=512, width=128)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)

    def batch(self) -> tuple[Tensor, ...]:
        walk = torch.randint(-2, 3, (4, 129)).cumsum(1) + torch.randint(512, (4, 1))
        return (walk % 512,)

    def forward(self, tokens: Tensor) -> Tensor:
        scores, _ = self.decoder(tokens[:, :-1])
        return F.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())


class Decoding(Workload):
    """Greedy generation with a growing cache. A step continues prompts of any length by 16 tokens, reading each."""

    depth, width, vocabulary, most_tokens = 3, 256, 4096, 16

    def __init__(self) -> None:
        super().__init__()
        self.decoder = _Decoder(self.vocabulary, self.width, self.depth)

    def batch(self) -> tuple[Tensor, ...]:
        return (torch.randint(self.vocabulary, (4, int(torch.randint(8, 49, ())))),)

    def stepper(self, wrap: Callable[[Step], Step]) -> Step:
        decoder = wrap(self.decoder)

        @torch.no_grad()
        def step(tokens: Tensor) -> Tensor:
            cache, surprise = None, torch.zeros((), device=tokens.device)
            for _ in range(self.most_tokens):
                scores, cache = decoder(tokens, cache)
                likelihood, tokens = scores[:, -1].log_softmax(1).max(1, keepdim=True)
                surprise -= likelihood.mean()
                if (tokens == 0).all():
                    break
            return surprise

        return step
