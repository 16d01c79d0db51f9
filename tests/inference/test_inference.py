"""`predict` and `embed`."""

import csv
import io
import itertools
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.packages import needs
from support.tiny_bert import checkpoint
from support.training_runs import labelled_rows, small_run, wait_for, write_csv

from rawkernels.model import Bert, embed, predict, train
from rawkernels.model._cli import main

TEXTS = ["Where is my card?", "", "  Naïve café, 東京!  ", "the Apple and a pear " * 80, "salt"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return train(**small_run(tmp_path_factory.mktemp("classifier"), max_steps=60))["out"]


@pytest.fixture(scope="module")
def sentence_transformers():
    return needs("sentence_transformers")


def test_predictions_come_in_input_order(classifier, backend, tmp_path, capsys):
    rows = list(labelled_rows(20, seed=2))
    path = write_csv(tmp_path / "new.csv", ["id", "Text"], [(i, text) for i, (text, _) in enumerate(rows)])
    assert main(["predict", classifier, str(path), "--batch-size", "7", "--backend", backend.spec]) == 0
    found = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["text"], row["label"]) for row in found] == rows
    assert [int(row["line"]) for row in found] == list(range(2, 22))
    assert all(0.5 < float(row["probability"]) <= 1 for row in found)


def test_predict_streams(classifier):
    first = list(
        itertools.islice(predict(classifier, itertools.repeat("apple plum melon"), backend="numpy"), 3)
    )
    assert [(each.line, each.label) for each in first] == [(1, "fruit"), (2, "fruit"), (3, "fruit")]


def test_lines_on_standard_input(classifier, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("salt metal atom\napple plum melon\n"))
    assert main(["predict", classifier, "-", "--backend", "numpy"]) == 0
    assert [row["label"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == ["NA", "fruit"]


def test_standard_input_is_decoded_like_a_file(classifier, monkeypatch, capsys):
    def run(data, *flags):
        stdin = io.TextIOWrapper(io.BytesIO(data), "ascii", "surrogateescape", newline="\n")  # as on Linux
        monkeypatch.setattr("sys.stdin", stdin)
        status = main(["predict", classifier, "-", "--backend", "numpy", *flags])
        return capsys.readouterr()[status]

    assert '\n"café",' in run("café\n".encode("utf-8-sig"))
    assert '\n"café",' in run("café\n".encode("cp1252"), "--encoding", "cp1252")
    assert run(b"") == run(b"a\n").splitlines(keepends=True)[0]
    assert "see --encoding" in run("café\n".encode("cp1252"))
    clean = run(b"salt metal\napple\n")
    for data in "salt metal\r\napple\r\n", "salt metal\rapple\r", "\ufeffsalt metal\n\ufeffapple\n":
        assert run(data.encode()) == clean
    wide = "salt metal\r\napple\r\n".encode("utf-16-le")
    assert run(wide, "--encoding", "utf-16-le") == clean
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(wide)))
    main(["predict", classifier, "-", "--backend", "numpy"])
    assert "line 1: this holds NUL characters; if it is UTF-16, pass --encoding" in capsys.readouterr().err


def test_a_table_on_standard_input(classifier, monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"id,text\n1,good\n")))
        assert main(["predict", classifier, "-", "--backend", "numpy", *flags]) == 0
        out, err = capsys.readouterr()
        return [row["text"] for row in csv.DictReader(io.StringIO(out))], "--text-column 'text'" in err

    assert run() == (["id,text", "1,good"], True)
    assert run("--text-column", "text") == (["good"], False)


def test_a_terminal_is_shown_control_characters_and_obeys_none(classifier, tmp_path, monkeypatch, capsys):
    path = write_csv(tmp_path / "a\x1b[2J.csv", ["text"], [["a\x1b[2J\x9bb"], [], ["c"]])
    line = ["predict", classifier, str(path), "--backend", "numpy"]
    assert main(line) == 0
    out, err = capsys.readouterr()
    assert '"a\x1b[2J\x9bb"' in out and r"a\x1b[2J.csv: passed over" in err
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert main(line) == 0 and r'"a\x1b[2J\x9bb"' in capsys.readouterr().out
    path.write_text("")
    assert main(line) == 1 and r"a\x1b[2J.csv is empty" in capsys.readouterr().err


