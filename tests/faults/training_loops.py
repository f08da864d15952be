"""Training loops as people write them, put together at random. They are in float64, so that drift stands out."""

import copy
import functools
import random
from typing import NamedTuple

import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler, swa_utils

WIDTH, CLASSES, ROWS = 8, 3, 6


class Logged(optim.AdamW):
    """A subclass, whose step has another inside it."""

    def step(self, closure=None):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        return super().step(closure)


class Homemade(optim.Optimizer):
    """A third party's, which counts in Python and makes its state anew on each step."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.clock = [0]

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.clock[0] += 1
        for group in self.param_groups:
            for weight in [weight for weight in group["params"] if weight.grad is not None]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["mean"] = state.get("mean", 0) * 0.5 + weight.grad
                weight.sub_(state["mean"], alpha=group["lr"] * (1 / state["count"] + 1 / self.clock[0]))
        return loss


class Warmup:
    count = 0


class Opaque(optim.SGD):
    """A third party's, with state in an object of its own."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, momentum=0.9)
        self.warmup = Warmup()

    def step(self, closure=None):
        loss = closure and closure()
        self.warmup.count += 1
        self.param_groups[0]["momentum"] = 0.9 - 0.5 / self.warmup.count
        super().step()
        return loss


_STOCK = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
OPTIMIZERS = {name: getattr(optim, name) for name in _STOCK} | {
    "momentum": functools.partial(optim.SGD, momentum=0.9, dampening=0.1),
    "one by one": functools.partial(optim.NAdam, foreach=False),
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "fused momentum": functools.partial(optim.SGD, momentum=0.9, fused=True),
    "subclass": Logged,
    "homemade": Homemade,
    "opaque": Opaque,
}
SCHEDULES = {
    "decay": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 8),
}


class Loop(NamedTuple):
    optimizer: str = "Adam"
    #: With few words the whole step is one program, and with many the update is another.
    words: int = 2100
    has_statistics: bool = False
    selects: bool = False
    scales: bool = False
    clips: bool = False
    has_closure: bool = False
    accumulates: int = 1
    clears_last: bool = False
    average: str | None = None
    schedule: str | None = None
    #: The batch on which the hidden layer begins to learn.
    thaws_at: int = 0
    #: 0 for never.
    reads_every: int = 1
    is_compiled: bool = False
    #: How each cut runs, or None to leave that to limber.
    unit: str | None = "program"

    @classmethod
    def drawn(cls, choices: random.Random) -> "Loop":
        def chance(share):
            return choices.random() < share

        scales, accumulates = chance(0.35), choices.choice([1, 1, 2, 3])
        return cls(
            optimizer := choices.choice(list(OPTIMIZERS)),
            words=10 if chance(0.25) else 2100,
            has_statistics=chance(0.5),
            selects=chance(0.25),
            scales=scales,
            clips=chance(0.3),
            has_closure=not scales and chance(0.25),
            accumulates=accumulates,
            clears_last=accumulates > 1 and chance(0.7),
            average=choices.choice([None, None, "module", "by hand"]),
            schedule=choices.choice([None, *SCHEDULES]),
            thaws_at=choices.choice([0, 0, 2, 3]) * (optimizer != "fused momentum"),  # PyTorch's cannot take that
            reads_every=choices.choice([0, 0, 1, 1, 2, 3]),
            is_compiled=chance(0.2),
            unit=choices.choice([None, "program", "pieces", "haste"]),
        )


