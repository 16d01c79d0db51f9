"""`--overwrite` replaces the run or model that is there and nothing else, all at once or not at all."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from support.tiny_tokenizers import tiny_pipeline, tokenizer_folder
from support.training_runs import assert_same_run, small_run

from rawkernels.model import predict, train
from rawkernels.model._core.messages import InputError, TrainingError
from rawkernels.model._training import switch
from rawkernels.model._training.run_folder import RunFolder


def seen(folder):
    """What a reader finds, through links too."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(name): (folder / name).read_bytes() for name in names if not str(name).startswith(".")}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def settings(tmp_path):
    return small_run(tmp_path, max_steps=3, overwrite=True)


@pytest.fixture
def with_vocabulary(tmp_path):
    """A tokenizer that is saved with a vocab.txt."""
    return tokenizer_folder(tmp_path / "tokenizer", "WordPiece", "bert", bare=True)


def test_the_users_vocabulary_outlives_every_run(settings, with_vocabulary):
    mine = {"vocab.txt": b"apple\npear\n", "merges.txt": b"mine", "notes/a.txt": b"mine"}
    out = write(settings["out"], mine)
    for changes in {}, {"tokenizer": with_vocabulary}, {}:
        train(**settings | changes)
        assert seen(out).items() >= mine.items()
        assert next(predict(out, ["apple"], backend="numpy")).label


def test_a_models_own_vocabulary_goes_with_it(settings, with_vocabulary):
    train(**settings | {"tokenizer": with_vocabulary})
    assert "vocab.txt" in seen(settings["out"])
    train(**settings)
    assert "vocab.txt" not in seen(settings["out"])


@pytest.mark.parametrize(
    ("theirs", "mine"),
    [
        ({"vocab.txt": b"[UNK]\r\na\r\n"}, ["vocab.json"]),
        ({"vocab.json": b'{"a": 0}', "merges.txt": b""}, ["vocab.txt"]),
        ({"spm.model": b"pieces"}, ["vocab.txt", "merges.txt"]),
        ({}, ["vocab.txt", "vocab.json"]),
    ],
)
def test_so_does_only_its_own_where_it_has_no_tokenizer_json(settings, theirs, mine):
    out = write(settings["out"], {"model.safetensors": b"", **theirs, **dict.fromkeys(mine, b"mine")})
    train(**settings)
    assert seen(out).keys() & {*theirs, *mine} == set(mine)


@pytest.mark.parametrize(
    "name", ["config.json", "run.json", "metrics.json", "added_tokens.json", "modules.json"]
)
def test_a_file_of_the_users_that_is_in_the_way_is_named(settings, name):
    out = write(settings["out"], {name: b"{}"})
    with pytest.raises(InputError, match=f"{name} belongs to no run or model"):
        train(**settings)
    assert seen(out) == {name: b"{}"}


@pytest.mark.parametrize("flag", ["data", "eval"])
def test_the_data_is_never_replaced(settings, flag):
    out = Path(train(**settings)["out"])
    rows = "".join(json.dumps({"text": "a", "label": label}) + "\n" for label in ["NA", "fruit"] * 5)
    (out / "metrics.jsonl").write_text(rows)
    before = seen(out)
    with pytest.raises(InputError, match=r"the run would replace (DATA|--eval)"):
        train(**settings | {flag: out / "metrics.jsonl"})
    assert seen(out) == before


