"""`train --task embed`: its batches, its metrics, and the folder that Sentence Transformers opens."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from support.packages import needs
from support.sentence_folders import GENERAL, MANY_STEPS, POOLING, TEXT, sentence_folder
from support.task_runs import crash_after, task_file, task_run
from support.tiny_tokenizers import AWKWARD
from support.training_runs import assert_same_run, losses, write_csv

from rawkernels import get_backend
from rawkernels.model import embed, evaluate, train
from rawkernels.model._core.messages import InputError
from rawkernels.model._data.text_groups import TextGroups
from rawkernels.model._tasks._settings import Settings
from rawkernels.model._training.job import prepare

library = needs("sentence_transformers")
peer_losses = needs("sentence_transformers.sentence_transformer.losses")

PROMPTS = {"query": "The quick fox: ", "passage": "a dog "}
PROMPTED = {
    GENERAL: {"prompts": PROMPTS, "similarity_fn_name": "dot"},
    POOLING: {"pooling_mode": ["mean", "max"], "include_prompt": False},
    TEXT: {"max_seq_length": 40, "do_lower_case": True},
}
WORDS = ["The", "quick", "brown", "Fox", "jumps", "over", "the", "lazy", "dog", "and", "runs", "far", "away"]


def rows_of_texts(count, width):
    random = np.random.default_rng(0)
    return [
        [" ".join(random.choice(WORDS, random.integers(4, 9))) for _ in range(width)] for _ in range(count)
    ]


def from_folder(tmp_path, start, header, rows, **changes):
    data = write_csv(tmp_path / "rows.csv", header, rows)
    settings = {"model": start, "config": None, "data": data, "held_out": 0, "max_length": None, "dropout": 0}
    return task_run(tmp_path, "embed", **settings | changes)


def peer_of(folder):
    return library.SentenceTransformer(str(folder), device="cpu").eval()


@torch.no_grad()
def peer_loss(peer, loss, columns, prompts, labels=None):
    features = [
        peer.preprocess(list(texts), prompt=prompt) for texts, prompt in zip(columns, prompts, strict=True)
    ]
    return loss(features, labels).item()


def test_the_first_loss_the_saved_vectors_and_the_metrics_are_the_peers(backend, tmp_path):
    needs("sentence_transformers", "6")
    start, rows = sentence_folder(tmp_path / "start", PROMPTED), rows_of_texts(8, 3)
    settings = from_folder(tmp_path, start, ["anchor", "positive", "negative_1"], rows, backend=backend)
    settings |= {"held_out": None, "eval": settings["data"], "max_steps": 2, "lr": 1e-4}
    metrics = train(**settings, matryoshka="32,8")
    columns, prompts = (
        list(zip(*rows, strict=True)),
        [PROMPTS[name] for name in ("query", "passage", "passage")],
    )

    before = peer_of(start)
    nested = peer_losses.MatryoshkaLoss(
        before, peer_losses.MultipleNegativesRankingLoss(before), [128, 32, 8]
    )
    assert losses(settings["out"])[0][1] == pytest.approx(peer_loss(before, nested, columns, prompts), 1e-4)

    peer = peer_of(settings["out"])
    assert (peer.similarity_fn_name, peer.max_seq_length) == ("cosine", 40)
    for name in PROMPTS:
        ours = embed(settings["out"], AWKWARD, prompt=name, backend=backend)
        np.testing.assert_allclose(ours, peer.encode(AWKWARD, prompt_name=name), rtol=0, atol=1e-4)
    queries, passages = peer.encode(columns[0], "query"), peer.encode(columns[1] + columns[2], "passage")
    places = stats.rankdata(-peer.similarity(queries, passages), axis=1).diagonal()
    expected = {
        "eval_loss": peer_loss(peer, peer_losses.MultipleNegativesRankingLoss(peer), columns, prompts),
        "eval_mrr": np.mean(1 / places),
        "eval_recall_at_1": np.mean(places == 1),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, 1e-4)
    assert evaluate(settings["out"], settings["data"], backend=backend) == pytest.approx(expected, 1e-4)


def test_scored_pairs_train_every_module_and_save_their_length(backend, tmp_path):
    needs("sentence_transformers", "6")
    start, pairs = sentence_folder(tmp_path / "start", later=MANY_STEPS), rows_of_texts(8, 2)
    scores = torch.tensor([0.0, 4, 2, 2, 5, 1, 0, 3.5])
    rows = [[*pair, score] for pair, score in zip(pairs, scores.tolist(), strict=True)]
    settings = from_folder(tmp_path, start, ["sentence1", "sentence2", "score"], rows, backend=backend)
    settings |= {"held_out": None, "eval": settings["data"], "max_steps": 2, "max_length": 8}
    metrics = train(**settings, keep_best="spearman")

    peer, columns = peer_of(settings["out"]), list(zip(*pairs, strict=True))
    ours = embed(settings["out"], AWKWARD, backend=backend)
    np.testing.assert_allclose(ours, peer.encode(AWKWARD), rtol=0, atol=1e-4)
    assert peer.max_seq_length == 8
    for path in start.glob("*_Dense/model.safetensors"):
        assert (settings["out"] / path.relative_to(start)).read_bytes()[-64:] != path.read_bytes()[-64:]
    cosines = peer.similarity_pairwise(*map(peer.encode, columns))
    expected = {
        "eval_loss": peer_loss(peer, peer_losses.CoSENTLoss(peer), columns, [None, None], scores),
        "eval_spearman": stats.spearmanr(cosines, scores).statistic,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, 1e-4)
    assert evaluate(settings["out"], settings["data"], backend=backend) == pytest.approx(expected, 1e-4)


def test_a_plain_model_gets_the_mean(tmp_path):
    out = train(**task_run(tmp_path, "embed", max_steps=1))["out"]
    peer = peer_of(out)
    assert peer[1].pooling_mode == "mean"
    np.testing.assert_allclose(embed(out, AWKWARD, backend="numpy"), peer.encode(AWKWARD), rtol=0, atol=1e-4)


def test_an_anchor_searches_for_any_of_its_positives_but_not_for_itself(tmp_path):
    start = sentence_folder(tmp_path / "start")
    texts = [text for (text,) in rows_of_texts(6, 1)]
    pairs = [(0, 1), (0, 2), (1, 3), (4, 1), (5, 0)]
    data = write_csv(tmp_path / "pairs.csv", ["anchor", "positive"], np.take(texts, pairs))
    vectors = embed(start, texts, backend="numpy")
    places = []
    for anchor in 0, 1, 4, 5:
        cosines = vectors @ vectors[anchor] / np.linalg.norm(vectors, axis=1)
        found = [(anchor, text) in pairs for text in np.argsort(-cosines) if text < 4 and text != anchor]
        places.append(1 + found.index(True))
    assert evaluate(start, data, backend="numpy")["eval_mrr"] == pytest.approx(np.mean(1 / np.array(places)))


def test_each_row_comes_once_an_epoch_and_no_text_twice_in_a_batch(tmp_path):
    texts, random = [text.lower() for (text,) in rows_of_texts(30, 1)], np.random.default_rng(0)
    rows = [[texts[n], texts[(n + 1) % 20 if n % 4 else 29], *random.choice(texts, 2)] for n in range(20)]
    rows[3][1] = texts[29].upper()
    data = write_csv(tmp_path / "rows.csv", ["anchor", "positive", "negative_1", "negative_2"], rows)
    settings = task_run(tmp_path, "embed", data=data, held_out=0, epochs=4, max_steps=None, max_length=64)
    job, pairs = prepare(Settings(**settings), get_backend("numpy")), []
    for step in reversed(range(job.steps)):  # as after a resumption, in any order
        batch = job.batches.at(step)
        sequences = [tuple(ids) for ids in np.split(batch.ids, np.cumsum(batch.lengths)[:-1])]
        assert len(set(sequences)) == len(sequences) and batch.scored <= 8
        pairs += [(sequences[row], sequences[label]) for row, label in enumerate(batch.labels) if label >= 0]
    tokens = [[tuple(ids) for ids in job.task.tokens.tokenizer.plain_ids(row[:2])] for row in rows]
    for epoch in range(4):
        assert sorted([a[1:-1], b[1:-1]] for a, b in pairs[20 * epoch : 20 * epoch + 20]) == sorted(tokens)
    assert (len(pairs), job.batches.epochs(job.steps)) == (80, 4)


@pytest.mark.parametrize(
    ("anchors", "passages", "as_few"), [(900, 40, True), (60, 60, False), (900, 3, False)]
)
def test_rows_that_share_texts_are_dealt_into_few_batches(anchors, passages, as_few):
    random = np.random.default_rng(0)
    pairs = np.column_stack([random.integers(0, count, 300) for count in (anchors, passages)])
    data = TextGroups(SimpleNamespace(ids=None), np.arange(anchors), pairs.ravel(), np.full(300, 2), None)
    for _ in range(10):
        batches = data.dealt(random.permutation(300).tolist(), 16)
        assert sorted(row for rows in batches for row in rows) == list(range(300))
        for rows in batches:
            texts = [text for row in rows for text in set(pairs[row])]
            assert len(set(texts)) == len(texts) and 0 < len(rows) <= 16
        assert len(batches) == 19 or not as_few


def test_scored_pairs_in_parts_resume_with_the_same_bits(backend, tmp_path):
    settings = task_run(tmp_path, "embed", backend=backend, data=task_file(tmp_path, "rerank"), accumulate=3)
    settings |= {"save_every": 3, "max_steps": 9, "matryoshka": [16]}
    train(**settings | {"out": tmp_path / "unbroken"})
    crash_after(5, **settings)
    train(**settings, resume=True)
    assert_same_run(settings["out"], tmp_path / "unbroken")
    assert "eval_spearman" in json.loads((settings["out"] / "report.json").read_text())


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("query,passage\na,b\nc,\n", {}, "line 3: 'passage' is empty"),
        ("query,passage,score\na,b,1\nc,d,high\n", {}, "line 3: the score 'high' is no number"),
        ("query,passage\na,b\nc,b\n", {}, "every two pairs share a text"),
        ("query,passage\na,b\nc,d\n", {"batch_size": 1}, "--batch-size: got 1, expected more"),
    ],
)
def test_data_that_cannot_train_is_refused(tmp_path, text, changes, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        train(**task_run(tmp_path, "embed", data=tmp_path / "bad.csv", held_out=0, **changes))
    assert not (tmp_path / "out").exists()
