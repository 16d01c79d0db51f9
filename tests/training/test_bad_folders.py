"""Damaged or hostile model and run folders, and machines that lack memory, disk or a network."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.packages import needs
from support.training_runs import losses, words

import rawkernels as rk
from rawkernels.model import Bert
from rawkernels.model._cli import main
from rawkernels.model._training.run_folder import CHECKPOINT, HISTORY

STORED = Path(__file__).parents[1] / "golden" / "run"
RUN = {"data": STORED / "data.csv", "model": "model", "dtype": "fp32", "backend": "numpy", "quiet": True}
RUN |= {"batch_size": 8, "max_steps": 6, "lr": 0.02, "out": "run", "cache_dir": "cache"}
RESUME = words(RUN | {"resume": True})
EMBED = ["embed", "model", "texts.txt", "--out", "vectors.npy", "--backend", "numpy"]
MODULES = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """A Sentence Transformers folder, a stopped run that started from it, and some texts."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "model", "model")
    shutil.copytree(STORED / "stopped", "run")
    Path("model/1_Pooling").mkdir()
    Path("model/1_Pooling/config.json").write_text("{}")
    Path("model/modules.json").write_text(json.dumps(MODULES))
    Path("texts.txt").write_text("apple 東京\n\u200b\n", "utf-8")


@pytest.fixture
def refusal(capsys):
    """The one line with which a command fails, having changed no file."""

    def files():
        return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}

    def refusal(command):
        before = files()
        assert main(command) == 1
        line = capsys.readouterr().err.splitlines()[-1]
        assert line.startswith("rawkernels: error: ")
        assert files() == before
        return line

    return refusal


def change(path, content):
    """A dictionary is merged into the file, a string is its text, and anything else is written as JSON."""
    path = Path(path)
    if isinstance(content, dict) and path.exists():
        content = json.loads(path.read_text()) | content
    path.write_text(content if isinstance(content, str) else json.dumps(content))


NO_UNKNOWN = {"type": "WordLevel", "vocab": {"a": 5}, "unk_token": "?"}
MODEL_FAULTS = [
    ("adapter_config.json", {"peft_type": "LORA"}, "adapter_config.json: got a PEFT adapter"),
    ("tokenizer.json", "{", "cannot load the tokenizer"),
    (
        "tokenizer.json",
        {"model": NO_UNKNOWN},
        "a WordLevel vocabulary, which the tokenizer_class BertTokenizer",
    ),
    ("tokenizer_config.json", [], "tokenizer_config.json: got a list"),
    ("tokenizer_config.json", {"model_max_length": "many"}, "model_max_length: got 'many'"),
    ("tokenizer_config.json", {"model_max_length": -1}, "model_max_length: got -1"),
    ("tokenizer_config.json", {"truncation_side": "up"}, "truncation_side: got 'up'"),
    ("tokenizer_config.json", {"mask_token": {"content": 3}}, "mask_token: got 3"),
    ("modules.json", "[" * 200_000, "modules.json is damaged"),
    ("modules.json", [{"type": 1}], "modules.json is damaged"),
    ("modules.json", [], "modules.json lists nothing"),
    ("modules.json", [MODULES[0], MODULES[1] | {"path": "../model"}], "expected it inside the folder"),
    ("modules.json", [MODULES[0] | {"path": "other"}, MODULES[1]], "expected it in the folder itself"),
    ("1_Pooling/config.json", [], "config.json: got a list"),
    ("1_Pooling/config.json", {"pooling_mode": [["cls"]]}, "pooling_mode: got ['cls']"),
    ("1_Pooling/config.json", {"pooling_mode_cls_token": "false"}, "pooling_mode_cls_token: got 'false'"),
    ("sentence_bert_config.json", {"max_seq_length": 0}, "max_seq_length: got 0"),
    ("config_sentence_transformers.json", {"prompts": []}, "prompts: got []"),
    (
        "config_sentence_transformers.json",
        {"prompts": {"a": 1}, "default_prompt_name": "a"},
        "prompts: a: got 1",
    ),
]


