import functools
import gc
import weakref

import numpy as np
import pytest
from support.closeness import assert_close, assert_same_bits
from support.packages import needs
from support.tiny_bert import LABELS, NO_DROPOUT, flat, gradients, random_batch, tiny_bert, tiny_config

from rawkernels._adam import _owners
from rawkernels.model import Adam, Bert, Lamb, Schedule, TrainStep
from rawkernels.model._network.batch import shape_of

LENGTHS = [(13, 4, 9), (3, 3), (140, 30), (12, 5, 9), (13, 4, 9), (3, 2)]
#: Each head and each type on a CPU, and every pair of them on a GPU.
heads_and_types = pytest.mark.parametrize(
    ("head", "dtype"),
    [
        *[("mlm", "fp32"), ("mlm", "fp16"), ("classify", "bf16")],
        *(
            pytest.param(*pair, marks=pytest.mark.gpu)
            for pair in [("classify", "fp32"), ("classify", "fp16"), ("mlm", "bf16")]
        ),
    ],
    indirect=["dtype"],
)


def trainee(backend, head="mlm", dtype="float32", kind=Adam, **changes):
    bert = tiny_bert(backend, head, dtype, **changes)
    biases = {"params": [name for name in bert.params if name.endswith("b")], "weight_decay": 0}
    options = {"weight_decay": 0.1, "max_grad_norm": 1.0, "schedule": Schedule(1, 30), "groups": [biases]}
    return bert, kind(bert.params, lr=1e-3, eps=1e-6, **options)


@heads_and_types
def test_same_bits_as_the_three_calls(backend, dtype, head):
    kind = Adam if head == "mlm" else Lamb
    (plain, optimizer), (bert, recorded) = (trainee(backend, head, dtype, kind) for _ in range(2))
    step, losses, expected = TrainStep(bert, recorded), [], []
    for seed, lengths in enumerate(LENGTHS * 2):
        batch = random_batch(head, lengths, seed)
        if seed == 8:  # settings that a graph holds by value
            optimizer.weight_decay = recorded.weight_decay = 0.5
        if seed == 10:
            plain.eval(), bert.eval()
        expected.append(float(plain.forward(*batch)))
        plain.backward()
        optimizer.step()
        losses.append(step(*batch))
        bert.evaluate(*random_batch(head))  # shares the workspace
    assert [float(loss) for loss in losses] == expected
    assert f"{losses[0]:.3f}" == f"{expected[0]:.3f}"
    assert_same_bits("weights", flat(bert.state_dict()), flat(plain.state_dict()))


def test_losses_with_dropout_equal_the_reference(backend):
    def losses(where):
        step = TrainStep(*trainee(where))
        return [float(step(*random_batch("mlm", LENGTHS[seed % 6], seed))) for seed in range(20)]

    np.testing.assert_allclose(losses(backend), losses("numpy"), rtol=1e-4)


@heads_and_types
def test_learns(backend, dtype, head):
    labels = LABELS if head == "classify" else None
    bert = Bert(tiny_config(num_hidden_layers=1), head, num_labels=labels, backend=backend, dtype=dtype)
    optimizer = Adam(bert.params, lr=5e-3, max_grad_norm=1.0)
    step = TrainStep(bert, optimizer)
    for seed in range(70):
        step(*random_batch(head, [6] * 24, seed))
    assert float(bert.evaluate(*random_batch(head, [6] * 64, 1000))) < 0.4  # by chance, 4.2 and 1.6
    assert (optimizer.loss_scale > 1) == (dtype == np.float16)


def test_fp16_scales_its_gradients_and_skips_overflows(backend):
    if np.float16 not in backend.dtypes:
        pytest.skip(f"The {backend.name} back end does not compute in fp16")
    bert, batch = tiny_bert(backend, "mlm", "float16", **NO_DROPOUT), random_batch("mlm")
    bert.forward(*batch)
    bert.backward()
    norm, start = np.linalg.norm(flat(gradients(bert))), flat(bert.state_dict())
    optimizer = Adam(bert.params)
    with pytest.raises(RuntimeError, match="older than this optimizer's loss scale"):
        optimizer.step()
    step = TrainStep(bert, optimizer)
    for _ in range(3):
        step(*batch, loss_weight=1e3)
    assert (optimizer.skipped_steps, optimizer.loss_scale) == (3, 2**14)
    assert_same_bits("weights", flat(bert.state_dict()), start)
    step(*batch)
    assert optimizer.grad_norm == pytest.approx(norm, 1e-2)


def test_resume_is_exact(backend, dtype):
    (bert, optimizer), (resumed, its_optimizer) = (trainee(backend, dtype=dtype) for _ in range(2))
    step, batches = TrainStep(bert, optimizer), [random_batch("mlm", n, i) for i, n in enumerate(LENGTHS)]
    for batch in batches[:3]:
        step(*batch)
    resumed.load_state_dict(bert.state_dict())
    resumed.passes = bert.passes
    its_optimizer.load_state_dict(optimizer.state_dict())
    its_step = TrainStep(resumed, its_optimizer)
    assert [float(its_step(*b)) for b in batches[3:]] == [float(step(*b)) for b in batches[3:]]
    assert_same_bits("weights", flat(resumed.state_dict()), flat(bert.state_dict()))


