"""Workloads on jagged and sparse tensors, whose number of entries changes on every step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Workload, between, perceptron


class JaggedEncoder(Workload):
    """Two Transformer layers that label each token of 24 texts, none of which is padded."""

    learning_rate = 0.05

    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(256, 96), nn.Linear(96, 256)
        self.norms = nn.ModuleList(nn.LayerNorm(96) for _ in range(2))
        self.projections = nn.ModuleList(nn.Linear(96, 3 * 96) for _ in range(2))
        self.mixers = nn.ModuleList(perceptron([96, 192, 96], nn.GELU) for _ in range(2))

    def batch(self) -> tuple[Tensor, ...]:
        offsets = F.pad(torch.randint(8, 160, (24,)).cumsum(0), (1, 0))
        return torch.randint(256, (int(offsets[-1]),)), offsets

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        x = torch.nested.nested_tensor_from_jagged(self.words(tokens), offsets)
        for norm, project, mix in zip(self.norms, self.projections, self.mixers):
            heads = (part.contiguous().unflatten(-1, (3, 32)).transpose(1, 2) for part in project(norm(x)).chunk(3, -1))
            x = x + mix(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(-2))
        return F.cross_entropy(self.head(x.values()), (tokens + 1) % 256)


class ClickModel(Workload):
    """Scores an item for the items that a user has seen. Both tables have half a million rows, and sparse gradients."""

    learning_rate = 0.1
    items = 500_000

    def __init__(self) -> None:
        super().__init__()
        self.history = nn.EmbeddingBag(self.items, 48, sparse=True)
        self.candidate = nn.Embedding(self.items, 48, sparse=True)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), self.learning_rate)

    def batch(self) -> tuple[Tensor, ...]:
        lengths = torch.randint(1, 40, (between(900, 1024),))
        seen, offered = ((self.items ** torch.rand(n)).long() - 1 for n in (int(lengths.sum()), len(lengths)))
        return seen, lengths.cumsum(0) - lengths, offered, (offered % 2).float()

    def forward(self, seen: Tensor, starts: Tensor, offered: Tensor, clicks: Tensor) -> Tensor:
        scores = (self.history(seen, starts) * self.candidate(offered)).sum(1)
        return F.binary_cross_entropy_with_logits(scores, clicks)


class SparseAttention(Workload):
    """Two layers of graph attention, as a sparse softmax and a sparse product over a new graph."""

    learning_rate = 0.1

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(48, 48 + 2) for _ in range(2))

    def batch(self) -> tuple[Tensor, ...]:
        nodes = between(600, 900)
        return torch.randn(nodes, 48), torch.randint(nodes, (2, between(10 * nodes, 14 * nodes)))

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        x, sizes = features, (features.shape[0],) * 2
        for layer in self.layers:
            messages, scores = layer(x).split([48, 2], 1)
            links = torch.sparse_coo_tensor(edges, F.leaky_relu(scores[edges[0], 0] + scores[edges[1], 1]), sizes)
            x = torch.sparse.mm(torch.sparse.softmax(links.coalesce(), 1), messages).tanh()
        return F.mse_loss(x, features.sin())