@pytest.mark.parametrize(("name", "content", "message"), MODEL_FAULTS, ids=range(len(MODEL_FAULTS)))
def test_a_bad_model_folder_is_refused(refusal, name, content, message):
    change(Path("model", name), content)
    assert message in refusal(EMBED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"normalizer": {"type": "Precompiled"}}, "cannot load the tokenizer"),
        ({"model": NO_UNKNOWN}, "the tokenizer cannot read the texts"),
        ({"post_processor": None}, "no token for the text on line 2"),
    ],
)
def test_a_bad_pipeline_is_refused_where_the_class_follows_it(refusal, content, message):
    change("model/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    change("model/tokenizer.json", content)
    assert message in refusal(EMBED)


@pytest.mark.filterwarnings("ignore:.*links to")
def test_a_link_in_a_model_folder_gives_no_private_file_away(refusal):
    Path("private").write_text('{"password": "secret"}')
    Path("model/merges.txt").symlink_to("../private")
    assert main(RESUME) == 0 and not Path("run/merges.txt").exists()
    Path("model/tokenizer_config.json").unlink()
    Path("model/tokenizer_config.json").symlink_to("../private")
    assert "tokenizer_config.json links to a file outside" in refusal(EMBED)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", "{", "run.json: got a damaged file"),
        ("run.json", {"settings": []}, "run.json is damaged"),
        ("metrics.json", {}, "metrics.json: train_loss: got None"),
    ],
)
def test_a_bad_record_is_refused(refusal, name, content, message):
    change(Path("run", name), content)
    assert message in refusal(RESUME)


@pytest.mark.parametrize(
    ("position", "dropped", "added"),
    [
        ({"step": 6}, None, {}),
        ({"step": -1}, None, {}),
        ({"seconds": "long"}, None, {}),
        (None, None, {}),
        ({}, "optimizer/", {}),
        ({}, "model/head", {}),
        ({}, None, {"model/embeddings.words": np.zeros(3, np.float32)}),
    ],
)
def test_a_bad_checkpoint_is_refused(refusal, position, dropped, added):
    path = Path("run", CHECKPOINT)
    with safe_open(path, "numpy") as file:
        about = file.metadata()
    arrays = {name: a for name, a in load_file(path).items() if not (dropped and name.startswith(dropped))}
    about["position"] = "[]" if position is None else json.dumps(json.loads(about["position"]) | position)
    save_file(arrays | added, path, about)
    assert f"{path} is damaged (" in refusal(RESUME)


def test_a_damaged_history_keeps_its_whole_lines_and_no_link_is_written_through():
    first, second = Path("run", HISTORY).read_text().splitlines(keepends=True)
    Path("elsewhere").write_text(content := first + '[]\n{"step": 2}\n\0\0\n' + second)
    Path("run", HISTORY).unlink()
    Path("run", HISTORY).symlink_to("../elsewhere")
    assert main(RESUME) == 0
    assert [step for step, _ in losses(Path("run"))] == [1, 2, 3, 4, 5, 6]
    assert Path("elsewhere").read_text() == content


@pytest.mark.parametrize(
    ("method", "command", "advice"),
    [
        ("reserve", words(RUN | {"overwrite": True}), "raise --accumulate"),
        ("from_pretrained", RESUME, "choose a smaller --model"),
        ("_load", EMBED, "lower --batch-size or --max-length"),
        ("__init__", ["profile", "--backend", "numpy"], "lower --batch-size or --seq-length"),
    ],
)
def test_lack_of_memory_gives_the_amount_and_the_flag(refusal, monkeypatch, method, command, advice):
    monkeypatch.setattr(Bert, method, lambda *_, **__: rk.get_backend("numpy").empty(10**15, "uint8"))
    line = refusal(command)
    assert "out of memory for" in line and "1,000,000,000,000,000 bytes" in line and advice in line


def test_a_full_disk_names_the_output(refusal, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("vectors.npy").write_text("mine")
    monkeypatch.setattr(os, "fsync", no_room)
    line = refusal([*EMBED, "--overwrite"])
    assert "cannot write to vectors.npy (No space left on device); make room" in line
    assert "cannot write to run (No space left on device); the last checkpoint is whole" in refusal(RESUME)


def test_offline_a_model_that_is_not_cached_is_named(refusal, monkeypatch, request):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if reset := getattr(needs("huggingface_hub.utils"), "reset_sessions", None):
        reset()  # before 1.0 the client reads the setting once
        request.addfinalizer(reset)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    line = refusal(words(RUN | {"model": None, "overwrite": True}))
    assert "all-MiniLM-L6-v2" in line and "HF_HUB_OFFLINE" in line
