"""Each task's saved folder in `predict`, `rank` and `evaluate`, and in the peers."""

import csv
import functools
import io
import json
import pickle
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.closeness import assert_close
from support.packages import needs
from support.task_runs import tagged_sentences, task_file, task_run
from support.tiny_bert import checkpoint
from support.training_runs import write_csv

from rawkernels.model import Pipeline, evaluate, predict, train
from rawkernels.model._cli import main
from rawkernels.model._inference import loading
from rawkernels.model._tasks import TASK_NAMES, task_named

TEXTS = ["apple plum extra", "", "Salt, métal; =1 atom", "the secret agent and a pear " * 9]
PAIRS = [("apple plum", text) for text in TEXTS]
COLUMNS = {
    "classify": ["text", "label", "probability", "line"],
    "multilabel": ["text", "label", "probability", "line", "labels", "probabilities"],
    "regress": ["text", "score", "line"],
    "rerank": ["text", "text_pair", "score", "line"],
    "tag": ["text", "entities", "line"],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def run(task):
        folder = tmp_path_factory.mktemp(task)
        options = {"threshold": 0.3} if task == "multilabel" else {}
        train(**task_run(folder, task, eval=task_file(folder, task, 21), max_steps=25, **options))
        return folder / "out"

    return run


def run(*words):
    return main([*map(str, words), "--backend", "numpy"])


def read(path):
    lines = path.read_text("utf-8").splitlines()
    if path.suffix == ".jsonl":
        return list(map(json.loads, lines))
    return list(csv.DictReader(lines, delimiter="," if path.suffix == ".csv" else "\t"))


@pytest.mark.parametrize("task", TASK_NAMES)
def test_evaluate_gives_the_runs_own_report(trained, backend, tmp_path, capsys, task):
    folder, data, out = trained(task), task_file(tmp_path, task, 21), tmp_path / "report.json"
    expected = json.loads((folder / "report.json").read_text())
    assert main(["evaluate", str(folder), str(data), "--out", str(out), "--backend", backend.spec]) == 0
    found = json.loads(out.read_text())
    assert json.loads(capsys.readouterr().out) == found and found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == (pytest.approx(value, 1e-4) if name.startswith("eval_") else value), name
    assert run("evaluate", folder, data, "--out", out) == 1 and "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["classify", "mlm"])
def test_a_long_evaluation_counts_up_to_its_total_on_a_terminal(trained, tmp_path, monkeypatch, task):
    folder, data, ends = trained(task), task_file(tmp_path, task, 21), []
    monkeypatch.setattr("rawkernels.model._core.progress._LONG_JOB", 0)
    monkeypatch.setattr("tqdm.tqdm.__exit__", lambda bar, *_: ends.append((bar.n, bar.total)) or bar.close())
    monkeypatch.setattr("sys.stderr", screen := io.StringIO())
    screen.isatty = lambda: True
    assert run("evaluate", folder, data, "--quiet") == 0 and not ends
    assert run("evaluate", folder, data, "--batch-size", 2) == 0
    ((done, total),) = ends
    assert done == total > 2 and "sequences" in screen.getvalue()


def test_a_task_that_shares_a_head_gives_its_own_answers(trained, tmp_path, monkeypatch):
    class Grade(task_named("regress")):
        fields = ("grade",)

        def answers(self, examples, encoded, outputs, top_k):
            return [{"grade": round(score / 1000)} for score in outputs[:, 0].tolist()]

    monkeypatch.setitem(sys.modules, "rawkernels.model._tasks.grade", SimpleNamespace(TASK=Grade))
    monkeypatch.setattr(loading, "TASK_NAMES", (*TASK_NAMES, "grade"))
    folder = shutil.copytree(trained("regress"), tmp_path / "model")
    scores = [each.score for each in predict(folder, TEXTS, backend="numpy")]

    def recorded_as(task):
        (folder / "run.json").write_text(json.dumps({"settings": {"--task": task}}))
        return Pipeline(folder, "numpy")

    assert [each.grade for each in recorded_as("grade").predict(TEXTS)] == [round(s / 1000) for s in scores]
    assert recorded_as("tag").task == recorded_as("unknown").task == "regress"  # records of other models


def test_evaluate_reads_marks_as_the_training_data_had_them(tmp_path):
    rows = [{"text": text, "labels": marks} for text, marks in (("a", [1, 1]), ("b", [0, 1]))]
    out = train(**task_run(tmp_path, "multilabel", data=rows, held_out=0, max_steps=1))["out"]
    report = evaluate(out, rows[1:], backend="numpy")
    assert {name: row["count"] for name, row in report["labels"].items()} == {"0": 0, "1": 1}


def test_evaluate_warns_of_texts_of_the_other_kind(trained, caplog):
    evaluate(trained("regress"), [{"text": "a", "text_pair": "b", "score": 1}], backend="numpy")
    assert "trained on single texts, but line 1 has a pair" in caplog.text


def test_evaluate_reads_the_labels_that_were_trained_on(tmp_path):
    rows = [{"text": text, "y": y, "label": "other"} for text, y in [("a", "p/q"), ("b", "q")] * 3]
    given = {"data": rows, "eval": rows, "label_column": "y", "label_separator": "/", "max_steps": 1}
    metrics = train(**task_run(tmp_path, "multilabel", **given))
    report = evaluate(metrics["out"], rows, backend="numpy")
    assert report["eval_loss"] == pytest.approx(metrics["eval_loss"]) and set(report["labels"]) == {"p", "q"}
    renamed = [{"text": row["text"], "labels": row["y"]} for row in rows]
    assert evaluate(metrics["out"], renamed, backend="numpy") == report
    with pytest.raises(ValueError, match=r"row 1.*'other'"):
        evaluate(metrics["out"], rows, backend="numpy", label_column="label")


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ("embed", {"text_column": "query", "pair_column": "passage"}),
        ("rerank", {"text_column": "query", "pair_column": "passage"}),
        ("rerank", {"pair_column": "passage"}),
        ("tag", {"text_column": "tokens"}),
    ],
)
def test_evaluate_reads_the_texts_that_were_trained_on(tmp_path, task, named):
    rows = read(task_file(tmp_path, task, 9))
    for row in rows:  # the usual columns remain, with other texts
        for name in named.values():
            row[f"my {name}"], row[name] = row[name], re.sub("[aeiou]", "x", row[name])
    given = {flag: f"my {name}" for flag, name in named.items()}
    metrics = train(**task_run(tmp_path, task, data=rows, eval=rows, max_steps=3, **given))
    report = evaluate(metrics["out"], rows, backend="numpy")
    assert report == evaluate(metrics["out"], rows, backend="numpy", **given)
    assert report["eval_loss"] == pytest.approx(metrics["eval_loss"], 1e-5)


