"""Workloads that pick rows by their values."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Workload, perceptron


class FilteredMLP(Workload):
    """A classifier that drops the rows marked as spoiled: between a tenth and a half of each batch."""

    learning_rate = 0.1
    rows = 2048

    def __init__(self) -> None:
        super().__init__()
        self.net = perceptron([128, 512, 512, 10])

    def batch(self) -> tuple[Tensor, ...]:
        features = torch.randn(self.rows, 128)
        spoiled = torch.rand(self.rows) < torch.empty(()).uniform_(0.1, 0.5)
        return features, features[:, -10:].argmin(1), spoiled

    def forward(self, features: Tensor, labels: Tensor, spoiled: Tensor) -> Tensor:
        good = ~spoiled
        return F.cross_entropy(self.net(features[good]), labels[good])


class MixtureOfExperts(Workload):
    """Eight experts in a Python loop. A gate sends each token to two of them."""

    learning_rate = 0.5
    tokens = 1536

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(128, 8, bias=False)
        self.experts = nn.ModuleList(perceptron([128, 512, 128], nn.SiLU) for _ in range(8))

    def batch(self) -> tuple[Tensor, ...]:
        tokens = torch.randn(self.tokens, 128)
        return tokens, tokens.flip(1).sin()

    def forward(self, tokens: Tensor, target: Tensor) -> Tensor:
        best = self.gate(tokens).topk(2)
        shares, mixed = best.values.softmax(1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = (best.indices == number).nonzero(as_tuple=True)
            mixed.index_add_(0, rows, shares[rows, ranks].unsqueeze(1) * expert(tokens[rows]))
        return F.mse_loss(mixed, target)


class TripletMining(Workload):
    """Metric learning on every semi-hard triplet of a batch. Their number falls as the model learns."""

    learning_rate = 0.02
    margin = 0.2

    def __init__(self) -> None:
        super().__init__()
        self.net = perceptron([256, 512, 512, 64])
        self.centres = 0.3 * torch.randn(32, 256)

    def batch(self) -> tuple[Tensor, ...]:
        labels = torch.randint(32, (192,))
        return self.centres[labels] + torch.randn(192, 256), labels

    def forward(self, samples: Tensor, labels: Tensor) -> Tensor:
        points = F.normalize(self.net(samples))
        distances = 2 - 2 * points @ points.T
        alike = labels.unsqueeze(1) == labels
        anchors, positives = alike.triu(1).nonzero(as_tuple=True)
        gaps = distances[anchors] - distances[anchors, positives].unsqueeze(1)
        semi_hard = gaps[~alike[anchors] & (gaps > 0) & (gaps < self.margin)]
        return (self.margin - semi_hard).mean()
