"""The pretraining recipe in PyTorch, from the command's own starting weights and on its batches."""

import numpy as np
import torch
from torch import Tensor

import rawkernels
from rawkernels.model._data.batches import Batch, in_order
from rawkernels.model._tasks._settings import Settings
from rawkernels.model._training.job import prepare

from .. import recipes
from ..inputs import UNSCORED
from ..worker import Bench, Job
from . import formulas
from .pytorch import fused_adamw
from .tensors import put, put_all, put_scored
from .training import autocast, train


def wikitext2(bench: Bench) -> Job:
    recipe = recipes.wikitext2(bench)
    job = prepare(Settings(**recipe), rawkernels.get_backend("numpy"))
    assert job.held_out is not None
    config, weights = job.bert.config, put_all(bench, job.bert.state_dict(), "float32")
    layers = formulas.split_layers(weights, config.num_hidden_layers)

    def padded(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
        ids, labels = np.zeros(real.shape, np.int64), np.full(real.shape, UNSCORED)
        ids[real], labels[real] = batch.ids, batch.labels
        return put(bench, ids), *put_scored(bench, labels), None if real.all() else put(bench, real)

    batches = [padded(job.batches.at(step)) for step in range(job.steps)]
    held_out = [padded(batch) for batch in in_order(job.held_out.data, recipe["batch_size"])]

    def loss(batch: tuple[Tensor, Tensor, Tensor, Tensor | None], dropout: float) -> Tensor:
        ids, rows, labels, keys = batch
        return formulas.masked_lm(
            weights, layers, ids, rows, labels, config.num_attention_heads, dropout, keys
        )

    with bench.long_device_work():  # only the loss counts, so this need not have the card to itself
        torch.manual_seed(0)
        dropout = config.hidden_dropout_prob
        train(bench, recipe, weights.values(), fused_adamw, len(batches), lambda i: loss(batches[i], dropout))
        with torch.no_grad(), autocast(bench):
            total = sum(float(loss(batch, 0.0)) * len(batch[1]) for batch in held_out)
        bench.facts["eval_loss"] = total / sum(len(batch[1]) for batch in held_out)

    return Job()