def test_a_model_that_another_library_saved_is_replaced_whole(settings, tmp_path):
    modules = [{"type": "a.B", "path": path} for path in ("", "1_Pooling", "dense", "linked")]
    theirs = dict.fromkeys(
        [
            *(
                "config.json",
                "generation_config.json",
                "pytorch_model.bin",
                "model-00001-of-00002.safetensors",
            ),
            *("part.safetensors", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
            *("sentence_bert_config.json", "1_Pooling/config.json", "dense/model.safetensors"),
        ],
        b"{}",
    )
    theirs["model.safetensors.index.json"] = b'{"weight_map": {"a": "part.safetensors"}}'
    theirs["modules.json"] = json.dumps(modules).encode()
    theirs["tokenizer.json"] = tiny_pipeline("BPE").to_str().encode()
    theirs["vocab.json"] = json.dumps(tiny_pipeline("BPE").get_vocab()).encode()
    mine = dict.fromkeys(["README.md", "vocab.txt", "other.safetensors", "dense/notes.txt"], b"mine")
    out, elsewhere = (
        write(settings["out"], theirs | mine),
        write(tmp_path / "elsewhere", {"config.json": b"{}"}),
    )
    (out / "linked").symlink_to(elsewhere)
    train(**settings)
    fresh = seen(Path(train(**settings | {"out": tmp_path / "fresh"})["out"]))
    assert seen(out).keys() - {"linked/config.json"} == fresh.keys() | mine.keys()
    assert seen(out).items() >= mine.items() and seen(elsewhere) and not (out / "1_Pooling").exists()
    assert not list(out.glob(".*"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_failed_run_leaves_the_old_model_and_its_record(settings):
    metrics, out = train(**settings), settings["out"]
    before = seen(out)
    with pytest.raises(TrainingError, match="the loss became"):
        train(**settings | {"lr": 1e30, "max_steps": 8})
    assert seen(out) == before
    assert train(**settings | {"overwrite": False, "resume": True}) == metrics


def test_a_stopped_run_resumes_beside_the_old_model(settings, tmp_path, monkeypatch):
    out, new = Path(train(**settings)["out"]), settings | {"max_steps": 5, "vocab_size": 60}
    before = seen(out)

    def save_and_signal(*arguments, save=RunFolder.save_checkpoint):
        save(*arguments)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"--out {out} --resume"):
        patch.setattr(RunFolder, "save_checkpoint", save_and_signal)
        train(**new | {"save_every": 2})
    assert seen(out) == before
    history, again = (out / ".new-run/metrics.jsonl").read_text(), new | {"overwrite": False, "resume": True}
    with pytest.raises(InputError, match="--max-steps was 5 and is now 6"):
        train(**again | {"max_steps": 6})
    train(**again)
    assert (out / "metrics.jsonl").read_text().startswith(history) and not list(out.glob(".*"))
    assert_same_run(out, Path(train(**new | {"out": tmp_path / "unbroken"})["out"]))


OLD = {
    "config.json": b"1",
    "metrics.json": b"1",
    "weights": b"1",
    "only old": b"1",
    "old/a": b"1",
    "both/a": b"1",
}
NEW = {
    "config.json": b"2",
    "metrics.json": b"2",
    "weights": b"2",
    "only new": b"2",
    "new/a": b"2",
    "both/a": b"2",
}
MINE = {"notes": b"0", "both/notes": b"0"}
OPERATIONS = "replace", "rename", "symlink", "link", "unlink", "rmdir", "mkdir"


def run_switch(root):
    last = Path("config.json"), Path("metrics.json")
    switch.switch(root / "out", root / "out/.staging", list(map(Path, OLD)), last)


@pytest.fixture
def moments(tmp_path, monkeypatch):
    """Copies of the folder as a kill before each file operation of a switch would leave it."""

    def moments():
        write(write(tmp_path / "out", OLD | MINE) / ".staging", NEW)
        copies, copying = [], []

        def after_a_copy(operation):
            def call(*arguments, **options):
                if not copying:
                    copying.append(True)
                    copies.append(
                        shutil.copytree(tmp_path / "out", tmp_path / str(len(copies)), symlinks=True)
                    )
                    copying.clear()
                return operation(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in OPERATIONS:
                patch.setattr(os, name, after_a_copy(getattr(os, name)))
            run_switch(tmp_path)
        assert seen(tmp_path / "out") == NEW | MINE
        return copies

    return moments


def refuse(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_kill_before_any_file_operation_leaves_the_old_or_the_new(moments, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    is_new = []
    for folder in moments():
        found = seen(folder)
        assert found in (OLD | MINE, NEW | MINE)
        is_new.append(found == NEW | MINE)
        switch.settle(folder)
        assert seen(folder) == found and not any(path.is_symlink() for path in folder.rglob("*"))
    assert is_new == sorted(is_new) and 10 < sum(is_new) < len(is_new) - 10


def test_without_links_a_mixture_has_no_config(moments, monkeypatch):
    monkeypatch.setattr(switch, "_point", refuse)
    for found in map(seen, moments()):
        assert found.items() >= MINE.items()
        if "config.json" in found:
            assert any(found | {"metrics.json": side["weights"]} == side | MINE for side in (OLD, NEW))


def test_an_error_at_any_rename_leaves_the_old_or_the_new(tmp_path, monkeypatch):
    replace, outcomes = os.replace, []
    for failing in range(2, 20):  # the first two find out whether there are links
        root, calls = tmp_path / str(failing), iter(range(100))
        write(write(root / "out", OLD | MINE) / ".staging", NEW)

        def fail_once(*paths, calls=calls, failing=failing):
            return refuse() if next(calls) == failing else replace(*paths)

        monkeypatch.setattr(os, "replace", fail_once)
        try:
            run_switch(root)
        except OSError:
            outcomes.append(seen(root / "out"))
    assert OLD | MINE in outcomes and all(found in (OLD | MINE, NEW | MINE) for found in outcomes)
