"""Workloads whose steps differ in their operators. `batch` also draws, on the host, what the next step will do."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Step, Workload, perceptron

WIDTH = 32
#: A leaf's position, or two subtrees.
Tree: TypeAlias = "int | tuple[Tree, Tree]"


def _between(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, ()))


class StochasticDepth(Workload):
    """Ten residual blocks. The deeper a block, the likelier a step is to leave it out, and so its parameters."""

    learning_rate = 0.01

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), perceptron([WIDTH, 2 * WIDTH, WIDTH], nn.GELU)) for _ in range(10)
        )
        self.classify = nn.Linear(WIDTH, 4)

    def batch(self) -> tuple[Tensor, ...]:
        self.survives = (torch.rand(10) > torch.linspace(0, 0.5, 10)).tolist()
        x = torch.randn(32, WIDTH)
        return x, x[:, :4].argmax(1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        for block, survives in zip(self.blocks, self.survives):
            x = x + block(x) if survives else x
        return F.cross_entropy(self.classify(x), labels)


class TeacherForcing(Workload):
    """An LSTM cell in a Python loop of 6 to 24 turns. At each a coin says whether it is fed the truth or its guess."""

    learning_rate = 0.05

    def __init__(self) -> None:
        super().__init__()
        self.words, self.cell, self.guess = nn.Embedding(50, WIDTH), nn.LSTMCell(WIDTH, WIDTH), nn.Linear(WIDTH, 50)

    def batch(self) -> tuple[Tensor, ...]:
        self.is_forced = (torch.rand(_between(6, 24)) < 0.6).tolist()
        return ((torch.randint(50, (16,)) + torch.arange(len(self.is_forced) + 1)[:, None]) % 50,)

    def forward(self, tokens: Tensor) -> Tensor:
        fed, state, losses = self.words(tokens[0]), None, []
        for truth, is_forced in zip(tokens[1:], self.is_forced):
            state = self.cell(fed, state)
            scores = self.guess(state[0])
            losses.append(F.cross_entropy(scores, truth))
            fed = self.words(truth) if is_forced else scores.softmax(1) @ self.words.weight
        return torch.stack(losses).mean()


def _tree(start: int, end: int) -> Tree:
    if end - start == 1:
        return start
    middle = _between(start + 1, end - 1)
    return _tree(start, middle), _tree(middle, end)


class ParseTrees(Workload):
    """A recursive network that follows another tree, of 3 to 14 leaves, on every step."""

    learning_rate = 0.01

    def __init__(self) -> None:
        super().__init__()
        self.words, self.join, self.rate = nn.Embedding(20, WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def batch(self) -> tuple[Tensor, ...]:
        tokens = torch.randint(20, (_between(3, 14),))
        self.tree = _tree(0, len(tokens))
        return tokens, tokens.float().mean(0, keepdim=True) / 20

    def _encoded(self, tree: Tree, leaves: Tensor) -> Tensor:
        if isinstance(tree, int):
            return leaves[tree]
        return self.join(torch.cat([self._encoded(branch, leaves) for branch in tree])).tanh()

    def forward(self, tokens: Tensor, rating: Tensor) -> Tensor:
        return F.smooth_l1_loss(self.rate(self._encoded(self.tree, self.words(tokens))), rating)


class Augmentation(Workload):
    """Three of six changes to each batch of images, in any order and with any strength, ahead of a small network."""

    learning_rate = 0.01
    changes: tuple[Callable[[Tensor, int], Tensor], ...] = (
        lambda x, _: x.flip(3),
        lambda x, n: x.roll(n, 2),
        lambda x, n: x ** (0.8 + n / 10),
        lambda x, n: torch.where(x > 1 - n / 20, 1 - x, x),
        lambda x, n: F.pad(x[..., n:], (0, n)),
        lambda x, n: x.lerp(x.mean(1, keepdim=True), n / 8),
    )

    def __init__(self) -> None:
        super().__init__()
        self.classify = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 7 * 7, 3))

    def batch(self) -> tuple[Tensor, ...]:
        self.chosen = [(change, _between(2, 6)) for change in torch.randperm(6)[:3].tolist()]
        labels = torch.randint(3, (16,))
        return (torch.rand(16, 3, 16, 16) + F.one_hot(labels, 3)[..., None, None]) / 2, labels

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        for change, strength in self.chosen:
            images = self.changes[change](images, strength)
        return F.cross_entropy(self.classify(images), labels)


class PowerIteration(Workload):
    """Finds a matrix's largest eigenvalue. The host reads the error after every few operators, to see when to stop."""

    def batch(self) -> tuple[Tensor, ...]:
        factor = torch.randn(_between(8, 48), 64) + 0.4
        return (factor @ factor.T / 64,)

    def stepper(self, wrap: Callable[[Step], Step]) -> Step:
        def step(matrix: Tensor) -> Tensor:
            vector = F.normalize(matrix[0], dim=0)
            for _ in range(50):
                image = matrix @ vector
                vector, previous = image / image.norm(), vector
                if torch.dist(vector, previous) < 1e-4:
                    break
            return image.norm()

        return wrap(step)
