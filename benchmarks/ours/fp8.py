"""Training in FP8: a whole step, and the two real runs."""

import statistics
from typing import Any

from rawkernels.model import Bert, BertConfig, train

from .. import inputs, recipes
from ..inputs import DROPOUT, Arrays, Shape
from ..worker import Bench, Job, Loop
from . import device, steps

#: What rounding both operands costs a product of backward. The lowest gradient passes four in each layer.
_PRODUCT_ERROR = 0.06
_LOSS_TOLERANCE = 5e-3


def masked_lm_step(bench: Bench, shape: Shape) -> Loop:
    shape, backend = shape.scaled(bench.smoke), device.open_backend(bench)
    ids, labels = inputs.masked_batch(shape)
    expected: Arrays = {}

    def in_bf16() -> None:
        """The steps' own cases check that one against PyTorch."""
        twin = steps.new_bert(backend, shape, "bfloat16")
        loss = twin.forward(ids, None, labels)
        twin.backward()
        expected.update(device.fetch(backend, {"loss": loss, **twin.grads}))

    bench.check(in_bf16)
    device.release_memory(bench)
    config = BertConfig(**shape.bert_config(DROPOUT), fp8=True)
    bert = Bert(config, "mlm", backend=backend, dtype="bfloat16")
    trainer = steps.train_step(bert)
    device.release_memory(bench)

    def step() -> object:
        return trainer(ids, None, labels)

    first = device.fetch(backend, {"loss": step(), **(bert.grads if expected else {})})
    if expected:
        tolerance = _PRODUCT_ERROR * (4 * shape.layers) ** 0.5
        bench.expect_close(
            "first loss's error from our bf16", first, {"loss": expected["loss"]}, _LOSS_TOLERANCE
        )
        bench.expect_close("first gradient's error from our bf16", first, expected, tolerance)
    return steps.warm_loop(bench, backend, shape, step, float(first["loss"]))


def _train(bench: Bench, recipe: dict[str, Any], fp8: bool, **settings: Any) -> dict[str, Any]:
    settings |= {"backend": bench.backend_name, "dtype": "bf16", "fp8": fp8, "quiet": True}
    with bench.long_device_work():  # only the result counts, so this need not have the card to itself
        metrics: dict[str, Any] = train(**recipe | settings, out=bench.scratch / "run", overwrite=True)
    return metrics


def banking77(bench: Bench, fp8: bool) -> Job:
    recipe, seeds = recipes.banking77(bench), range(1 if bench.smoke else 5)
    scores = [100 * _train(bench, recipe, fp8, seed=seed)["eval_accuracy"] for seed in seeds]
    bench.facts |= {"accuracy_percent": statistics.mean(scores), "scores": scores}
    return Job()


def wikitext2(bench: Bench, fp8: bool) -> Job:
    recipe, count, records = recipes.wikitext2(bench), 10 if bench.smoke else 1000, list[dict[str, Any]]()
    metrics = _train(bench, recipe, fp8, max_steps=count, eval_every=count // 10, callback=records.append)
    curve = [[record["step"], record["eval_loss"]] for record in records if "eval_loss" in record]
    bench.facts |= {"eval_loss": metrics["eval_loss"], "curve": curve}
    return Job()