def test_predict_reads_the_columns_that_were_trained_on(tmp_path):
    settings = small_run(tmp_path, max_steps=1, text_column="subject", pair_column="body")
    data = write_csv(settings["data"], ["subject", "body", "label"], [("a", "b", "x"), ("c", "d", "y")] * 3)
    out, other = train(**settings)["out"], write_csv(tmp_path / "other.csv", ["text"], ["e"])
    assert next(predict(out, data, backend="numpy"))[:2] == ("a", "b")
    assert next(predict(out, data, backend="numpy", text_column="body"))[:2] == ("b", None)
    assert next(predict(out, other, backend="numpy"))[:2] == ("e", None)


@pytest.mark.parametrize("pairs", [True, False])
def test_texts_of_the_other_kind_get_one_warning(classifier, tmp_path, caplog, pairs):
    same, other = [("a", "b")] * 2, ["a"] * 2
    if pairs:
        settings = small_run(tmp_path, max_steps=1)
        write_csv(
            settings["data"], ["premise", "hypothesis", "label"], [("a", "b", "x"), ("c", "d", "y")] * 3
        )
        classifier = train(**settings)["out"]
    else:
        same, other = other, same
    caplog.clear()
    assert len(list(predict(classifier, same, backend="numpy"))) == 2 and not caplog.text
    assert len(list(predict(classifier, same + other, backend="numpy"))) == 4
    (warning,) = caplog.messages
    assert f"trained on {'pairs' if pairs else 'single texts'}, but line 3" in warning


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(("command", "name"), [("predict", "out.csv"), ("embed", "out.npy")])
def test_a_result_that_overflows_is_not_written(classifier, backend, tmp_path, capsys, command, name):
    folder = shutil.copytree(classifier, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    salt = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["salt"]
    weights["bert.embeddings.word_embeddings.weight"][salt, 0] = 1e6
    save_file(weights, folder / "model.safetensors")
    path = write_csv(tmp_path / "a.csv", ["text"], [["apple"], ["salt"], ["pear"]])
    line = [command, str(folder), str(path), "--out", str(tmp_path / name), "--backend", backend.spec]
    assert main([*line, "--dtype", "fp16"]) == 1
    assert "line 3 is not finite with --dtype float16" in capsys.readouterr().err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.csv", "model"]
    assert main(line) == 0
    with pytest.raises(
        ValueError, match=r"word_embeddings\.weight: got values that are not finite in float16"
    ):
        Bert.from_pretrained(folder, backend="numpy").save_pretrained(tmp_path / "half", "fp16")
    assert not (tmp_path / "half").exists()


def test_sigterm_leaves_no_file(classifier, tmp_path):
    line = ["predict", classifier, "-", "--out", tmp_path / "out.csv", "--backend", "numpy"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "rawkernels", *line], **pipes) as process:
        wait_for(lambda: any(tmp_path.iterdir()), process)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert not any(tmp_path.iterdir())


