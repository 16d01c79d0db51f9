"""A training step of any family, through `TrainStep`."""

from rawkernels.model import Bert, BertConfig

from ..family_models import Model
from ..inputs import Arrays
from ..worker import Bench, Loop
from . import device
from .layers import TOLERANCE
from .steps import LOSS_TOLERANCE, expect_same_step, train_step


def loss_tolerance(model: Model) -> float:
    """A loss that is no mean over thousands of tokens is only as exact as a layer's output."""
    return LOSS_TOLERANCE if model.head == "mlm" else TOLERANCE


def step(bench: Bench, model: Model) -> Loop:
    """The checks take the model's first layers, at the timed shape."""
    model, backend = model.scaled(bench.smoke), device.open_backend(bench)
    ids, labels = model.batch()

    def new_bert(model: Model, dtype: str = "bfloat16") -> Bert:
        return Bert(BertConfig.from_pretrained(model.folder(bench)), model.head, backend=backend, dtype=dtype)

    def gradients(bert: Bert) -> Arrays:
        loss = bert.forward(ids, None, labels)
        bert.backward()
        return device.fetch(backend, {"loss": loss, **bert.grads})

    def check_against_fp32() -> None:
        got, expected = (gradients(new_bert(model.shallow(), dtype)) for dtype in ("bfloat16", "float32"))
        expect_same_step(bench, "our fp32, with dropout", got, expected, loss_tolerance(model))

    def check_against_transformers() -> None:
        from ..peers.families import save_gradients

        bert, folder = new_bert(model.shallow()).eval(), bench.scratch / "checked"
        bert.save_pretrained(folder)
        expected = save_gradients(bench, model, folder)
        expected |= Bert.from_pretrained(folder, model.head, backend="numpy").state_dict()
        expect_same_step(bench, "Transformers' fp32", gradients(bert), expected, loss_tolerance(model))

    for check in check_against_fp32, *([] if bench.settings.ours_only else [check_against_transformers]):
        bench.check(check)
        device.release_memory(bench)
    trainer = train_step(new_bert(model))
    device.release_memory(bench)

    def loss() -> float:
        return float(backend.to_numpy(trainer(ids, None, labels)))

    first_loss = loss()

    def finish() -> None:
        if not bench.smoke:
            bench.facts["peak_gb"] = device.held_gigabytes()
        bench.expect("last loss / first loss", loss() / first_loss, 0.999)

    amounts = {"tokens_per_second": ids.size}
    return Loop(lambda: trainer(ids, None, labels), backend.synchronize, amounts, finish)
