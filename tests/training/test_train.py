"""Whole runs, and what Transformers makes of their models."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.tiny_bert import checkpoint
from support.training_runs import labelled_rows, losses, small_run, weights, words, write_csv

from rawkernels.model import Bert, predict, train
from rawkernels.model._cli import main
from rawkernels.model._data.columns import Example
from rawkernels.model._hub.tokenizer import Tokenizer
from rawkernels.model._tasks._settings import Settings
from rawkernels.model._training.run_folder import new_folder


def opened_by_transformers(kind, folder):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def assert_transformers_logits(folder, texts, backend):
    model, tokenizer = opened_by_transformers(transformers.AutoModelForSequenceClassification, folder)
    with torch.no_grad():
        expected = model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits
    found = list(predict(folder, texts, backend=backend, batch_size=3))
    np.testing.assert_allclose([each.logits for each in found], expected, rtol=0, atol=1e-4)
    assert [each.label for each in found] == [model.config.id2label[int(i)] for i in expected.argmax(1)]


def test_a_classifier_learns_and_reports_what_it_scores(backend, tmp_path, plots):
    rows = list(labelled_rows(31, seed=1))
    rows[0] = rows[0][0], "fruit"  # a wrong label, so that no score is perfect
    held_out = write_csv(tmp_path / "eval.csv", ["text", "label"], rows)
    settings = small_run(
        tmp_path, backend=backend.spec, eval=held_out, max_steps=None, epochs=9, eval_every=30
    )
    assert main(words(settings)) == 0

    out = settings["out"]
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["steps"] == 63 and [step for step, _ in losses(out)] == list(range(1, 64))
    assert metrics["eval_accuracy"] == 30 / 31 and metrics["majority_accuracy"] == 10 / 31
    assert metrics["eval_macro_f1"] == pytest.approx((20 / 21 + 1 + 20 / 21) / 3)
    assert metrics["tokens_per_second"] == metrics["tokens"] / metrics["train_seconds"]
    assert metrics["train_loss"] == pytest.approx(np.mean([loss for _, loss in losses(out)[-7:]]))
    logits = np.array([each.logits for each in predict(out, held_out, backend=backend)])
    labels = [Bert.from_pretrained(out, backend="numpy").label_names.index(label) for _, label in rows]
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels))
    assert metrics["eval_loss"] == pytest.approx(
        float(loss), rel=1e-5 if metrics["dtype"] == "float32" else 3e-2
    )
    assert (out / "metrics.jsonl").read_text().count("eval_accuracy") == 3
    assert (out / "training.png").read_bytes().startswith(b"\x89PNG")
    assert not [path.name for path in out.iterdir() if path.name.startswith((".", "checkpoint"))]
    assert_transformers_logits(out, ["Apple and SALT", "", "the secret " * 40, "naïve 東京"], backend)


def test_pairs_are_cut_counted_and_typed(backend, tmp_path, caplog):
    rows = [(text, text.split()[0], label) for text, label in labelled_rows(20)]
    rows += [("apple " * 30, "pear", "fruit"), ("salt", "atom " * 30, "NA")]
    settings = small_run(tmp_path, backend=backend)
    write_csv(settings["data"], ["premise", "hypothesis", "label"], rows)
    assert train(**settings)["truncated_examples"] == 2
    assert "Cut 2 pairs to 16 tokens" in caplog.text
    assert_transformers_logits(settings["out"], [row[:2] for row in rows[-4:]], backend)


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_pretraining_then_fine_tuning(backend, tmp_path, optimizer):
    rate, steps = {"adam": (3e-3, 30), "lamb": (5e-2, 80)}[optimizer]
    settings = small_run(tmp_path, "mlm", backend=backend, optimizer=optimizer, lr=rate, max_steps=steps)
    metrics, out = train(**settings | {"held_out": 0.2}), settings["out"]
    assert metrics["eval_loss"] < losses(out)[0][1] - 0.8

    model, tokenizer = opened_by_transformers(transformers.AutoModelForMaskedLM, out)
    inputs = tokenizer(["the [MASK] apple"], return_tensors="pt")
    assert inputs["input_ids"][0, 2] == tokenizer.mask_token_id
    logits = Bert.from_pretrained(out, backend=backend).logits(inputs["input_ids"].numpy())
    np.testing.assert_allclose(backend.to_numpy(logits), model(**inputs).logits.detach(), rtol=0, atol=1e-4)

    tuned = tmp_path / "tuned"
    train(**small_run(tmp_path, backend=backend, model=out, config=None, out=tuned, max_steps=2))
    assert_transformers_logits(tuned, ["apple", "salt"], backend)


@pytest.mark.parametrize("task", ["classify", "mlm"])
@pytest.mark.parametrize(
    ("kind", "name"), [("roberta", "FacebookAI/roberta-base"), ("xlm-roberta", "FacebookAI/xlm-roberta-base")]
)
def test_roberta_and_xlm_r_with_their_tokenizers(tmp_path, kind, name, task):
    source = checkpoint(name, weights=False)
    settings = small_run(tmp_path, task, kind, tokenizer=source, max_steps=1, batch_size=2)
    config = json.loads(settings["config"].read_text()) | {"hidden_size": 8, "type_vocab_size": 1}
    settings["config"].write_text(json.dumps(config))
    if task == "mlm":
        assert train(**settings)["eval_loss"] > 10
        opened_by_transformers(transformers.AutoModelForMaskedLM, settings["out"])
    else:
        train(**settings)
        assert_transformers_logits(settings["out"], [("Héllo there", "東京"), ("a " * 30, "b")], "numpy")


@pytest.mark.parametrize(
    ("kind", "name"), [("bert", "FacebookAI/roberta-base"), ("roberta", "google-bert/bert-base-uncased")]
)
def test_a_tokenizer_of_another_architecture(tmp_path, kind, name):
    source = checkpoint(name, weights=False)
    settings = small_run(tmp_path, model_type=kind, tokenizer=source, max_steps=1, batch_size=2)
    config = json.loads(settings["config"].read_text()) | {"hidden_size": 8, "initializer_range": 0.5}
    settings["config"].write_text(json.dumps(config))
    out = train(**settings)["out"]
    model, tokenizer = opened_by_transformers(transformers.AutoModelForSequenceClassification, out)
    original = transformers.AutoTokenizer.from_pretrained(source)
    assert tokenizer("Héllo there")["input_ids"] == original("Héllo there")["input_ids"]
    assert model.config.pad_token_id == tokenizer.pad_token_id == original.pad_token_id
    assert_transformers_logits(out, [("Héllo there", "東京"), ("a " * 30, "b")], "numpy")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("google-bert/bert-base-uncased", {"do_lower_case": False, "truncation_side": "left"}),
        ("google-bert/bert-base-uncased", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("FacebookAI/roberta-base", {"add_prefix_space": True}),
    ],
)
def test_tokenizer_config_wins_as_in_transformers(tmp_path, name, changes):
    for file in "config.json", "tokenizer.json":
        (tmp_path / file).write_bytes((checkpoint(name, weights=False) / file).read_bytes())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(changes))
    ours, theirs = Tokenizer.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for texts in ("Héllo World 東京",), ("one two " * 30 + "end", "three " * 70 + "four"):
        expected = theirs(*texts, truncation=True, max_length=16)["input_ids"]
        assert ours.encode([Example(1, *texts)], 16).ids.tolist() == expected


def test_text_that_the_tokenizer_cannot_read_is_reported(tmp_path, caplog):
    settings = small_run(tmp_path, max_steps=1)
    english = train(**settings)["out"]
    assert "unknown" not in caplog.text
    write_csv(settings["data"], ["text", "label"], [("東京", "a"), ("大阪", "b")] * 5)
    train(**settings | {"config": None, "model": english, "out": tmp_path / "tuned"})
    assert "50% of the tokens are unknown" in caplog.text


def test_a_real_checkpoint_is_fine_tuned_with_the_default_recipe(backend, tmp_path):
    model = checkpoint("sentence-transformers/all-MiniLM-L6-v2")
    settings = small_run(tmp_path, backend=backend, model=model, config=None, lr=None, max_steps=2)
    train(**settings)
    assert json.loads((settings["out"] / "run.json").read_text())["settings"]["--lr"] == 2e-4
    assert_transformers_logits(settings["out"], ["Where is my card?", "An apple, a pear."], backend)


@pytest.mark.parametrize("task", ["classify", "mlm"])
def test_accumulation_matches_one_large_batch(backend, tmp_path, task):
    # 45 texts in batches of 11 leave a last batch of one, and so two empty parts.
    settings = small_run(tmp_path, task, backend=backend, dropout=0, dtype="fp32", batch_size=11, lr=5e-4)
    whole = train(**settings)
    parts = train(**settings | {"accumulate": 3, "out": tmp_path / "parts"})
    np.testing.assert_allclose(losses(tmp_path / "parts"), losses(settings["out"]), rtol=0, atol=1e-5)
    np.testing.assert_allclose(weights(tmp_path / "parts"), weights(settings["out"]), rtol=0, atol=1e-5)
    assert parts["eval_loss"] == pytest.approx(whole["eval_loss"], abs=1e-5)


def test_with_no_arguments_it_learns_docstrings(tmp_path, monkeypatch, capsys, plots):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--cache-dir", "cache"]) == 0
    metrics = json.loads((tmp_path / "runs/docstrings-1/metrics.json").read_text())
    assert metrics["eval_accuracy"] > 2.5 * metrics["majority_accuracy"]
    said = capsys.readouterr().err
    assert "tokens/s" in said and f"accuracy {metrics['eval_accuracy']:.1%} (majority baseline" in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 0}, "--batch-size: got 0, expected at least 1"),
        ({"accumulate": 9}, "--accumulate: got 9, expected at most --batch-size, 8"),
        ({"out": "data.csv/out"}, "cannot write to data.csv/out (Not a directory); choose another --out"),
        ({"task": "mlm", "cache_dir": "data.csv"}, "choose another --cache-dir"),
        ({"lr": "nan"}, "--lr: got nan"),
        ({"max_length": 161}, "the model's limit is 160"),
        ({"dtype": "int8"}, "dtype: got int8"),
        ({"backend": "tpu"}, "backend: got 'tpu'"),
        ({"tokenizer": "tiny.json"}, "--tokenizer: got the file"),
        ({"config": "huge"}, "--config: got 'huge'"),
        ({"model": "."}, "--model and --config: got both"),
        ({"data": "absent.csv"}, "absent.csv does not exist"),
        ({"label_column": "y"}, "data.csv, line 1: no column is called 'y'"),
        ({"resume": True, "out": None}, "--resume: expected --out"),
        ({"config": None, "model": "gpt"}, "model_type: got 'gpt2'"),
    ],
)
def test_bad_settings_are_explained_and_write_nothing(tmp_path, monkeypatch, capsys, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt/config.json").write_text('{"model_type": "gpt2"}')
    assert main(words(small_run(tmp_path, **changes))) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_runs_that_start_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [new_folder(Settings("a.csv.gz")).as_posix() for _ in range(2)] == ["runs/a-1", "runs/a-2"]


def test_info_lists_each_back_end(backend, capsys):
    assert main(["info"]) == 0
    said = capsys.readouterr().out
    assert backend.device in said and all(f"\n  {name}" in said for name in ("cuda", "sycl", "numpy"))
