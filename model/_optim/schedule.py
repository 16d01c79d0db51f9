"""How the learning rate changes over a run."""

import math
from dataclasses import dataclass
from typing import Literal

from rawkernels._checks import as_choice, as_integer


@dataclass(frozen=True)
class Schedule:
    """A factor that rises from 0 to 1 over `warmup_steps`, then decays to 0 at `total_steps`.

    It is called with the number of steps already taken. Without `total_steps` it stays at 1.
    """

    warmup_steps: int = 0
    total_steps: int | None = None
    decay: Literal["linear", "cosine", "constant"] = "linear"

    def __post_init__(self) -> None:
        as_integer("warmup_steps", self.warmup_steps, 0)
        as_choice("decay", self.decay, ("linear", "cosine", "constant"))
        if self.total_steps is not None:
            as_integer("total_steps", self.total_steps, self.warmup_steps)

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return step / self.warmup_steps
        if self.total_steps is None or self.decay == "constant":
            return 1.0
        left = max(0, self.total_steps - step) / max(1, self.total_steps - self.warmup_steps)
        return left if self.decay == "linear" else (1 - math.cos(math.pi * left)) / 2
