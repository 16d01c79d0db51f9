"""The "embed" head against Sentence Transformers, whole and in parts."""

import numpy as np
import pytest
import torch
from support.closeness import assert_close
from support.conformance import needs_features
from support.hardships import poisoned
from support.packages import needs
from support.peers import in_transformers, peer_gradients
from support.sentence_folders import MANY_STEPS, WITHOUT_PROMPT, dense, sentence_folder
from support.tiny_bert import flat, gradients, random_batch, tiny_bert
from torch.nn import functional

from rawkernels.model import Adam, Bert, TrainStep
from rawkernels.model._families import MODEL_TYPES

library = needs("sentence_transformers")
peer_losses = needs("sentence_transformers.sentence_transformer.losses")

LENGTHS = 13, 4, 9, 11, 6, 8, 12, 5, 7, 10, 4, 9
FOLDERS = {"mean": {}, "modules": {"later": MANY_STEPS}, "every mode": {"files": WITHOUT_PROMPT}}
PROMPT = 2


def peer_loss(peer, kind, matryoshka, ids, mask, labels):
    """Its columns are the anchors, positives and negatives, or the first and the second texts."""
    losses = {"ranking": peer_losses.MultipleNegativesRankingLoss, "cosent": peer_losses.CoSENTLoss}
    loss, count = losses[kind](peer), 3 if kind == "ranking" else 2
    if matryoshka:
        loss = peer_losses.MatryoshkaLoss(peer, loss, [peer.get_embedding_dimension(), *matryoshka])
    ids, mask = torch.tensor(ids), torch.tensor(mask).long()
    columns = [
        {"input_ids": ids[i::count], "attention_mask": mask[i::count], "prompt_length": PROMPT}
        for i in range(count)
    ]
    return loss(columns, torch.tensor(labels))


def gradients_of(bert, peer):
    """Under our names. Those of the Dense modules are not in the family's tables."""
    dense = [module for module in peer if type(module).__name__ == "Dense"]
    endings = {"linear.weight": "w", "linear.bias": "b", "residual.weight": "skip_w"}
    own = {
        f"head.dense{number}_{endings[name]}": weight.grad
        for number, module in enumerate(dense, 1)
        for name, weight in module.named_parameters()
    }
    return own | peer_gradients(bert, peer[0].auto_model, bert.grads.keys() - own.keys())


@pytest.mark.parametrize(
    ("folder", "kind", "matryoshka"),
    [
        ("mean", "ranking", ()),
        ("mean", "cosent", (24,)),
        ("modules", "ranking", (40, 7)),
        ("every mode", "cosent", ()),
    ],
)
def test_loss_and_every_gradient(backend, tmp_path, folder, kind, matryoshka):
    needs("sentence_transformers", "6" if folder == "modules" else None)
    start = sentence_folder(tmp_path / "start", **FOLDERS[folder])
    ids, mask, _ = random_batch("embed", LENGTHS)
    rows = np.arange(len(ids))
    labels = np.where(rows % 3, -100, rows + 1) if kind == "ranking" else np.array([3, 0.5, 3, -1, 4, 2])
    with poisoned(backend):
        bert = Bert.from_pretrained(start, "embed", backend=backend).set_loss(kind, matryoshka=matryoshka)
        noise = np.random.default_rng(0).standard_normal
        bert.load_state_dict({name: w + 0.05 * noise(w.shape) for name, w in bert.state_dict().items()})
        evaluated = float(bert.evaluate(ids, mask, labels, prompt_lengths=PROMPT))
        whole = float(bert(ids, mask, labels, prompt_lengths=PROMPT))
        bert.backward()
        results = [(whole, gradients(bert))]
        step = TrainStep(bert, Adam(bert.params))
        loss = step(ids, mask, labels, prompt_lengths=PROMPT, parts=5, update=False)
        results.append((float(loss), gradients(bert)))

    bert.save_pretrained(tmp_path / "saved")
    peer = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu").double().eval()
    expected = peer_loss(peer, kind, matryoshka, ids, mask, labels)
    expected.backward()
    expected_gradients = gradients_of(bert, peer)
    assert evaluated == pytest.approx(whole, 1e-6)
    for loss, found in results:
        assert loss == pytest.approx(expected.item(), 1e-4)
        for name, gradient in found.items():
            assert_close(name, gradient, expected_gradients[name], 1e-3)


