"""PyTorch Geometric's layers, which classify batches of graphs of any size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Workload, between

_GRAPHS, _WIDTH, _CLASSES = 8, 32, 4


class _Classifier(Workload):
    learning_rate = 1e-2

    def __init__(self) -> None:
        super().__init__()
        self.classify = nn.Linear(_WIDTH, _CLASSES)

    def batch(self) -> tuple[Tensor, ...]:
        sizes = torch.randint(12, 60, (_GRAPHS,))
        firsts = sizes.cumsum(0) - sizes
        edges = [first + torch.randint(size, (2, between(40, 200))) for first, size in zip(firsts, sizes.tolist())]
        owners = torch.repeat_interleave(sizes)
        return torch.randn(len(owners), _WIDTH), torch.cat(edges, 1), owners, torch.randint(_CLASSES, (_GRAPHS,))

    def loss(self, nodes: Tensor, owners: Tensor, labels: Tensor) -> Tensor:
        from torch_geometric.nn import global_mean_pool

        return F.cross_entropy(self.classify(global_mean_pool(nodes, owners, _GRAPHS)), labels)


class Attention(_Classifier):
    """GAT, training."""

    def __init__(self) -> None:
        from torch_geometric.nn import GAT

        super().__init__()
        self.network = GAT(_WIDTH, _WIDTH, num_layers=2, heads=4)

    def forward(self, nodes: Tensor, edges: Tensor, owners: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.network(nodes, edges), owners, labels)


class Pooling(_Classifier):
    """GCN with top-k pooling, training."""

    def __init__(self) -> None:
        from torch_geometric.nn import GCNConv, TopKPooling

        super().__init__()
        self.fine, self.pool, self.coarse = GCNConv(_WIDTH, _WIDTH), TopKPooling(_WIDTH, 0.6), GCNConv(_WIDTH, _WIDTH)

    def forward(self, nodes: Tensor, edges: Tensor, owners: Tensor, labels: Tensor) -> Tensor:
        nodes, edges, _, owners, *_ = self.pool(self.fine(nodes, edges).tanh(), edges, batch=owners)
        return self.loss(self.coarse(nodes, edges), owners, labels)