@pytest.mark.parametrize("header", ["question,answer", "query,document", "query,text", "text,text_pair"])
def test_a_reranker_predicts_from_the_columns_that_it_trains_on(trained, tmp_path, caplog, header):
    folder, path = trained("rerank"), write_csv(tmp_path / "new.csv", header.split(","), PAIRS[:1])
    caplog.clear()
    assert [(each.text, each.pair) for each in predict(folder, path, backend="numpy")] == PAIRS[:1]
    assert not caplog.text


@pytest.mark.parametrize("task", COLUMNS)
def test_every_output_has_the_tasks_fields(trained, tmp_path, task):
    rows = [("apple plum", text) if task == "rerank" else (text or "a",) for text in TEXTS]
    path = write_csv(tmp_path / "new.csv", COLUMNS[task][: len(rows[0])], rows)
    for name in "out.jsonl", "out.csv", "out.tsv":
        assert run("predict", trained(task), path, "--out", tmp_path / name) == 0
        assert [list(row) for row in read(tmp_path / name)] == [COLUMNS[task]] * len(rows)
    records, cells = read(tmp_path / "out.jsonl"), read(tmp_path / "out.csv")
    assert cells == read(tmp_path / "out.tsv")
    for record, row, found in zip(records, cells, predict(trained(task), path, backend="numpy"), strict=True):
        for name, value in record.items():
            assert value == (row[name] if isinstance(value, str) else json.loads(row[name]))
            attribute = getattr(pickle.loads(pickle.dumps(found)), name)
            if name == "entities":
                value = [pytest.approx(entity, abs=1e-6) for entity in value]
            assert attribute == (value if isinstance(value, list | str) else pytest.approx(value, 1e-6, 1e-6))
    path.write_text(",".join(COLUMNS[task][: len(rows[0])]) + "\n")
    assert run("predict", trained(task), path, "--out", tmp_path / "none.csv") == 0
    assert next(csv.reader([(tmp_path / "none.csv").read_text()])) == COLUMNS[task]