def test_accumulation_and_hooks(backend):
    (whole, optimizer), (bert, its_optimizer) = (trainee(backend, **NO_DROPOUT) for _ in range(2))
    seen = []
    step = TrainStep(
        bert, its_optimizer, lambda part: seen.append(backend.to_numpy(part)), lambda: seen.append(0)
    )
    for seed in range(3):
        batch = random_batch("mlm", (13, 4, 9, 7), seed)
        TrainStep(whole, optimizer)(*batch)
        seen.clear()
        for part in slice(0, 1), slice(1, 2), slice(2, 4):
            step(
                *(array[part] for array in batch),
                loss_weight=1 / np.sum(batch[2] >= 0),
                update=part.stop == 4,
            )
        *slices, last = seen
        assert (len(slices), last) == (4, 0)
        assert_same_bits("slices", np.concatenate(slices[::-1]), backend.to_numpy(bert.params.flat_grad))
        assert_close("gradients", flat(gradients(bert)), flat(gradients(whole)), 1e-4)
    assert its_optimizer.steps == 3
    assert_close("weights", flat(bert.state_dict()), flat(whole.state_dict()), 1e-5)


@pytest.mark.parametrize(
    ("head", "parts"), [("mlm", 1), ("multilabel", 1), ("regress", 1), ("tag", 1), ("embed", 1), ("embed", 2)]
)
def test_a_warm_step_neither_allocates_nor_waits(backend, dtype, monkeypatch, head, parts):
    bert, optimizer = trainee(backend, head, dtype=dtype)
    bert.reserve(3, 140, scored=200)
    step = functools.partial(TrainStep(bert, optimizer), parts=parts)
    batches = [random_batch(head, lengths) for lengths in LENGTHS]
    memory = bert._runner.workspace.memory
    for batch in batches:
        step(*batch)
    assert bert._runner.workspace.memory is memory

    gc.collect()  # earlier optimizers

    def refuse(*arguments, **options):
        raise AssertionError("called in a warm step")

    for name in "empty", "zeros", "synchronize", "record", "tensor_table":
        monkeypatch.setattr(backend, name, refuse)
    for batch in batches:
        step(*batch)
    if backend.name == "cuda":
        cuda = needs("cupy").cuda
        monkeypatch.setattr(backend, "to_numpy", refuse)
        sizes = []

        class Allocations(cuda.MemoryHook):
            name = "Allocations"

            def malloc_preprocess(self, **request):
                sizes.append(request["size"])

        with Allocations():
            for batch in batches:
                step(*batch)
        assert not sizes
    monkeypatch.undo()  # dropping the optimizer may wait


def test_graphs_go_with_the_workspace(backend):
    bert, optimizer = trainee(backend)
    step, batch = TrainStep(bert, optimizer), random_batch("mlm")
    step(*batch)
    old = weakref.ref(_owners([[bert._runner.workspace.memory]])[0])
    gc.disable()  # the memory must be free before the larger array is asked for
    try:
        bert.reserve(64, 128)
        assert old() is None
    finally:
        gc.enable()
    step(*batch)
    assert step.graphs == 2


def test_shapes_are_few_and_waste_little():
    assert shape_of("loss", 32 * 512, 32, 512, 2458)[1:5] == (16384, 32, 512, 2560)
    assert len({shape_of("loss", n, 32, n // 7, 32) for n in range(300, 700)}) == 5
    assert [shape_of("loss", 500, 32, n, 32).max_length for n in (0, 64, 65, 129)] == [64, 64, 128, 256]
    for tokens in range(2048, 70000, 37):
        shape = shape_of("loss", tokens, 600, 128, 1)
        assert tokens <= shape.tokens <= min(tokens * 17 / 16, tokens + (shape.sequences - 600) * 128)


def test_wrong_partners(backend):
    (bert, optimizer), (other, _) = trainee(backend), trainee(backend)
    with pytest.raises(ValueError, match="optimizer: got one for other parameters"):
        TrainStep(other, optimizer)
    with pytest.raises(TypeError, match="labels: got a NoneType"):
        TrainStep(bert, optimizer)(*random_batch("mlm")[:2])
    assert (bert.passes, optimizer.steps) == (0, 0)


def test_losses_are_read_together_from_either_side_of_a_new_slab(backend, monkeypatch):
    monkeypatch.setattr("rawkernels.model._network.runner._LOSSES_PER_SLAB", 3)
    bert, optimizer = trainee(backend)
    step = TrainStep(bert, optimizer)
    losses = [step(*random_batch("mlm", seed=seed)) for seed in range(5)]
    expected = list(map(float, losses))
    assert bert._runner.read_losses(losses) == expected and len(set(expected)) == 5
