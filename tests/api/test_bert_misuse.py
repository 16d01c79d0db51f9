"""Calls out of order, hooks, threads, memory and copies: right, or clearly refused."""

import numpy as np
import pytest
from support.closeness import assert_all_same_bits, assert_same_bits
from support.hardships import at_most, both_copies, together
from support.tiny_bert import gradients, random_batch, tiny_bert

from rawkernels.model import Adam, Lamb, Schedule, TrainStep

BATCH = random_batch("mlm")


@pytest.fixture
def bert(backend):
    return tiny_bert(backend, "mlm", num_hidden_layers=1)


def test_calls_out_of_order(bert):
    optimizer = Adam(bert.params)
    for intruder, message in [
        (bert.backward, "expected forward with labels"),
        (lambda: bert.encode(BATCH[0]), "expected forward with labels"),
        (lambda: bert.evaluate(*BATCH), "expected forward with labels"),
        (lambda: bert.reserve(64, 128), "expected forward with labels"),
        (lambda: TrainStep(bert, optimizer)(*BATCH), "expected forward with labels"),
        (optimizer.step, "the weights have changed"),
        (lambda: together(bert.backend, lambda: bert.forward(*BATCH)), "another thread"),
    ]:
        bert.forward(*BATCH)
        intruder()
        with pytest.raises(RuntimeError, match=message):
            bert.backward()


def test_labels_need_a_head():
    with pytest.raises(ValueError, match="without a head"):
        tiny_bert("numpy", None).forward(*BATCH)


def test_a_hook_may_read_the_model_but_not_run_it(bert):
    optimizer, seen = Adam(bert.params), []
    for intruder in lambda: bert.encode(BATCH[0]), lambda: bert.reserve(64, 128), optimizer.step:
        bert.forward(*BATCH)
        with pytest.raises(RuntimeError, match="a call from within another"):
            bert.backward(on_gradients=lambda _, call=intruder: call())
        with pytest.raises(RuntimeError, match="a call from within another"):
            TrainStep(bert, optimizer, before_update=intruder)(*BATCH)
    bert.forward(*BATCH)
    with pytest.raises(TypeError, match="on_gradients: got 5"):
        bert.backward(on_gradients=5)
    bert.backward(on_gradients=lambda _: seen.append((optimizer.loss_scale, len(bert.state_dict()))))
    assert optimizer.steps == 0 and seen == [(1, len(bert.params))] * 3


def test_optimizers_share_a_dynamic_loss_scale_only_by_turns():
    bert = tiny_bert("numpy", "mlm")
    first, second = (Adam(bert.params, loss_scale="dynamic") for _ in range(2))
    for one, other in (first, second), (second, first):
        bert.forward(*random_batch("mlm"))
        bert.backward()
        one.step()
        for grads in None, bert.grads:
            with pytest.raises(RuntimeError, match="another optimizer has already stepped"):
                other.step(grads)
    assert first.steps == second.steps == 1


def test_an_optimizer_whose_loss_scale_another_has_replaced(bert):
    older, newer = Adam(bert.params), Adam(bert.params, loss_scale=1024)
    with pytest.raises(RuntimeError, match="a newer optimizer"):
        TrainStep(bert, older)(*BATCH)
    TrainStep(bert, newer)(*BATCH)
    assert (older.steps, newer.steps) == (0, 1)


def test_threads_take_turns_to_train_and_to_evaluate(backend):
    def trainer():
        bert = tiny_bert(backend, "mlm", num_hidden_layers=1)
        step = TrainStep(bert, Adam(bert.params))
        return bert, lambda: [step(*BATCH) for _ in range(4)]

    (alone, train_alone), (shared, train) = trainer(), trainer()
    expected = [float(loss) for _ in range(2) for loss in train_alone()]
    others = [random_batch("mlm", [length] * 2) for length in (3, 20, 60)]
    *losses, _ = together(backend, train, train, lambda: [shared.evaluate(*batch) for batch in others])
    assert sorted(float(loss) for part in losses for loss in part) == sorted(expected)
    assert_all_same_bits(shared.state_dict(), alone.state_dict())


def test_running_out_of_memory_loses_nothing(backend):
    bert, untroubled = (tiny_bert(backend, "mlm", num_hidden_layers=1) for _ in range(2))
    steps, large = [TrainStep(m, Adam(m.params)) for m in (bert, untroubled)], random_batch("mlm", [160] * 64)
    for step in steps:
        step(*BATCH, update=False)
    with at_most(backend, 2**20):
        for call, advice in [
            (lambda: steps[0](*large), "workspace.*lower the batch size.*gelu_checkpoint"),
            (lambda: bert.reserve(64, 160), "workspace.*gelu_checkpoint"),
            (lambda: bert.evaluate(*large), "workspace.*lower the batch size or the sequence length$"),
            (lambda: bert.logits(large[0]), "a result; lower the batch size"),
        ]:
            with pytest.raises(MemoryError, match=rf"Could not allocate [\d,]+ bytes.*{advice}"):
                call()
    assert float(steps[0](*BATCH)) == float(steps[1](*BATCH))
    assert_all_same_bits(bert.state_dict(), untroubled.state_dict())
    with pytest.raises(ValueError, match="tokens, expected at most 67,108,864"):
        bert.reserve(2**20, 128)


@both_copies
@pytest.mark.parametrize(("kind", "dtype"), [(Adam, "float16"), (Lamb, "float32")])
def test_a_copy_of_a_whole_run_goes_on_alone_with_the_same_bits(backend, kind, dtype, duplicate):
    bert = tiny_bert(backend, "mlm", dtype, num_hidden_layers=1)
    step = TrainStep(bert, kind(bert.params, schedule=Schedule(1, 9), max_grad_norm=1.0))
    for update in True, True, False:
        step(*BATCH, update=update)
    twin, its_step = duplicate((bert, step))
    assert_all_same_bits(gradients(twin), gradients(bert))
    expected = np.array([float(step(*BATCH)) for _ in range(2)])
    assert_same_bits("losses", np.array([float(its_step(*BATCH)) for _ in range(2)]), expected)
    assert_all_same_bits(twin.state_dict(), bert.state_dict())