def test_a_tagger_answers_for_every_word_of_a_long_text(trained, backend):
    text = " ".join(word for words, _ in tagged_sentences(30, seed=1) for word in words)
    pipeline, texts = Pipeline(trained("tag"), backend), ["the apple", text, "", "a salt"]
    found = [each.entities for each in pipeline.predict(texts, batch_size=3)]
    assert found[1][-1]["end"] == len(text) and len(found[1]) > 30 and not found[2]
    for text, entities in zip(texts, found, strict=True):
        assert all(entity["text"] == text[entity["start"] : entity["end"]] for entity in entities)
        alone = next(pipeline.predict([text])).entities
        assert entities == [
            each | {"probability": pytest.approx(each["probability"], 1e-4)} for each in alone
        ]


def test_a_taggers_offsets_count_the_spaces_before_a_text(trained, monkeypatch, capsys):
    text, pipeline = "  the apple ", Pipeline(trained("tag"), "numpy")
    (given,), (in_table,) = pipeline.predict([text]), pipeline.predict([{"text": text}])
    assert given.entities and given == in_table
    monkeypatch.setattr(sys, "stdin", io.StringIO(text + "\n"))
    assert run("predict", trained("tag"), "-") == 0
    assert capsys.readouterr().out.splitlines()[1].startswith(f'"{text}",')


def test_kept_columns_stay_text_and_replace_no_field(trained, tmp_path):
    header, row = ["=id", "text", "label", "input_label", "zip"], ["=1+1", "apple", "mine", "too", "007"]
    path = write_csv(tmp_path / "a.csv", header, [row])
    for name in "out.jsonl", "out.csv":
        line = ["predict", trained("classify"), path, "--out", tmp_path / name]
        assert run(*line, "--keep", "=id, label,input_label,zip,text") == 0
    kept = {"input_input_label": "mine", "input_label": "too", "zip": "007", "input_text": "apple"}
    assert dict(list(read(tmp_path / "out.jsonl")[0].items())[4:]) == {"=id": "=1+1"} | kept
    assert dict(list(read(tmp_path / "out.csv")[0].items())[4:]) == {"'=id": "'=1+1"} | kept
    pipeline = Pipeline(trained("classify"), "numpy")
    frame = needs("pandas").DataFrame({"index": [5], "text": ["apple"], "label": ["mine"]})
    (found,) = pipeline.predict(frame, keep=["index", "label"])
    assert (found.index, found.input_label, len(found)) == ("5", "mine", 6)
    assert found._replace(text="b").input_label == "mine"
    with pytest.raises(ValueError, match="no column is called 'date'"):
        list(pipeline.predict(path, keep="date"))
    with pytest.raises(ValueError, match="--keep: got one for texts that are in no file"):
        pipeline.predict(["apple"], keep="id")


def test_top_k_and_threshold(trained):
    (found,) = predict(trained("classify"), ["apple"], top_k=2, backend="numpy")
    assert next(iter(found.probabilities.items())) == (found.label, found.probability)
    assert len(found.probabilities) == 2
    pipeline = Pipeline(trained("multilabel"), "numpy")
    (usual,) = pipeline.predict(["apple"])
    assert usual.labels == [name for name, chance in usual.probabilities.items() if chance >= 0.3]
    (everything,) = pipeline.predict(["apple"], threshold=0, top_k=1)
    assert len(everything.labels) == 4 and list(everything.probabilities) == [usual.label]
    assert next(pipeline.predict(["apple"])).labels == usual.labels


@pytest.mark.parametrize(
    ("task", "call", "message"),
    [
        ("classify", lambda p: p.predict(["a"], threshold=0.2), "--threshold: got one, expected none"),
        ("classify", lambda p: p.predict(["a"], top_k=0), "--top-k: got 0"),
        ("classify", lambda p: p.predict(["a"], batch_size=0), "--batch-size: got 0"),
        ("classify", lambda p: p.rank("a", ["b"]), "is no reranker"),
        ("classify", lambda p: p.evaluate([], label_separator=";"), "--label-separator: got one"),
        ("classify", lambda p: p.embed(["a"], prompt="other"), "--prompt: got 'other'.*'query'"),
        ("classify", lambda p: p.embed(["a"], truncate_dim=65), "--truncate-dim: got 65"),
        ("multilabel", lambda p: p.predict(["a"], threshold=2), "--threshold: got 2"),
        ("regress", lambda p: p.predict(["a"], top_k=1), "--top-k: got 1, expected none"),
        ("rerank", lambda p: p.rank(["a"], ["b"]), "query: got"),
        ("rerank", lambda p: p.rank("a", [("b", "c")]), "passages: got a pair on line 1"),
    ],
)
def test_arguments_that_do_not_suit_are_refused_at_the_call(trained, task, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Pipeline(trained(task), "numpy"))


