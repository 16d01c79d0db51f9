import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.tiny_bert import flat, gradients, random_batch, tiny_bert

from rawkernels.model import LayerConfig, TransformerLayer, profile, tune
from rawkernels.model._api.profile import KernelTime, Profile
from rawkernels.model._cli import main


def test_a_profile_covers_the_step_and_leaves_the_model_alone(backend):
    bert = tiny_bert(backend, "mlm")
    start = flat(bert.state_dict())
    bert.forward(*random_batch("mlm"))
    result = profile(bert, 2, 16)
    for part in "embed", "attention", "cross_entropy", "adam":
        assert part in str(result)
    assert result.kernels[0].seconds == max(kernel.seconds for kernel in result.kernels) > 0
    assert "adam" not in str(profile(bert.eval(), 2, 16))
    assert_same_bits("weights", flat(bert.state_dict()), start)
    assert bert.passes == 1 and not flat(gradients(bert)).any()
    bert.backward()


@pytest.mark.parametrize(
    ("task", "loss"),
    [
        ("multilabel", "cell_loss"),
        ("regress", "cell_loss"),
        ("rerank", "cell_loss"),
        ("tag", "cross_entropy"),
        ("train-embed", "l2_normalize_backward"),
        ("embed", None),
    ],
)
def test_each_task_has_its_own_step(tmp_path, capsys, task, loss):
    tiny_bert("numpy", None).save_pretrained(tmp_path)
    sizes = ["--batch-size", "3", "--seq-length", "8"]
    assert main(["profile", "--model", str(tmp_path), "--backend", "numpy", "--task", task, *sizes]) == 0
    table = capsys.readouterr().out
    assert "adam" in table and loss in table if loss else "adam" not in table


def test_the_twin_has_the_models_loss(backend):
    assert "cosent" in str(profile(tiny_bert(backend, "embed").set_loss("cosent"), 4, 8))


def test_a_layers_products_are_counted():
    kernels = profile(TransformerLayer(LayerConfig(16, 2, 64), backend="numpy"), 3, 5).kernels
    products = [kernel for kernel in kernels if kernel.flops]
    assert sum(kernel.calls for kernel in products) == 12
    assert sum(kernel.flops for kernel in products) == 3 * 2 * 15 * 12 * 16**2


def test_each_kernel_is_held_against_the_limit_that_binds_it():
    kernels = [
        KernelTime("product", 2, 3e-3, 12 * 10**11, 10**8),
        KernelTime("norm", 1, 1e-3, 10**6, 27 * 10**8),
    ]
    assert [line.split() for line in str(Profile("title", kernels, 8e14, 3e12)).splitlines()[3:]] == [
        ["product", "2", "3.000", "75.0%", "400", "TFLOP/s", "50%"],
        ["norm", "1", "1.000", "25.0%", "2.70", "TB/s", "90%"],
        ["total", "3", "4.000"],
    ]


def test_commands(backend, tmp_path, capsys, monkeypatch):
    tiny_bert("numpy", None).save_pretrained(tmp_path)
    subject = ["--model", str(tmp_path), "--backend", backend.spec, "--batch-size", "2"]
    assert main(["profile", *subject, "--task", "classify", "--seq-length", "16"]) == 0
    assert "2 x 16 tokens" in capsys.readouterr().out
    assert main(["profile", *subject, "--seq-length", "161"]) == 1
    assert "seq_length: got 161, expected at most 160" in capsys.readouterr().err
    if backend.name != "cuda":
        assert main(["tune", *subject]) == 0
        assert "nothing to choose" in capsys.readouterr().out
        assert main(["tune", *subject, "--unpin", "anything"]) == 1
        return
    monkeypatch.setattr(backend._gpu.choices, "path", tmp_path / "choices.json")
    monkeypatch.setattr(backend._gpu.choices, "kernels", {})
    tuning = tune(TransformerLayer(LayerConfig(64, 2, 64), backend=backend, dtype="float16"), 2, 16)
    product = next(iter(tuning.times))
    assert product in str(tuning)
    for change, listed in (["--unpin", product], False), (["--pin", product, "cublaslt:0"], True):
        assert main(["tune", *subject, *change]) == main(["tune", *subject, "--list"]) == 0
        assert (f"{product}: " in capsys.readouterr().out) == listed


def test_only_our_models():
    with pytest.raises(TypeError, match="model: got a dict"):
        tune({}, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "name"), [(1000, "fetch_pinned"), (100_000, "memcpy from the host")])
def test_an_upload_has_a_row_of_its_own(backend, size, name):
    launches = backend.time_kernels(lambda: backend.asarray(np.ones(size, np.float32)))
    assert [launch.kernel for launch in launches] == [name]
