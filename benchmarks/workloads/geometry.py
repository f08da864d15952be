"""Workloads on boxes, rays, points and graphs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Workload, perceptron


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).relu().unbind(-1)
    return width * height


def _iou(a: Tensor, b: Tensor, generalized: bool = False) -> Tensor:
    """Intersection over union of boxes that are given by two corners."""
    (a_low, a_high), (b_low, b_high) = a.split(2, -1), b.split(2, -1)
    shared = _area(torch.maximum(a_low, b_low), torch.minimum(a_high, b_high))
    union = _area(a_low, a_high) + _area(b_low, b_high) - shared
    if not generalized:
        return shared / union
    return shared / union + union / _area(torch.minimum(a_low, b_low), torch.maximum(a_high, b_high)) - 1


class DetectionLoss(Workload):
    """A one-stage detector's head: anchors are matched to objects, and only the matched ones regress a box."""

    learning_rate = 0.02
    classes = 10
    anchors: Tensor

    def __init__(self) -> None:
        super().__init__()
        last = nn.Conv2d(96, 3 * (4 + self.classes), 3, padding=1)
        last.bias.data.view(3, -1)[:, 4:] = -3
        self.head = nn.Sequential(nn.Conv2d(64, 96, 3, padding=1), nn.ReLU(), last)
        grid = torch.linspace(4, 252, 32)
        centres, radii = torch.cartesian_prod(grid, grid, torch.tensor([12.0, 20.0, 32.0])).split(2, 1)
        self.register_buffer("anchors", torch.cat([centres - radii, centres + radii], 1))

    def batch(self) -> tuple[Tensor, ...]:
        centres, radii = torch.empty(4, 12, 2).uniform_(32, 224), torch.empty(4, 12, 2).uniform_(10, 32)
        objects = torch.cat([centres - radii, centres + radii], 2)
        return torch.randn(4, 64, 32, 32), objects, torch.randint(self.classes, (4, 12))

    def forward(self, features: Tensor, objects: Tensor, kinds: Tensor) -> Tensor:
        outputs = self.head(features).movedim(1, -1).reshape(len(features), -1, 4 + self.classes)
        # Not two slices: `torch.compile` crashes when it makes those again after a graph break.
        shifts, scores = outputs.split([4, self.classes], -1)
        overlap, nearest = _iou(self.anchors.unsqueeze(1), objects.unsqueeze(1)).max(-1)
        matched = overlap >= 0.5
        pictures, places = matched.nonzero(as_tuple=True)
        found = nearest[pictures, places]

        wanted = torch.zeros_like(scores)
        wanted[pictures, places, kinds[pictures, found]] = 1
        decided = matched | (overlap < 0.4)
        scores, wanted = scores[decided], wanted[decided]
        weights = (scores.sigmoid() - wanted).square() * torch.where(wanted > 0, 0.25, 0.75)
        focal = (weights * F.binary_cross_entropy_with_logits(scores, wanted, reduction="none")).sum()

        anchors, truth, shifts = self.anchors[places], objects[pictures, found], shifts[matched]
        sides = anchors[:, 2:3] - anchors[:, :1]
        corners = F.smooth_l1_loss(shifts, (truth - anchors) / sides, reduction="sum", beta=0.1)
        boxes = (1 - _iou(anchors + shifts.tanh() * sides / 2, truth, generalized=True)).sum()
        return (focal + corners + boxes) / matched.sum().clamp(min=1)