class Model(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.embedding = nn.Embedding(loop.words, WIDTH)
        self.hidden = nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(WIDTH) if loop.has_statistics else None
        self.head = nn.Linear(WIDTH, CLASSES)
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.positions = None

    def forward(self, ids):
        x = self.embedding(ids)
        if self.positions is None:  # a cache that the first batch fills, whether it is good or bad
            self.positions = torch.arange(WIDTH, dtype=x.dtype, device=x.device).sin_()
        x = self.hidden(x + self.positions)
        if self.norm is not None:
            self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
            x = self.norm(x)
        return self.head(x.tanh() - self.centre)


class Training:
    """One loop on one device."""

    def __init__(self, loop, device):
        torch.manual_seed(0)
        self.loop, self.device, self.model = loop, device, Model(loop).double().to(device)
        self.forward = torch.compile(self.model) if loop.is_compiled and device != "cpu" else self.model
        self.optimizer = OPTIMIZERS[loop.optimizer](self.model.parameters(), lr=0.02)
        self.scaler = torch.amp.GradScaler(device, growth_interval=2, enabled=loop.scales)
        self.schedule = loop.schedule and SCHEDULES[loop.schedule](self.optimizer)
        self.average = swa_utils.AveragedModel(self.model) if loop.average == "module" else None
        self.mean = self.model.head.weight.detach().clone()
        #: How many backward passes have begun, and how far the last batch has come.
        self.passes, self.phase = 0, "before"

    def loss(self, i, mistake):
        generator = torch.Generator().manual_seed(i)
        ids, labels = torch.randint(10, (ROWS,), generator=generator), torch.arange(i, i + ROWS) % CLASSES
        ids[2] += self.loop.words * (mistake == "id")
        labels[labels.argmax()] += mistake == "label"
        scores, labels = self.forward(ids.to(self.device)), labels.to(self.device)
        if self.loop.selects:
            kept = labels > 0
            scores, labels = scores[kept], labels[kept]
        loss = functional.cross_entropy(scores, labels)
        self.passes += 1
        self.scaler.scale(loss).backward()
        return loss

    def batch(self, i, mistake=None):
        loop, self.phase = self.loop, "before"
        self.model.hidden.requires_grad_(i >= loop.thaws_at)
        if i % loop.accumulates == 0 and not loop.clears_last:
            self.optimizer.zero_grad()
        if (i + 1) % loop.accumulates:
            loss = self.loss(i, mistake)
        else:
            loss = self.step(functools.partial(self.loss, i, mistake))
        self.phase = "after"
        if loop.reads_every and i % loop.reads_every == 0:
            loss.item()

    def step(self, evaluate):
        def gradients():
            loss = evaluate()
            self.phase = "updating"
            if self.loop.clips:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            return loss

        if self.loop.has_closure:
            self.phase = "updating"
            loss = self.optimizer.step(gradients)
        else:
            loss = gradients()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.loop.clears_last:
            self.optimizer.zero_grad()
        if self.schedule:
            self.schedule.step()
        if self.average:
            self.average.update_parameters(self.model)
        elif self.loop.average:
            self.mean = 0.8 * self.mean + 0.2 * self.model.head.weight.detach()
        return loss

    def learned(self):
        """All that only a step changes, on the CPU."""
        weights, optimizer = list(self.model.parameters()), self.optimizer
        return _on_host(
            {
                "weights": weights,
                "state": [optimizer.state.get(weight, {}) for weight in weights],
                "settings": {name: v for name, v in optimizer.param_groups[0].items() if isinstance(v, int | float)},
                "clocks": (getattr(optimizer, "clock", [0]), getattr(optimizer, "warmup", Warmup).count),
                "scaler": self.scaler.state_dict(),
                "epoch": self.schedule.last_epoch if self.schedule else 0,
                "average": self.average.state_dict() if self.average else {},
                "mean": self.mean,
            }
        )

    def state(self):
        gradients = [weight.grad for weight in self.model.parameters()]
        return self.learned() | _on_host({"gradients": gradients, "buffers": dict(self.model.named_buffers())})

    def tidy(self):
        """Clears what Ctrl-C can leave half done in PyTorch's own Python, on any device."""
        self.optimizer.zero_grad()
        self.scaler = _with_state(torch.amp.GradScaler(self.device, enabled=self.loop.scales), self.scaler)
        if self.phase == "updating":
            torch.set_grad_enabled(True)
            for name in {"grad_scale", "found_inf"} & vars(self.optimizer).keys():
                delattr(self.optimizer, name)
            states = self.optimizer.state
            if len({len(state) for state in states.values()}) > 1 or len(states) < 2:
                states.clear()

    def on_cpu(self):
        """A loop on the CPU that takes up where this one is."""
        twin, state = Training(self.loop, "cpu"), self.state()
        twin.model.load_state_dict(self.model.state_dict())
        twin.optimizer.state.update(zip(twin.model.parameters(), state["state"]))
        twin.optimizer.param_groups[0].update(state["settings"])
        for name in {"clock", "warmup"} & vars(self.optimizer).keys():
            setattr(twin.optimizer, name, copy.copy(getattr(self.optimizer, name)))
        for name in ("scaler", "schedule", "average"):
            if getattr(self, name):
                _with_state(getattr(twin, name), getattr(self, name))
        twin.mean = state["mean"]
        return twin


def _with_state(target, source):
    target.load_state_dict(source.state_dict())
    return target


def _on_host(tree):
    if isinstance(tree, dict):
        return {name: _on_host(item) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [*map(_on_host, tree)]
    return tree.detach().to("cpu", copy=True) if isinstance(tree, torch.Tensor) else tree