def test_modules_in_16_bits(backend, tmp_path):
    later = [dense(64, 30, use_residual=True), ("Normalize", None), dense(30, 21, "linear.Identity")]
    start, batch = sentence_folder(tmp_path, later=later), random_batch("embed", LENGTHS)
    results = []
    for dtype in "float16", "float32":
        bert = Bert.from_pretrained(start, "embed", backend=backend, dtype=dtype)
        TrainStep(bert, Adam(bert.params, loss_scale=8.0))(*batch, parts=2, update=False)
        results.append((backend.to_numpy(bert.logits(*batch[:2])), gradients(bert)["head.dense1_w"]))
    for name, found, expected in zip(("vectors", "gradient"), *results, strict=True):
        assert_close(name, found, expected, 2e-2)


def ranking_loss(vectors):
    """Of anchors and positives in turn."""
    units = functional.normalize(vectors)
    return functional.cross_entropy(20 * units[::2] @ units[1::2].T, torch.arange(len(units) // 2))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_in_parts(backend, tmp_path, model_type):
    needs_features(
        backend, *tiny_bert("numpy", "embed", model_type=model_type)._network.architecture.features
    )
    bert, batch = (
        tiny_bert(backend, "embed", model_type=model_type).eval(),
        random_batch("embed", LENGTHS[:6]),
    )
    loss = float(TrainStep(bert, Adam(bert.params))(*batch, parts=2, update=False))
    peer, (ids, mask) = in_transformers(bert, tmp_path), map(torch.tensor, batch[:2])
    hidden = peer(input_ids=ids, attention_mask=mask.long()).last_hidden_state
    expected = ranking_loss((hidden * mask[..., None]).sum(1))
    expected.backward()
    assert loss == pytest.approx(expected.item(), 1e-4)
    assert_close("gradients", flat(gradients(bert)), flat(peer_gradients(bert, peer)), 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_each_part_runs_again_with_its_own_dropout(backend, dtype, tolerance):
    bert, (ids, mask, labels) = tiny_bert(backend, "embed", dtype), random_batch("embed", LENGTHS)
    step = TrainStep(bert, Adam(bert.params, loss_scale=8.0))
    loss, found = float(step(ids, mask, labels, parts=3, update=False)), flat(gradients(bert))
    assert bert.passes == 3

    bert.passes, parts = 0, np.split(np.arange(len(ids)), 3)
    vectors = np.concatenate([backend.to_numpy(bert.logits(ids[rows], mask[rows])) for rows in parts])
    expected = ranking_loss(vectors := torch.tensor(vectors, requires_grad=True))
    expected.backward()
    bert.passes = 0
    for rows in parts:
        bert.forward(ids[rows], mask[rows], for_backward=True)
        bert.backward(accumulate=bool(rows[0]), d_output=vectors.grad[rows].numpy())
    assert loss == pytest.approx(expected.item(), 1e-4)
    assert_close("gradients", found, flat(gradients(bert)), tolerance)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("ranking", {"labels": [1, 2, -100]}, "labels: got 1, the row of an anchor"),
        ("ranking", {"labels": [3, -100, -100]}, "labels: got 3, expected values from 0 to 2"),
        ("ranking", {"labels": [1, -100]}, r"labels: got shape \[2\], expected \[3\]"),
        ("ranking", {"prompt_lengths": [1, 1]}, r"prompt_lengths: got shape \[2\]"),
        ("ranking", {"prompt_lengths": -1}, "prompt_lengths: got -1"),
        ("ranking", {"parts": 0}, "parts: got 0"),
        ("cosent", {"labels": [0.5]}, "input_ids: got 3 sequences, expected two for each score"),
    ],
)
def test_bad_arguments(kind, options, message):
    bert, (ids, mask, labels) = tiny_bert("numpy", "embed").set_loss(kind), random_batch("embed")
    with pytest.raises(ValueError, match=f"^{message}"):
        TrainStep(bert, Adam(bert.params))(ids, mask, **{"labels": labels} | options)


def test_what_only_this_head_takes():
    with pytest.raises(ValueError, match="matryoshka: got 65, expected at most 64"):
        tiny_bert("numpy", "embed").set_loss("ranking", matryoshka=[65])
    bert = tiny_bert("numpy", "classify")
    with pytest.raises(ValueError, match="head: got 'classify', expected 'embed'"):
        bert.set_loss("cosent")
    for option in "parts", "prompt_lengths":
        with pytest.raises(ValueError, match=f"^{option}: got .* for head='classify'"):
            TrainStep(bert, Adam(bert.params))(*random_batch("classify"), **{option: 2})