class RayMarch(Workload):
    """A radiance field that skips empty space: the network sees only the samples inside occupied cells."""

    learning_rate = 0.3
    rays, samples, cells = 1024, 48, 32
    occupancy: Tensor
    depths: Tensor
    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.field = perceptron([27, 128, 128, 4])
        squares = torch.linspace(-1, 1, self.cells).square()
        self.register_buffer("occupancy", squares[:, None, None] + squares[:, None] + squares < 0.49)
        self.register_buffer("depths", torch.linspace(1, 3, self.samples).unsqueeze(1))
        self.register_buffer("frequencies", torch.tensor([[1.0], [2.0], [4.0], [8.0]]))

    def batch(self) -> tuple[Tensor, ...]:
        eyes = 2 * F.normalize(torch.randn(self.rays, 3))
        directions = F.normalize(torch.normal(-eyes, 0.55))
        return eyes, directions, directions.abs()

    def forward(self, eyes: Tensor, directions: Tensor, colours: Tensor) -> Tensor:
        places = eyes.unsqueeze(1) + directions.unsqueeze(1) * self.depths
        cells = ((places + 1) / 2 * self.cells).long().clamp(0, self.cells - 1)
        inside = self.occupancy[cells.unbind(-1)]
        points = places[inside]
        angles = (points.unsqueeze(1) * self.frequencies).flatten(1)
        outputs = self.field(torch.cat([angles.cos(), angles.sin(), points], 1))

        density, light = places.new_zeros(inside.shape), torch.zeros_like(places)
        density[inside], light[inside] = F.softplus(outputs[:, 3]), outputs[:, :3].sigmoid()
        passed = (density * (-2 / self.samples)).exp()
        reached = F.pad(passed[:, :-1], (1, 0), value=1.0).cumprod(1)
        return F.mse_loss(((reached * (1 - passed)).unsqueeze(2) * light).sum(1), colours)


class PointCloud(Workload):
    """Labels each point of a scan from its own features and its voxel's mean. Scans differ in length."""

    learning_rate = 0.1

    def __init__(self) -> None:
        super().__init__()
        self.per_point = perceptron([3, 64, 64])
        self.per_voxel = perceptron([64, 256, 64])
        self.classify = nn.Linear(128, 2)

    def batch(self) -> tuple[Tensor, ...]:
        points = 0.4 * torch.randn(int(torch.randint(12_000, 16_000, ())), 3)
        return points, (points.norm(dim=1) < 0.6).long()

    def forward(self, points: Tensor, labels: Tensor) -> Tensor:
        in_range = (points.abs() < 1).all(1)
        points, labels = points[in_range], labels[in_range]
        x, y, z = (10 * points + 10).long().unbind(1)
        _, voxel_of, crowds = (x * 1024 + y * 32 + z).unique(return_inverse=True, return_counts=True)
        features = self.per_point(points)
        sums = features.new_zeros(crowds.shape[0], 64).index_add(0, voxel_of, features)
        context = self.per_voxel(sums / crowds.unsqueeze(1))
        return F.cross_entropy(self.classify(torch.cat([features, context[voxel_of]], 1)), labels)


class GraphNetwork(Workload):
    """Message passing over the edges that are strong enough, with a loss on the nodes that have a label."""

    learning_rate = 0.05
    nodes, edges = 2000, 16_000

    def __init__(self) -> None:
        super().__init__()
        self.messages = nn.ModuleList(perceptron([128, 64, 64]) for _ in range(2))
        self.classify = nn.Linear(64, 7)

    def batch(self) -> tuple[Tensor, ...]:
        features = torch.randn(self.nodes, 64)
        labels = torch.where(torch.rand(self.nodes) < 0.3, features[:, :7].argmax(1), -1)
        strengths = torch.rand(self.edges) * torch.empty(()).uniform_(0.8, 1.2)
        return features, torch.randint(self.nodes, (2, self.edges)), strengths, labels

    def forward(self, features: Tensor, edges: Tensor, strengths: Tensor, labels: Tensor) -> Tensor:
        senders, receivers = edges[:, strengths > 0.4]
        degrees = features.new_ones(self.nodes).index_add(0, receivers, torch.ones_like(receivers).float())
        for message in self.messages:
            sent = message(torch.cat([features[senders], features[receivers]], 1))
            features = features + torch.zeros_like(features).index_add(0, receivers, sent) / degrees.unsqueeze(1)
        known = labels >= 0
        return F.cross_entropy(self.classify(features[known]), labels[known])
