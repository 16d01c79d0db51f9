"""The eager PyTorch training loop that follows a recipe."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..worker import Bench
from .tensors import device_of

MakeOptimizer = Callable[..., torch.optim.Optimizer]


def autocast(bench: Bench) -> torch.autocast:
    return torch.autocast(device_of(bench), torch.bfloat16, enabled=not bench.settings.cpu)


def update(loss: Tensor, parameters: list[Tensor], optimizer: torch.optim.Optimizer, max_norm: float) -> None:
    torch.autograd.backward(loss)
    torch.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)


def train(
    bench: Bench,
    recipe: Mapping[str, Any],
    parameters: Iterable[Tensor],
    make_optimizer: MakeOptimizer,
    steps: int,
    loss_at: Callable[[int], Tensor],
) -> None:
    """Linear warm-up and decay, clipping, and weight decay on matrices only."""
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": recipe["weight_decay"]},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, warmup = make_optimizer(groups, lr=recipe["lr"]), round(recipe["warmup"] * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: step / warmup if step < warmup else (steps - step) / (steps - warmup)
    )
    for step in range(steps):
        with autocast(bench):
            loss = loss_at(step)
        update(loss, parameters, optimizer, recipe["max_grad_norm"])
        schedule.step()
