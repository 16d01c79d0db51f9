import tracemalloc

import numpy as np
import pytest
import torch
from support.closeness import assert_close, assert_same_bits
from support.peers import in_transformers, peer_gradients
from support.tiny_bert import (
    LABELS,
    NO_DROPOUT,
    VOCABULARY,
    flat,
    gradients,
    random_batch,
    tiny_bert,
    tiny_config,
)

from rawkernels.model import Bert, BertConfig

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}


def awkward_batch(head, pad):
    """Padding, a hole, both token types, an unscored sequence, and the padding token in plain sight."""
    ids, mask, labels = random_batch(head, (13, 4, 9, 11))
    mask[0, 5], ids[0, 7] = False, pad
    if head == "mlm":
        mask[2, :2] = False
        labels[~mask] = -100
    labels[3] = -100
    return ids, mask, labels, (np.arange(13) > 5) * np.ones_like(ids)


@pytest.mark.parametrize(
    ("model_type", "head", "changes"),
    [
        ("bert", "mlm", {}),
        ("bert", "classify", {"num_hidden_layers": 3, "normalize_invertible": True, "gelu_checkpoint": True}),
        ("roberta", "mlm", {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3}),
        ("xlm-roberta", "classify", {"hidden_size": 36, "num_attention_heads": 3, "intermediate_size": 50}),
    ],
)
def test_loss_and_every_gradient_match_transformers(backend, dtype, tmp_path, model_type, head, changes):
    bert, tolerance = tiny_bert(backend, head, dtype, model_type, **changes).eval(), TOLERANCE[dtype.name]
    ids, mask, labels, types = awkward_batch(head, bert.config.pad_token_id)
    peer = in_transformers(bert, tmp_path)
    arguments = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
    expected = peer(**{k: torch.tensor(v) for k, v in arguments.items()}, labels=torch.tensor(labels))
    expected.loss.backward()

    real = mask if head == "mlm" else slice(None)
    logits = backend.to_numpy(bert.logits(**arguments))
    assert_close("logits", logits[real], expected.logits.detach().numpy()[real], tolerance)
    assert float(bert.evaluate(**arguments, labels=labels)) == pytest.approx(expected.loss.item(), tolerance)
    for _ in range(2):  # the second pass must overwrite the first's gradients
        loss = bert.forward(**arguments, labels=labels)
        bert.backward()
    assert float(loss) == pytest.approx(expected.loss.item(), tolerance)
    expected_gradients = peer_gradients(bert, peer)
    for name, grad in gradients(bert).items():
        assert_close(name, grad, expected_gradients[name], tolerance)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_encode_with_left_padding_and_packed(backend, tmp_path, model_type):
    bert = tiny_bert(backend, None, model_type=model_type).eval()
    ids, mask, _ = random_batch(None, (140, 4, 9))
    packed = backend.to_numpy(bert.encode(ids[mask], lengths=mask.sum(1)))
    assert_same_bits("packed", packed, backend.to_numpy(bert.encode(ids, mask))[mask])

    mask = mask[:, ::-1]
    ids = np.where(mask, ids, bert.config.pad_token_id)
    expected = (
        in_transformers(bert, tmp_path)(torch.tensor(ids), torch.tensor(mask.copy()))[0].detach().numpy()
    )
    hidden = bert.encode(backend.asarray(ids), torch.tensor(mask.copy()))
    bert.encode(ids[:1])  # a result outlives later calls
    assert_close("hidden", backend.to_numpy(hidden), expected * mask[..., None], 1e-4)
    assert not backend.to_numpy(hidden)[~mask].any()


@pytest.mark.parametrize(
    ("model_type", "head"), [("bert", "mlm"), ("bert", "classify"), ("roberta", "classify")]
)
def test_gradients_with_dropout_match_finite_differences(model_type, head):
    bert = tiny_bert("numpy", head, "float64", model_type, hidden_dropout_prob=0.3, classifier_dropout=0.2)
    batch, start, random = random_batch(head), bert.state_dict(), np.random.default_rng(0)
    first = float(bert.forward(*batch))
    bert.backward()
    assert first != float(bert.forward(*batch))
    for name, grad in gradients(bert).items():
        if not name.startswith("layers.1"):
            direction, losses = random.standard_normal(grad.shape), []
            for sign in 1, -1:
                bert.load_state_dict(start | {name: start[name] + sign * 1e-6 * direction})
                bert.passes = 0
                losses.append(float(bert.forward(*batch)))
            assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(np.vdot(grad, direction), 1e-5, 1e-8), name


@pytest.mark.parametrize("head", ["mlm", "classify"])
def test_micro_batches_add_up_to_the_whole(backend, head):
    bert, batch = tiny_bert(backend, head, **NO_DROPOUT), random_batch(head, (13, 4, 9, 30, 2))
    whole = float(bert.forward(*batch))
    bert.backward()
    expected, total, weight = gradients(bert), 0, 1 / np.sum(batch[2] != -100)
    for i, part in enumerate([slice(0, 2), slice(2, 2), slice(2, 5)]):
        total += float(bert.forward(*(array[part] for array in batch), loss_weight=weight))
        bert.backward(accumulate=i > 0)
    assert total == pytest.approx(whole, 1e-5)
    for name, grad in gradients(bert).items():
        assert_close(name, grad, expected[name], 1e-5)


