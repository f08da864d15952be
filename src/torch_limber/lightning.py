"""Lightning on limber: `Trainer(strategy=LimberStrategy())`. Needs the `lightning` extra."""

from ._src.integrations.lightning import LimberAccelerator, LimberDDPStrategy, LimberStrategy

__all__ = ["LimberAccelerator", "LimberDDPStrategy", "LimberStrategy"]