def test_a_signal_that_interrupts_no_read_still_ends_the_wait_for_input(classifier, tmp_path):
    """As one does that comes just before the read, or here to another thread."""
    script = """
import os, signal, sys, threading, time
from rawkernels.model._cli import main
def send():
    while not os.listdir(sys.argv[2]):
        time.sleep(0.01)
    time.sleep(0.5)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
threading.Thread(target=send, daemon=True).start()
main(["predict", sys.argv[1], "-", "--out", sys.argv[2] + "/out.csv", "--backend", "numpy"])
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, classifier, tmp_path], stdin=subprocess.PIPE
    ) as process:
        assert process.wait(60) == -signal.SIGTERM
    assert not any(tmp_path.iterdir())


def test_other_peoples_classifiers(classifier, tmp_path):
    folder = shutil.copytree(classifier, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"problem_type": "multi_label_classification"}
    (folder / "config.json").write_text(json.dumps(config))
    found = next(predict(folder, ["apple"], backend="numpy"))
    assert found.probability == pytest.approx(1 / (1 + np.exp(-found.logits.max())))
    weights = load_file(folder / "model.safetensors")
    save_file({k: w for k, w in weights.items() if "classifier" not in k}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="lacks its classifier's weights"):
        predict(folder, ["apple"], backend="numpy")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_no_text_becomes_a_formula(classifier, tmp_path, suffix):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "＝1"], ["-1", "a = b", "a;=1"]
    path, out = write_csv(tmp_path / "a.csv", ["text"], zip(formulas + harmless)), tmp_path / f"b{suffix}"
    assert main(["predict", classifier, str(path), "--out", str(out), "--backend", "numpy"]) == 0
    lines = out.read_text("utf-8").splitlines()
    if suffix == ".jsonl":
        assert [json.loads(line)["text"] for line in lines] == formulas + harmless
        return
    rows = csv.DictReader(lines, delimiter="," if suffix == ".csv" else "\t")
    assert [row["text"] for row in rows] == [f"'{text}" for text in formulas] + harmless
    assert not any(cell.startswith("=") for row in csv.reader(lines, delimiter=";") for cell in row)


@pytest.mark.parametrize(("command", "name"), [("predict", "out.csv"), ("embed", "out.npy")])
def test_an_output_file_survives_refusals_and_bad_input(classifier, tmp_path, capsys, command, name):
    path, out = tmp_path / "a.csv", tmp_path / name
    path.write_text("id,text\n1,a\n2,b,c\n")
    out.write_text("mine")
    line = [command, classifier, str(path), "--out", str(out), "--batch-size", "1", "--backend", "numpy"]
    assert main(line) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*line, "--overwrite"]) == 1 and "a.csv, line 3" in capsys.readouterr().err
    assert out.read_text() == "mine" and len(list(tmp_path.iterdir())) == 2


def test_wrong_arguments_are_explained(classifier, tmp_path):
    with pytest.raises(ValueError, match="pass a list"):
        predict(classifier, "a text, not a file")
    with pytest.raises(TypeError, match="got None at position 2"):
        embed(classifier, ["a", None], backend="numpy")
    with pytest.raises(ValueError, match="is no classifier"):
        predict(train(**small_run(tmp_path, "mlm", max_steps=1))["out"], ["a"], backend="numpy")
    with pytest.raises(TypeError, match="texts: got a dict"):
        embed(classifier, {"text": ["a", "b"]})
    with pytest.raises(TypeError, match="--header: got"):
        embed(classifier, __file__, header=["text"])
    out = tmp_path / "new/vectors.npy"
    assert embed(classifier, [], backend="numpy", out=out).shape == (0, 64)
    with pytest.raises(ValueError, match="exists; pass --overwrite"):
        embed(classifier, ["a"], backend="numpy", out=out)
    assert embed(classifier, ["a"], backend="numpy", out=out, overwrite=True).shape == (1, 64)


def test_embed_matches_sentence_transformers(backend, tmp_path, sentence_transformers, caplog):
    folder = str(checkpoint("sentence-transformers/all-MiniLM-L6-v2"))
    expected = sentence_transformers.SentenceTransformer(folder, device="cpu").float().encode(TEXTS)
    path, out = write_csv(tmp_path / "a.csv", ["id", "text"], enumerate(TEXTS)), tmp_path / "vectors.npy"
    line = ["embed", folder, str(path), "--out", str(out), "--batch-size", "2", "--backend", backend.spec]
    assert main(line) == 0
    assert "Cut 1 text to 256 tokens" in caplog.text
    np.testing.assert_allclose(np.load(out), expected, rtol=0, atol=1e-4)


def sentence_folder(classifier, folder, pooling, kinds=("Transformer", "Pooling")):
    shutil.copytree(classifier, folder)
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 12, "do_lower_case": false}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **pooling}))
    return folder


@pytest.mark.parametrize(
    "modes",
    [
        ["cls_token"],
        ["max_tokens"],
        ["mean_sqrt_len_tokens"],
        ["weightedmean_tokens"],
        ["lasttoken"],
        ["mean_tokens", "cls_token", "max_tokens"],
    ],
)
def test_each_pooling_in_old_and_new_folders(classifier, tmp_path, sentence_transformers, modes):
    pooling = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{mode}": True for mode in modes}
    old = sentence_folder(classifier, tmp_path / "old", pooling)
    peer = sentence_transformers.SentenceTransformer(str(old), device="cpu")
    np.testing.assert_allclose(embed(old, TEXTS, backend="numpy"), peer.encode(TEXTS), rtol=0, atol=1e-4)
    peer.prompts, peer.default_prompt_name = {"query": "salt: "}, "query"
    peer.truncate_dim = 50
    peer.save(str(tmp_path / "new"), create_model_card=False)
    found = embed(tmp_path / "new", TEXTS, backend="numpy")
    np.testing.assert_allclose(found, peer.encode(TEXTS), rtol=0, atol=1e-4)


def test_a_plain_folder_gets_the_mean(classifier, sentence_transformers):
    expected = sentence_transformers.SentenceTransformer(classifier, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embed(classifier, TEXTS, backend="numpy"), expected, rtol=0, atol=1e-4)


def test_other_modules_are_refused_by_name(classifier, tmp_path):
    folder = sentence_folder(classifier, tmp_path / "other", {}, ("Transformer", "Pooling", "LSTM"))
    with pytest.raises(ValueError, match="LSTM"):
        embed(folder, TEXTS, backend="numpy")
