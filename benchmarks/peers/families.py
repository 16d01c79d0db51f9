"""A training step of the encoders after BERT: Transformers' own, and lean ones for the best PyTorch."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import inputs
from ..family_models import Model
from ..inputs import Arrays
from ..worker import Bench, Loop
from . import family_formulas, pytorch
from .tensors import device_of, fetch, put, put_scored
from .training import MakeOptimizer, autocast, update
from .transformers import Prepare, eager_step

_CLASSES = {
    "mlm": "AutoModelForMaskedLM",
    "classify": "AutoModelForSequenceClassification",
    "embed": "AutoModel",
}


def new_model(bench: Bench, model: Model) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(model.folder(bench))
    with torch.device(device_of(bench)):
        return getattr(transformers, _CLASSES[model.head]).from_config(config).train()


def _own_loss(bench: Bench, model: Model, theirs: Any) -> Tensor:
    ids, labels = (put(bench, array) for array in model.batch())
    if model.head == "embed":
        return family_formulas.ranking_loss(theirs(input_ids=ids, use_cache=False).last_hidden_state)
    loss: Tensor = theirs(input_ids=ids, labels=labels).loss
    return loss


def save_gradients(bench: Bench, model: Model, folder: Path) -> Arrays:
    """Replaces the weights in `folder` with their fp32 gradients without dropout, and returns the loss."""
    theirs = getattr(transformers, _CLASSES[model.head]).from_pretrained(folder, dtype=torch.float32)
    loss = _own_loss(bench, model, theirs.to(device_of(bench)).eval())
    torch.autograd.backward(loss)
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.cpu().save_pretrained(folder)
    torch.cuda.empty_cache()
    return fetch({"loss": loss})


def transformers_step(
    bench: Bench,
    model: Model,
    compile_layers: bool = False,
    prepare: Prepare | None = None,
    make_optimizer: MakeOptimizer = pytorch.fused_adamw,
) -> Loop:
    model = model.scaled(bench.smoke)
    theirs = new_model(bench, model)
    for layer in theirs.base_model.encoder.layer if compile_layers else ():
        layer.forward = pytorch.compiled(bench, layer.forward)
    ids, labels = (put(bench, array) for array in model.batch())
    work = eager_step(bench, theirs, ids, labels, prepare, make_optimizer)
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()  # the compiler's buffers are not the step's
        work.step()
        bench.facts["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return work


def lean_step(bench: Bench, model: Model, kernel: str) -> Loop:
    """Compiled blocks on Transformers' weights, with clipping and fused AdamW, all in one graph."""
    model = model.scaled(bench.smoke)
    theirs, (host_ids, host_labels) = new_model(bench, model), model.batch()
    ids, parameters = put(bench, host_ids), list(theirs.parameters())
    if model.head == "mlm":
        forward = family_formulas.modernbert(bench, theirs, ids, *put_scored(bench, host_labels))
    else:
        forward = family_formulas.qwen3(bench, theirs, ids)
    with torch.no_grad():
        expected = float(_own_loss(bench, model, theirs))
    optimizer, losses = pytorch.fused_adamw(parameters, capturable=not bench.smoke), []

    def step() -> dict[str, Tensor]:
        with autocast(bench):
            loss = forward()
        update(loss, parameters, optimizer, inputs.MAX_GRAD_NORM)
        losses.append(loss.detach())
        return {"loss": losses[-1]}

    work = pytorch.graphed(bench, kernel, step)
    bench.expect("first loss's error from Transformers' fp32", abs(float(losses[0]) / expected - 1), 2e-2)
    return work
