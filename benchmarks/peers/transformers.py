"""Transformers in eager PyTorch, under autocast. Our adapter's sides run this too, on a patched model."""

import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from .. import inputs, recipes
from ..inputs import Shape
from ..worker import Bench, Job, Loop
from .pytorch import fused_adamw
from .tensors import device_of, loop, put, wait
from .training import MakeOptimizer, autocast, train, update

Prepare = Callable[[Any], object]


def new_masked_lm(bench: Bench, shape: Shape) -> Any:
    torch.manual_seed(0)
    library: Any = transformers
    with torch.device(device_of(bench)):
        return library.BertForMaskedLM(library.BertConfig(**shape.bert_config())).train()


def eager_step(
    bench: Bench,
    model: Any,
    ids: Tensor,
    labels: Tensor,
    prepare: Prepare | None,
    make_optimizer: MakeOptimizer,
) -> Loop:
    if prepare:
        prepare(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = make_optimizer(parameters, lr=inputs.LEARNING_RATE, weight_decay=inputs.WEIGHT_DECAY)

    def step() -> Tensor:
        with autocast(bench):
            loss: Tensor = model(input_ids=ids, labels=labels).loss
        update(loss, parameters, optimizer, inputs.MAX_GRAD_NORM)
        return loss.detach()

    first = float(step())
    return loop(bench, step, lambda: bench.expect("last loss / first loss", float(step()) / first, 0.999))


def masked_lm_step(
    bench: Bench, shape: Shape, prepare: Prepare | None = None, make_optimizer: MakeOptimizer = fused_adamw
) -> Loop:
    shape = shape.scaled(bench.smoke)
    ids, labels = (put(bench, array) for array in inputs.masked_batch(shape))
    return eager_step(bench, new_masked_lm(bench, shape), ids, labels, prepare, make_optimizer)


def new_lora_classifier(bench: Bench, shape: Shape) -> Any:
    """Adapters of rank 8 on queries and values. B starts at random, so that A has a gradient to check."""
    import peft

    torch.manual_seed(0)
    library: Any = transformers
    adapters = peft.LoraConfig(
        task_type="SEQ_CLS", r=8, target_modules=["query", "value"], init_lora_weights=False
    )
    with torch.device(device_of(bench)):
        model = library.BertForSequenceClassification(library.BertConfig(**shape.bert_config()))
        return peft.get_peft_model(model, adapters).train()


def classified_batch(bench: Bench, shape: Shape) -> tuple[Tensor, Tensor]:
    """One class for all, so that a few steps lower the loss."""
    ids = put(bench, inputs.masked_batch(shape)[0])
    return ids, torch.zeros_like(ids[:, 0], dtype=torch.int64)


def lora_step(
    bench: Bench, shape: Shape, prepare: Prepare | None = None, make_optimizer: MakeOptimizer = fused_adamw
) -> Loop:
    shape = shape.scaled(bench.smoke)
    model = new_lora_classifier(bench, shape)
    return eager_step(bench, model, *classified_batch(bench, shape), prepare, make_optimizer)


def _read(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def _batches(
    bench: Bench, path: Path, tokenizer: Any, names: list[str], size: int, epochs: int
) -> list[dict[str, Tensor]]:
    """Shuffled, padded to their longest text, and on the device before the clock starts."""
    texts, categories = _read(path)
    encoded = tokenizer(texts, padding=True, return_tensors="np")
    ids, mask = encoded["input_ids"], encoded["attention_mask"]
    labels, rng = np.array([names.index(name) for name in categories]), np.random.default_rng(0)
    batches = []
    for order in (rng.permutation(len(texts)) for _ in range(epochs)):
        for rows in np.split(order, range(size, len(order), size)):
            longest = mask[rows].sum(axis=1).max()
            batch = {
                "input_ids": ids[rows, :longest],
                "attention_mask": mask[rows, :longest],
                "labels": labels[rows],
            }
            batches.append(
                {name: put(bench, np.ascontiguousarray(array), "int64") for name, array in batch.items()}
            )
    return batches


def banking77(
    bench: Bench, prepare: Prepare | None = None, make_optimizer: MakeOptimizer = fused_adamw
) -> Job:
    recipe = recipes.banking77(bench)
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model"])
    names = sorted(set(_read(recipe["data"])[1]))
    batches = _batches(bench, recipe["data"], tokenizer, names, recipe["batch_size"], recipe["epochs"])
    tests = _batches(bench, recipe["eval"], tokenizer, names, 1024, 1)

    def load() -> Any:
        torch.manual_seed(recipe["seed"])
        library: Any = transformers
        model = library.BertForSequenceClassification.from_pretrained(
            recipe["model"], num_labels=len(names), dtype=torch.float32
        )
        model.to(device_of(bench)).train()
        if prepare:
            prepare(model)
        return model

    def fit(model: Any, batches: list[dict[str, Tensor]]) -> None:
        train(
            bench,
            recipe,
            model.parameters(),
            make_optimizer,
            len(batches),
            lambda i: model(**batches[i]).loss,
        )
        wait(bench)

    # cuDNN plans attention anew for each shape, so every shape is seen once before the clock starts.
    fit(load(), list({batch["input_ids"].shape: batch for batch in batches}.values()))
    model = load()

    def finish() -> None:
        start = time.perf_counter()
        fit(model, batches)
        bench.facts |= {"seconds": time.perf_counter() - start, "steps": len(batches)}
        model.eval()
        with torch.no_grad(), autocast(bench):
            right = torch.cat([model(**batch).logits.argmax(1) == batch["labels"] for batch in tests])
        bench.facts["accuracy_percent"] = 100 * float(right.float().mean())

    return Job(finish)