@pytest.mark.parametrize("head", ["mlm", "classify"])
def test_nothing_to_score_gives_exact_zeros(backend, dtype, head):
    bert, (ids, mask, labels) = tiny_bert(backend, head, dtype), random_batch(head)
    for batch in (
        (ids, mask, labels * 0 - 100),
        (ids[:0], mask[:0], labels[:0]),
        (ids, mask & False, labels * 0 - 100),
    ):
        bert.forward(ids, mask, labels)
        bert.backward()
        assert float(bert.forward(*batch)) == 0
        bert.backward()
        assert not flat(gradients(bert)).any()
    assert bert.encode(ids[:0]).shape == (0, 13, 64)
    assert bert.logits(ids[:0]).shape == ((0, 13, VOCABULARY) if head == "mlm" else (0, LABELS))


def test_new_weights_depend_on_the_seed_alone(backend):
    config = tiny_config(initializer_range=0.05)
    first, again, other = (
        Bert(config, "mlm", backend=b, seed=s).state_dict()
        for b, s in [(backend, 0), ("numpy", 0), (backend, 1)]
    )
    assert_same_bits("weights", flat(first), flat(again))
    assert first["layers.0.inter_w"].std() == pytest.approx(0.05, 0.05)
    assert (first["layers.0.inter_w"] != other["layers.0.inter_w"]).all()
    assert (first["layers.0.inter_w"] != first["layers.1.inter_w"]).all()
    assert not first["embeddings.words"][0].any() and (first["layers.1.attn_nw"] == 1).all()


def test_one_weight_that_is_kept_does_not_keep_the_others(backend):
    bert = tiny_bert(backend, "classify", vocab_size=3001)
    tracemalloc.start()
    try:
        history = [bert.state_dict()["head.dense_b"] for _ in range(10)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(bias.nbytes for bias in history) < held < 4 * bert.params.count


IDS = np.full((2, 3), 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": IDS + 62}, "input_ids: got 67, expected values from 0 to 66"),
        ({"input_ids": -IDS}, "input_ids: got -5"),
        ({"input_ids": IDS * 1.0}, "input_ids: got dtype float64"),
        ({"input_ids": IDS[0]}, r"input_ids: got shape \[3\]"),
        ({"input_ids": [[1, 2], [3]]}, "input_ids: got rows of uneven lengths"),
        ({"input_ids": np.full((2, 161), 5)}, "a sequence of 161 tokens, expected at most 160"),
        ({"attention_mask": np.ones((2, 3))}, "attention_mask: got dtype float64, expected bools or"),
        (
            {"attention_mask": np.ones((2, 1, 3, 3))},
            r"expected \[2, 3\]: .* only TransformerLayer and Encoder",
        ),
        ({"input_ids": np.broadcast_to(5, (2**30, 3))}, "input_ids: got 3,221,225,472 tokens"),
        ({"attention_mask": IDS[:, :2]}, r"attention_mask: got shape \[2, 2\], expected \[2, 3\]"),
        ({"attention_mask": [[1, 1, 0]] * 2}, "labels: got one where attention_mask is 0"),
        ({"token_type_ids": IDS}, "token_type_ids: got 5"),
        ({"labels": IDS - 6}, "labels: got -1, expected values from 0 to 66, or -100"),
        ({"labels": [1, 2]}, r"labels: got shape \[2\]"),
        ({"input_ids": IDS[0], "lengths": [1, 1]}, "lengths: got a sum of 2"),
        ({"input_ids": IDS[0], "lengths": [4, -1]}, "lengths: got -1"),
        ({"loss_weight": np.nan}, "loss_weight: got nan"),
    ],
)
def test_bad_input_changes_nothing(backend, arguments, message):
    bert = tiny_bert(backend, "mlm")
    bert.forward(IDS, labels=IDS)
    with pytest.raises((TypeError, ValueError), match=message):
        bert.forward(**{"input_ids": IDS, "labels": IDS} | arguments)
    assert bert.passes == 1
    bert.backward()


@pytest.mark.parametrize(
    "change",
    [{"model_type": "gpt2"}, {"hidden_act": "relu"}, {"num_attention_heads": 7}, {"pad_token_id": 30522}],
)
def test_bad_configs_are_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))}: got"):
        BertConfig(**change)


@pytest.mark.parametrize("names", [{"a", "b"}, ["a", "b", "a"]])
def test_label_names_need_an_order_and_must_differ(names):
    with pytest.raises((TypeError, ValueError), match="label_names: got"):
        Bert(tiny_config(), "classify", label_names=names, backend="numpy")
