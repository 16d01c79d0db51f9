"""Whole training steps, through `TrainStep`."""

import functools
import time
from collections.abc import Callable

import numpy as np

import rawkernels
from rawkernels.model import Adam, Bert, BertConfig, TrainStep

from .. import inputs
from ..inputs import DROPOUT, Arrays, Shape
from ..worker import Bench, Job, Loop
from . import device

#: Rounding adds up over the layers, so a whole model's worst gradient is further off than one layer's.
GRADIENT_TOLERANCE = 6e-2
LOSS_TOLERANCE = 2e-3


def new_bert(
    backend: rawkernels.Backend, shape: Shape, dtype: str, dropout: float = DROPOUT, head: str = "mlm"
) -> Bert:
    return Bert(BertConfig(**shape.bert_config(dropout)), head, backend=backend, dtype=dtype, seed=0)


def train_step(bert: Bert) -> TrainStep:
    options = {"weight_decay": inputs.WEIGHT_DECAY, "max_grad_norm": inputs.MAX_GRAD_NORM}
    return TrainStep(bert, Adam(bert.params, lr=inputs.LEARNING_RATE, **options))


def expect_same_step(
    bench: Bench, name: str, got: Arrays, expected: Arrays, loss_tolerance: float = LOSS_TOLERANCE
) -> None:
    """Both hold "loss" and the gradients."""
    bench.expect_close(f"loss error from {name}", got, {"loss": expected["loss"]}, loss_tolerance)
    bench.expect_close(f"gradient error from {name}", got, expected, GRADIENT_TOLERANCE)


def masked_lm_step(bench: Bench, shape: Shape, fp32_twin: bool = True) -> Loop:
    """Without `fp32_twin`, for a model that is too large in fp32, only PyTorch checks the gradients."""
    shape, backend = shape.scaled(bench.smoke), device.open_backend(bench)
    ids, labels = inputs.masked_batch(shape)
    twin: Arrays = {}

    def gradients(bert: Bert) -> Arrays:
        loss = bert.forward(ids, None, labels=labels)
        bert.backward()
        return device.fetch(backend, {"loss": loss, **bert.grads})

    def check_against_pytorch() -> None:
        from ..peers import reference

        bert = new_bert(backend, shape, "bfloat16", dropout=0)
        weights, got = bert.state_dict(), gradients(bert)
        del bert
        device.release_memory(bench)
        expect_same_step(
            bench, "PyTorch's fp32", got, reference.masked_lm(bench, weights, ids, labels, shape)
        )

    # The references go first and are freed, so that the card holds one model at a time.
    if not bench.settings.ours_only:
        bench.check(check_against_pytorch)
    if fp32_twin:
        bench.check(lambda: twin.update(gradients(new_bert(backend, shape, "float32"))))
    device.release_memory(bench)
    bert = new_bert(backend, shape, "bfloat16")
    trainer = train_step(bert)
    device.release_memory(bench)

    def step() -> object:
        return trainer(ids, None, labels)

    first = device.fetch(backend, {"loss": step(), **(bert.grads if twin else {})})
    if twin:
        expect_same_step(bench, "our fp32, with dropout", first, twin)
    first_loss = float(first["loss"])
    twin.clear()

    return warm_loop(bench, backend, shape, step, first_loss)


def warm_loop(
    bench: Bench, backend: rawkernels.Backend, shape: Shape, step: Callable[[], object], first_loss: float
) -> Loop:
    def finish() -> None:
        if not bench.smoke:
            bench.facts["peak_gb"] = device.held_gigabytes()
            bench.facts["allocations"] = device.count_allocations(lambda: [step() for _ in range(10)]) / 10
            backend.synchronize()
            if (waits := device.waits_for_device(lambda: [step() for _ in range(3)])) is not None:
                bench.facts["waits"] = int(waits)
        bench.expect("last loss / first loss", float(backend.to_numpy(step())) / first_loss, 0.999)

    return Loop(step, backend.synchronize, {"tokens_per_second": shape.tokens}, finish)


def embed_step(bench: Bench, shape: Shape) -> Loop:
    """Multiple-negatives ranking on the means of the tokens. `shape` counts both texts of each pair."""
    shape, backend = shape.scaled(bench.smoke, 8), device.open_backend(bench)
    ids, labels = inputs.paired_batch(shape)

    def check_against_pytorch() -> None:
        from ..peers import reference

        bert = new_bert(backend, shape, "bfloat16", 0, "embed")
        weights, trainer, results = bert.state_dict(), train_step(bert), {}
        for name, parts in ("PyTorch's fp32", 1), ("PyTorch's fp32, in parts", 4):
            loss = trainer(ids, None, labels, parts=parts)
            results[name] = device.fetch(backend, {"loss": loss, **bert.grads})
            bert.load_state_dict(weights)
        del bert, trainer
        device.release_memory(bench)
        expected = reference.embed(bench, weights, ids, shape)
        for name, got in results.items():
            expect_same_step(bench, name, got, expected)

    if not bench.settings.ours_only:
        bench.check(check_against_pytorch)
    step = functools.partial(
        train_step(new_bert(backend, shape, "bfloat16", head="embed")), ids, None, labels
    )
    device.release_memory(bench)
    return warm_loop(bench, backend, shape, step, float(step()))


def embed_step_in_parts(bench: Bench, shape: Shape, parts: int) -> Job:
    shape, backend = shape.scaled(bench.smoke, 8), device.open_backend(bench)
    ids, labels = inputs.paired_batch(shape)
    bert, parts = new_bert(backend, shape, "bfloat16", head="embed"), min(parts, shape.batch)
    step = functools.partial(train_step(bert), ids, None, labels, parts=parts)
    device.release_memory(bench)
    with bench.long_device_work():
        vectors = np.concatenate([backend.to_numpy(bert.logits(part)) for part in np.split(ids, parts)])
        bert.passes = 0  # for the same dropout
        first = device.fetch(backend, {"loss": step()})
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    logits = 20 * units[::2] @ units[1::2].T
    expected = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits.diagonal())
    bench.expect_close("loss error from NumPy's on all vectors", first, {"loss": expected}, LOSS_TOLERANCE)

    def finish() -> None:
        start = time.perf_counter()
        step()
        backend.synchronize()
        bench.facts["ms"] = 1e3 * (time.perf_counter() - start)
        if not bench.smoke:
            bench.facts["peak_gb"] = device.held_gigabytes()

    return Job(finish)


def classifier_step(bench: Bench, shape: Shape, frozen: int | None = None) -> Loop:
    """With `frozen`, the embeddings and so many of the lowest layers do not train."""
    shape, backend = shape.scaled(bench.smoke), device.open_backend(bench)
    ids = inputs.masked_batch(shape)[0]
    labels = ids[:, 0] % 2
    bert = Bert(BertConfig(**shape.bert_config()), "classify", backend=backend, dtype="bfloat16")

    def gradients() -> Arrays:
        bert.passes = 0
        loss = bert.forward(ids, None, labels)
        bert.backward()
        return device.fetch(
            backend, {"loss": loss} | {n: g for n, g in bert.grads.items() if n not in bert.frozen}
        )

    if frozen is not None:
        expected = gradients()
        bert.freeze("embeddings", *(f"layers.{depth}" for depth in range(min(frozen, shape.layers - 1))))
        got = gradients()
        expect_same_step(bench, "the step with none frozen", got, {name: expected[name] for name in got})
    bench.facts["workspace_gb"] = bert.workspace_size(shape.batch, shape.length) / 1e9
    trainer = train_step(bert)
    return Loop(lambda: trainer(ids, None, labels), backend.synchronize)
