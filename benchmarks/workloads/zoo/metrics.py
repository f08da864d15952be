"""torchmetrics, whose Python looks at the values of each batch."""

import torch
from torch import Tensor

from ..base import Inference, between

_CLASSES = 3


class Metrics(Inference):
    """Recall, average precision and AUROC of each batch."""

    def __init__(self) -> None:
        from torchmetrics import MetricCollection
        from torchmetrics.classification import MulticlassAUROC, MulticlassAveragePrecision, MulticlassRecall

        super().__init__()
        kinds = MulticlassRecall, MulticlassAveragePrecision, MulticlassAUROC
        self.metrics = MetricCollection([kind(_CLASSES, ignore_index=_CLASSES) for kind in kinds])

    def batch(self) -> tuple[Tensor, ...]:
        count = between(50, 120)
        return torch.randn(count, _CLASSES).softmax(1), torch.randint(_CLASSES + 1, (count,))

    def forward(self, likelihoods: Tensor, labels: Tensor) -> Tensor:
        return sum(self.metrics(likelihoods, labels).values())
