"""What the workloads have in common."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

Step = Callable[..., Tensor]


class Workload(nn.Module):
    """A model whose `forward` takes a batch and returns its loss. One step trains on one batch."""

    learning_rate: float
    momentum = 0.9
    most_gradient_norm: float | None = None
    #: How far its first results may be from eager's, as a share of them.
    tolerance = 2e-3

    def batch(self) -> tuple[Tensor, ...]:
        """Draws the next batch on the host, from PyTorch's global generator."""
        raise NotImplementedError

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.learning_rate, self.momentum)

    def stepper(self, wrap: Callable[[Step], Step]) -> Step:
        """A function from a batch to a scalar. `wrap` is what a back end asks of its users, such as `torch.compile`."""
        optimizer = self.optimizer()

        def step(*batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = self(*batch)
            loss.backward()
            if self.most_gradient_norm is not None:
                nn.utils.clip_grad_norm_(self.parameters(), self.most_gradient_norm)
            optimizer.step()
            return loss.detach()

        return wrap(step)


class Inference(Workload):
    """A model whose `forward` takes a batch and sums up its answers in one number. One step answers one batch."""

    def stepper(self, wrap: Callable[[Step], Step]) -> Step:
        return torch.no_grad()(wrap(self.eval()))


def between(least: int, most: int) -> int:
    return int(torch.randint(least, most + 1, ()))


def perceptron(widths: list[int], activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    first, *others = itertools.starmap(nn.Linear, itertools.pairwise(widths))
    return nn.Sequential(first, *(module for linear in others for module in (activation(), linear)))
