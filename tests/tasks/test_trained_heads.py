"""Starting from a model that has a head, and the units and weights of what is learnt."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers
from sklearn.utils import compute_class_weight
from support.closeness import assert_close, assert_same_bits
from support.task_runs import task_run
from support.training_runs import labelled_rows, losses, write_csv

from rawkernels.model import Bert, train

STILL = {"config": None, "lr": 1e-30, "max_steps": 1, "weight_decay": 0.0, "dropout": 0.0}


def head_rows(folder):
    bert = Bert.from_pretrained(folder, backend="numpy")
    return dict(zip(bert.label_names, bert.state_dict()["head.out_w"], strict=True))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    settings = task_run(tmp_path_factory.mktemp("classifier"), "classify")
    train(**settings)
    return settings["out"]


@pytest.mark.parametrize(
    ("renamed", "keep", "labels", "kept", "said"),
    [
        ({}, False, ["007", "NA", "fruit"], 3, None),
        ({"007": "fruit"}, False, ["NA", "fruit"], 2, "lacks 1 label of the model's"),
        ({"007": "fruit"}, True, ["007", "NA", "fruit"], 3, None),
        ({"007": "Bond"}, False, ["Bond", "NA", "fruit"], 0, "is replaced; --keep-labels"),
        ({"007": "Bond"}, True, ["007", "NA", "fruit", "Bond"], 3, None),
    ],
)
def test_trained_rows_are_kept_or_their_loss_is_reported(
    classifier, tmp_path, caplog, renamed, keep, labels, kept, said
):
    rows = [(text, renamed.get(label, label)) for text, label in labelled_rows(30)]
    data = write_csv(tmp_path / "other.csv", ["text", "label"], rows)
    settings = task_run(tmp_path, "classify", **STILL, model=classifier, data=data, keep_labels=keep)
    with caplog.at_level(logging.WARNING):
        train(**settings)
    before, after = head_rows(classifier), head_rows(settings["out"])
    assert sorted(after) == sorted(labels)
    assert sum(name in before and (before[name] == row).all() for name, row in after.items()) == kept
    assert (said in caplog.text) if said else "--keep-labels" not in caplog.text


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("classify", {"text": "a", "label": "new"}),
        ("multilabel", {"text": "a", "labels": "new"}),
        ("tag", {"tokens": ["a"], "tags": ["new"]}),
    ],
)
def test_one_label_is_added_and_those_that_are_kept_are_judged(tmp_path, task, row):
    first = task_run(tmp_path, task, max_steps=1, out=tmp_path / "first")
    train(**first)
    adding = {"model": first["out"], "data": [row], "eval": first["data"], "keep_labels": True}
    train(**task_run(tmp_path, task, **STILL, **adding))
    before, after = (
        Bert.from_pretrained(tmp_path / name, task, backend="numpy") for name in ("first", "out")
    )
    assert after.label_names == (*before.label_names, "new")
    assert json.loads((tmp_path / "out/report.json").read_text())["labels"]["fruit"]["count"] > 0


def test_another_task_is_reported_and_leaves_no_problem_type(tmp_path, caplog):
    first = task_run(tmp_path, "multilabel", max_steps=1, out=tmp_path / "first")
    train(**first)
    train(**task_run(tmp_path, "classify", **STILL, model=first["out"]))
    assert "trained for --task multilabel" in caplog.text
    assert "problem_type" not in json.loads((tmp_path / "out/config.json").read_text())


def peer_outputs(folder, texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder)(
            **inputs
        ).logits.numpy()


def test_scores_train_alike_in_any_unit_and_are_answered_in_it(tmp_path):
    texts, labels = zip(*labelled_rows(60), strict=True)
    small, answers = np.unique(labels, return_inverse=True)[1] * 2.5, {}
    for name, scores in {"small": small, "large": 1e5 * small + 3e5}.items():
        data = write_csv(tmp_path / f"{name}.csv", ["text", "score"], zip(texts, scores, strict=True))
        metrics = train(**task_run(tmp_path, "regress", data=data, out=tmp_path / name, max_steps=80))
        answers[name] = peer_outputs(tmp_path / name, list(texts))[:, 0]
        assert np.abs(answers[name] - scores).mean() < 0.3 * scores.std() > metrics["eval_mae"]
    assert_close("answers", (answers["large"] - 3e5) / 1e5, answers["small"], 1e-3)

    # On targets with another mean and spread, the kept head starts from the same answers.
    data = write_csv(tmp_path / "other.csv", ["text", "score"], zip(texts, 7e4 * small, strict=True))
    train(**task_run(tmp_path, "regress", **STILL, data=data, model=tmp_path / "large"))
    assert_close("kept", peer_outputs(tmp_path / "out", list(texts))[:, 0], answers["large"], 1e-5)


@pytest.mark.parametrize(
    "given", ["balanced", "fruit=3, 007=0.5", '{"fruit": 3, "007": 0.5}', {"fruit": 3, "007": 0.5}]
)
def test_class_weights_give_pytorchs_weighted_loss(classifier, tmp_path, given):
    rows = [row for number, row in enumerate(labelled_rows(30)) if row[1] != "NA" or number < 6]
    texts, labels = map(list, zip(*rows, strict=True))
    data = write_csv(tmp_path / "uneven.csv", ["text", "label"], rows)
    changes = {"data": data, "held_out": 0, "batch_size": 32, "accumulate": 3, "class_weights": given}
    train(**task_run(tmp_path, "classify", **STILL, model=classifier, **changes))
    names, targets = np.unique(labels, return_inverse=True)
    weights = (
        compute_class_weight("balanced", classes=names, y=labels) if given == "balanced" else [0.5, 1, 3]
    )
    columns = list(map(list(head_rows(classifier)).index, names))
    logits = torch.tensor(peer_outputs(classifier, texts)[:, columns]).double()
    expected = torch.nn.functional.cross_entropy(
        logits, torch.tensor(targets), torch.tensor(weights).double()
    )
    assert losses(tmp_path / "out")[0][1] == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize("layers", [0, 1, 2])
def test_freeze_layers_takes_the_embeddings_and_the_lowest(classifier, tmp_path, layers):
    train(**task_run(tmp_path, "classify", config=None, model=classifier, freeze_layers=layers))
    before, after = (
        Bert.from_pretrained(f, backend="numpy").state_dict() for f in (classifier, tmp_path / "out")
    )
    frozen = ("embeddings.", *(f"layers.{depth}." for depth in range(layers)))
    for name in before:
        if name.startswith(frozen):
            assert_same_bits(name, after[name], before[name])
        else:
            assert (after[name] != before[name]).any(), name


def test_freezing_a_model_from_scratch_is_warned_of(tmp_path, caplog):
    train(**task_run(tmp_path, "classify", freeze_layers=1, max_steps=1))
    assert "--freeze-layers keeps random weights" in caplog.text


def test_a_new_reranker_starts_at_the_share_of_relevant_passages(tmp_path):
    def bias_after(out, **changes):
        train(**task_run(tmp_path, "rerank", lr=1e-30, max_steps=1, held_out=0, out=out, **changes))
        return Bert.from_pretrained(out, "rerank", backend="numpy").state_dict()["head.out_b"].item()

    assert bias_after(tmp_path / "new") == pytest.approx(np.log(1 / 2))  # one passage in three
    rows = [(f"query {n // 2}", f"passage {n}", n % 2) for n in range(8)]
    even = write_csv(tmp_path / "even.csv", ["query", "passage", "label"], rows)
    kept = bias_after(tmp_path / "again", model=tmp_path / "new", config=None, data=even)
    assert kept == pytest.approx(np.log(1 / 2))
