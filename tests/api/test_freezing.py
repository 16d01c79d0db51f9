import copy

import numpy as np
import pytest
from support.closeness import assert_all_same_bits, assert_close, assert_same_bits
from support.hardships import guarded, poisoned
from support.tiny_bert import gradients, random_batch, tiny_bert, tiny_config

from rawkernels.model import Adam, Bert, Lamb, TrainStep

LOWER = "embeddings", "layers.0"
CHOICES = {
    "lower": LOWER,
    "all but the head": ("embeddings", "layers"),
    "the middle": ("layers.1",),
    "the top": ("layers.2", "head"),
    "tables": ("embeddings.words", "embeddings.types"),
    "single tensors": (*LOWER, "layers.1.attn_qkvw", "layers.1.inter_b", "layers.2.norm_w", "head.out_b"),
}


def after_backward(bert, batch):
    bert.passes = 0
    loss = float(bert(*batch))
    bert.backward()
    return loss, gradients(bert)


@pytest.mark.parametrize("parts", CHOICES.values(), ids=CHOICES)
@pytest.mark.parametrize(("head", "lean"), [("classify", False), ("mlm", True)])
def test_the_other_gradients_stay_as_they_were(backend, head, lean, parts):
    batch = random_batch(head)
    flags = dict.fromkeys(("normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"), lean)
    bert = tiny_bert(backend, head, num_hidden_layers=3, **flags)
    expected_loss, expected = after_backward(bert, batch)
    with poisoned(backend):
        loss, actual = after_backward(copy.deepcopy(bert.freeze(*parts)), batch)
    assert loss == pytest.approx(expected_loss, 1e-6)
    for name, gradient in actual.items():
        assert_close(name, gradient, expected[name] * (name not in bert.frozen), 1e-5)
    with guarded(backend):
        assert_all_same_bits(after_backward(copy.deepcopy(bert), batch)[1], actual)
    assert_all_same_bits(after_backward(bert.unfreeze(), batch)[1], expected)


@pytest.mark.parametrize("kind", [Adam, Lamb])
def test_no_update_no_decay_and_no_share_in_the_norm(backend, dtype, kind):
    bert, batch = tiny_bert(backend, "mlm", dtype), random_batch("mlm")
    optimizer = kind(bert.params, lr=0.01, weight_decay=0.5, max_grad_norm=1.0, loss_scale=8.0)
    step = TrainStep(bert, optimizer)
    step(*batch)  # so that there is a graph, and there are moments, from before
    before = bert.freeze(*LOWER).state_dict()
    step(*batch)
    trained = [gradient / 8 for name, gradient in gradients(bert).items() if name not in bert.frozen]
    assert optimizer.grad_norm == pytest.approx(np.sqrt(sum(np.vdot(g, g) for g in trained)), 1e-4)
    optimizer.step({name: backend.asarray(np.ones_like(weight)) for name, weight in before.items()})
    for name, weight in bert.state_dict().items():
        assert (weight == before[name]).all() == name.startswith(LOWER), name
    bert.unfreeze("layers.0")
    step(*batch)
    counters = optimizer.counters
    assert [counters[name] for name in ("embeddings.words", "layers.0.inter_w", "layers.1.inter_w")] == [
        1,
        2,
        4,
    ]


def test_a_frozen_weight_gets_no_product_and_backward_stops(monkeypatch):
    bert, calls = tiny_bert("numpy", "classify", num_hidden_layers=4), []
    bert.freeze(*LOWER, "layers.1", "layers.3.inter_w")
    bert(*random_batch("classify"))
    with bert.backend.operations() as ops:
        for name in "linear_grad_weight", "attention_backward", "embed_grad_tables":
            monkeypatch.setattr(type(ops), name, lambda *arguments, name=name: calls.append(name))
    slices = []
    bert.backward(on_gradients=slices.append)
    assert calls.count("linear_grad_weight") == 2 + 3 + 4
    assert calls.count("attention_backward") == 2 and "embed_grad_tables" not in calls
    assert len(slices) == 3


def test_the_layers_below_keep_nothing():
    def size(layers, trained):
        bert = Bert(tiny_config(num_hidden_layers=layers), "classify", backend="numpy")
        return bert.freeze("embeddings", *(f"layers.{i}" for i in range(layers - trained))).workspace_size(
            8, 128
        )

    assert size(12, 3) == size(6, 3) < 0.5 * size(12, 12)


def test_parts_are_whole_names():
    bert = Bert(tiny_config(num_hidden_layers=11), "classify", backend="numpy").freeze("layers.1")
    assert {name.rpartition(".")[0] for name in bert.frozen} == {"layers.1"}
    for wrong in "layers.11", "layer", "", "layers.1.attn", ["layers.2"]:
        with pytest.raises((TypeError, ValueError), match=r"^parts: got"):
            bert.freeze("layers.3", wrong)
    with pytest.raises(ValueError, match=r"one of embeddings, layers.0, \.\.\., layers.9, layers.10, head$"):
        bert.freeze("classifier")
    assert len(bert.frozen) == 12
    assert bert.freeze().unfreeze("head").frozen == tuple(n for n in bert.params if not n.startswith("head."))


def test_freezing_ends_a_pending_pass_and_something_must_train():
    bert, batch = tiny_bert("numpy", "classify"), random_batch("classify")
    bert(*batch)
    with pytest.raises(RuntimeError, match="backward: expected forward"):
        bert.freeze().backward()
    bert(*batch)
    for call in bert.backward, lambda: TrainStep(bert, Adam(bert.params))(*batch):
        with pytest.raises(RuntimeError, match="every weight is frozen"):
            call()


def test_a_pooler_that_never_runs_does_not_decay():
    bert, ids = tiny_bert("numpy", None), random_batch(None)[0]
    before = bert.unfreeze().state_dict()["head.dense_w"]
    bert.backward(d_output=np.ones_like(bert(ids, for_backward=True)))
    Adam(bert.params, weight_decay=0.5).step()
    assert_same_bits("pooler", bert.state_dict()["head.dense_w"], before)
