"""`rawkernels.model.torch`, in the programs that the peers run."""

from typing import Any

import numpy as np
import torch

import rawkernels.model.torch as adapter

from .. import inputs
from ..family_models import Model
from ..inputs import Arrays, Shape
from ..peers import deepspeed, families, pytorch, reference, transformers
from ..peers.tensors import fetch, loop, put
from ..peers.training import autocast
from ..worker import Bench, Job, Loop
from .adam import expect_first_update
from .families import loss_tolerance
from .layers import TOLERANCE
from .steps import LOSS_TOLERANCE, expect_same_step


def layer(bench: Bench, shape: Shape) -> Loop:
    shape = shape.scaled(bench.smoke)

    def results(dtype: str, dropout: float = inputs.DROPOUT) -> Arrays:
        work = deepspeed.layer_pass(bench, shape, adapter, dtype, dropout)
        torch.manual_seed(0)
        return fetch(work())

    def check() -> None:
        bench.expect_close(
            "error from our fp32, with dropout", results("float16"), results("float32"), TOLERANCE
        )
        x, dy = (inputs.activations(shape, "float16", seed) for seed in (0, 1))
        expected = reference.layer(bench, inputs.layer_weights(shape, "float16"), x, dy, shape.heads)
        bench.expect_close("error from PyTorch's fp32", results("float16", 0), expected, TOLERANCE)

    bench.check(check)
    return loop(bench, deepspeed.layer_pass(bench, shape, adapter))


def adam(bench: Bench, tensors: str) -> Loop:
    parameters = pytorch.adam_parameters(bench, tensors)
    optimizer = adapter.FusedAdam(parameters, lr=inputs.LEARNING_RATE, weight_decay=inputs.WEIGHT_DECAY)

    def flat(tensors: list[Any]) -> Any:
        return torch.cat(tensors).detach().cpu().numpy()

    def check() -> None:
        before, gradient = flat(parameters), flat([parameter.grad for parameter in parameters])
        optimizer.step()
        expect_first_update(bench, before, gradient, flat(parameters))

    bench.check(check)
    return loop(bench, optimizer.step)


def _gradients_by_part(model: Any) -> Arrays:
    """One array a layer, since some tensors, such as the keys' biases, have gradients of zero."""
    parts: dict[str, list[Any]] = {}
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    for name, gradient in sorted(fetch(trained).items()):
        part = name.removeprefix("base_model.model.").split(".")[:4]  # PEFT adds that prefix
        parts.setdefault(".".join(part), []).append(gradient.ravel())
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def _expect_like_unpatched(bench: Bench, model: Any, ids: Any, labels: Any, loss_tolerance: float) -> None:
    model.eval()
    losses = []
    for part, targets in zip(ids.split(4), labels.split(4), strict=True):  # all of it is large in fp32
        losses.append(model(input_ids=part, labels=targets).loss * len(part) / len(ids))
        losses[-1].backward()
    expected = fetch({"loss": torch.stack(losses).sum()}) | _gradients_by_part(model)
    model.zero_grad()
    adapter.patch(model)
    with autocast(bench):
        loss = model(input_ids=ids, labels=labels).loss
    loss.backward()
    got = fetch({"loss": loss}) | _gradients_by_part(model)
    expect_same_step(bench, "Transformers' fp32", got, expected, loss_tolerance)


def masked_lm_step(bench: Bench, shape: Shape) -> Loop:
    def check() -> None:
        scaled = shape.scaled(bench.smoke)
        ids, labels = (put(bench, array) for array in inputs.masked_batch(scaled))
        _expect_like_unpatched(bench, transformers.new_masked_lm(bench, scaled), ids, labels, LOSS_TOLERANCE)

    bench.check(check)
    return transformers.masked_lm_step(bench, shape, adapter.patch, adapter.FusedAdam)


def lora_step(bench: Bench, shape: Shape) -> Loop:
    def check() -> None:
        scaled = shape.scaled(bench.smoke)
        model = transformers.new_lora_classifier(bench, scaled)
        # This loss is no mean over thousands of tokens, so it is only as exact as a layer's output.
        _expect_like_unpatched(bench, model, *transformers.classified_batch(bench, scaled), TOLERANCE)

    bench.check(check)
    return transformers.lora_step(bench, shape, adapter.patch, adapter.FusedAdam)


def family_step(bench: Bench, model: Model) -> Loop:
    def check() -> None:
        checked = model.scaled(bench.smoke).shallow()
        ids, labels = (put(bench, array) for array in checked.batch())
        _expect_like_unpatched(bench, families.new_model(bench, checked), ids, labels, loss_tolerance(model))

    bench.check(check)
    return families.transformers_step(bench, model, prepare=adapter.patch, make_optimizer=adapter.FusedAdam)


def banking77(bench: Bench) -> Job:
    return transformers.banking77(bench, adapter.patch, adapter.FusedAdam)