def test_rank_gives_the_best_passages_first(trained):
    pipeline = Pipeline(trained("rerank"), "numpy")
    scores = [each.score for each in pipeline.predict(PAIRS)]
    expected = sorted(zip(range(4), scores, TEXTS, strict=True), key=lambda each: -each[1])
    assert pipeline.rank("apple plum", TEXTS) == expected
    assert [(r.position, r.score, r.text) for r in pipeline.rank("apple plum", TEXTS, 2)] == expected[:2]
    assert pipeline.rank("apple plum", []) == []


@pytest.mark.parametrize("other", ["id", "question"])
def test_rank_finds_the_passages_of_a_table(trained, other):
    pipeline = Pipeline(trained("rerank"), "numpy")
    assert pipeline.rank("apple", [{other: "a", "passage": "pear"}]) == pipeline.rank("apple", ["pear"])


def test_half_an_emoji_in_a_list_is_read_as_in_a_file(trained):
    tagger, reranker = (Pipeline(trained(task), "numpy") for task in ("tag", "rerank"))
    cut, mended = "\ud83d apple", "\ufffd apple"
    assert list(tagger.predict([cut])) == list(tagger.predict([mended]))
    assert list(reranker.predict([(cut, cut)])) == list(reranker.predict([(mended, mended)]))
    assert reranker.rank(cut, [cut]) == reranker.rank(mended, [mended])


def test_the_first_releases_pickle_of_a_prediction_loads():
    stored = b"crawkernels.model._training.inference\nPrediction\n(Va\nNVb\nF0.5\nNI3\nt\x81."
    found = pickle.loads(stored)
    assert tuple(found) == ("a", None, "b", 0.5, None, 3) and (found.line, found.text_pair) == (3, None)


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_transformers_gives_our_answers(trained, task):
    peer = needs("transformers").pipeline("text-classification", str(trained(task)), device="cpu")
    answers = zip(
        peer(TEXTS, top_k=None, truncation=True),
        predict(trained(task), TEXTS, backend="numpy", top_k=None if task == "regress" else 9),
        strict=True,
    )
    for theirs, ours in answers:
        if task == "regress":
            assert ours.score == pytest.approx(theirs[0]["score"], 1e-4)
        else:
            assert ours.probabilities == pytest.approx({e["label"]: e["score"] for e in theirs}, 1e-4)


def test_cross_encoder_gives_our_scores_with_its_own_settings(trained, tmp_path):
    library = needs("sentence_transformers")
    peer = library.CrossEncoder(str(trained("rerank")), device="cpu")

    def check(folder):
        theirs = library.CrossEncoder(str(folder), device="cpu").predict(PAIRS)
        ours = [each.score for each in predict(folder, PAIRS, backend="numpy")]
        assert_close("scores", np.array(ours), theirs, 1e-4)
        return ours

    plain = check(trained("rerank"))
    peer.activation_fn = needs("torch").nn.Identity()
    peer.prompts, peer.default_prompt_name = {"query": "salt: "}, "query"
    peer.save(str(tmp_path), create_model_card=False)
    prompted = check(tmp_path)
    settings = json.loads((path := tmp_path / "sentence_bert_config.json").read_text())
    settings |= {"max_seq_length": 9, "processor_kwargs": {"truncation_side": "left"}}
    path.write_text(json.dumps(settings))
    assert plain != prompted != check(tmp_path)


def test_a_published_reranker_gives_cross_encoders_scores():
    folder = str(checkpoint("cross-encoder/ms-marco-MiniLM-L6-v2"))
    query, passages = "How many live in Berlin?", ["Berlin has 3.5 million people.", "", "A museum. " * 200]
    theirs = needs("sentence_transformers").CrossEncoder(folder, device="cpu").rank(query, passages)
    ours = Pipeline(folder, "numpy").rank(query, passages)
    assert [each.position for each in ours] == [each["corpus_id"] for each in theirs]
    assert [each.score for each in ours] == pytest.approx([each["score"] for each in theirs], 1e-4)


def test_a_model_of_several_scores_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained("classify"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"problem_type": "regression"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="num_labels: got 3, expected one score"):
        predict(folder, ["apple"], backend="numpy")
