"""Sentence Transformers' folders give its vectors or are refused by name, and training keeps them."""

import io
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support.packages import needs
from support.sentence_folders import (
    GENERAL,
    MANY_STEPS,
    PROMPTED,
    TEXT,
    WITHOUT_PROMPT,
    dense,
    sentence_folder,
)
from support.tiny_tokenizers import AWKWARD
from support.training_runs import small_run

from rawkernels.model import Bert, embed, train
from rawkernels.model._cli import main
from rawkernels.model._core.messages import InputError
from rawkernels.model._hub.tokenizer import Tokenizer

sentence_transformers = needs("sentence_transformers")


def assert_peers_vectors(folder):
    peer = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    found = embed(folder, AWKWARD, backend="numpy", batch_size=5)
    np.testing.assert_allclose(found, peer.encode(AWKWARD), rtol=0, atol=1e-4)
    return peer, found


FOLDERS = {
    "white space stays": {"model_type": "roberta"},
    "lower case": {"files": {TEXT: {"do_lower_case": True}} | PROMPTED},
    "lower case, byte level": {"files": {TEXT: {"do_lower_case": True}}, "model_type": "roberta"},
    "prompt left out": {"files": WITHOUT_PROMPT | PROMPTED},
    "prompt left out, byte level": {"files": WITHOUT_PROMPT | PROMPTED, "model_type": "roberta"},
    "no prompt to leave out": {"files": WITHOUT_PROMPT},
    "an older file's name": {"files": {TEXT: {}, "sentence_roberta_config.json": {"max_seq_length": 9}}},
    "tokenizer_args": {
        "files": {
            TEXT: {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 9, "do_lower_case": True}}
        }
    },
    "processor_kwargs": {
        "files": {TEXT: {"max_seq_length": 9, "processor_kwargs": {"truncation_side": "left"}}}
    },
    "processing_kwargs": {"files": {TEXT: {"processing_kwargs": {"text": {"max_length": 9}}}}},
    "dense": {"later": [dense(64, 24), ("Normalize", None)], "files": {GENERAL: {"truncate_dim": 10}}},
    "many steps": {"later": MANY_STEPS},
}


@pytest.mark.parametrize("name", FOLDERS)
def test_vectors_are_the_peers(tmp_path, name):
    needs("sentence_transformers", "6" if name == "many steps" else None)
    peer, _ = assert_peers_vectors(sentence_folder(tmp_path / "written", **FOLDERS[name]))
    if name in ("many steps", "prompt left out", "processing_kwargs"):
        peer.save(str(tmp_path / "saved"), create_model_card=False)
        assert_peers_vectors(tmp_path / "saved")


@pytest.mark.parametrize(
    ("files", "later", "named"),
    [
        ({TEXT: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, [], "add_special_tokens"),
        (
            {TEXT: {"processing_kwargs": {"common": {"truncation": False}}}},
            [],
            "processing_kwargs: common: trunc",
        ),
        ({TEXT: {"processing_kwargs": {"text": {"split_special_tokens": True}}}}, [], "split_special_tokens"),
        ({TEXT: {"tokenizer_args": {"cls_token": "a"}}}, [], "tokenizer_args: cls_token"),
        ({TEXT: {"config_args": {"num_hidden_layers": 1}}}, [], "config_args: num_hidden_layers"),
        ({TEXT: {"tokenizer_name_or_path": "other"}}, [], "tokenizer_name_or_path"),
        ({TEXT: {"transformer_task": "fill-mask"}}, [], "transformer_task"),
        (
            {TEXT: {"modality_config": {"text": {"method_output_name": "pooler_output"}}}},
            [],
            "modality_config",
        ),
        ({GENERAL: {"model_type": "SparseEncoder"}}, [], "model_type"),
        ({GENERAL: {"default_prompt_name": "absent"}}, [], "default_prompt_name"),
        ({}, [dense(64, 8, "activation.Mish")], "activation_function"),
        ({}, [dense(32, 8)], "in_features"),
        ({}, [dense(64, 8, module_input_name="token_embeddings")], "module_input_name"),
        ({}, [("Normalize", {"module_output_name": "other"})], "module_output_name"),
        ({}, [("own.Normalize", None)], "own.Normalize"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, files, later, named):
    with pytest.raises(InputError, match=named):
        embed(sentence_folder(tmp_path, files, later), ["a"], backend="numpy")


@pytest.mark.parametrize(("task", "length", "limit"), [("mlm", 16, 100), ("classify", 30, 30)])
def test_a_trained_model_keeps_what_its_folder_could_do(tmp_path, task, length, limit):
    start = sentence_folder(tmp_path / "start", PROMPTED, [dense(64, 24), ("Normalize", None)])
    settings = small_run(tmp_path, task, model=start, config=None, max_length=length, max_steps=1, lr=1e-9)
    out = Path(train(**settings)["out"])
    _, vectors = assert_peers_vectors(out)
    np.testing.assert_allclose(vectors, embed(start, AWKWARD, backend="numpy"), rtol=0, atol=1e-5)
    alone = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    assert len(alone.encode("a " * 200)) == Tokenizer.load(out).max_length(512) == limit
    assert [len(each) for each in alone.encode_batch(["a", "a a"])] == [4, 4]


def test_a_cross_encoders_files_stay_behind_when_its_head_does(tmp_path):
    start = sentence_folder(tmp_path / "start", {GENERAL: {"model_type": "CrossEncoder"}})
    for head in "classify", "mlm":
        labels = 2 if head == "classify" else None
        Bert.from_pretrained(start, head, num_labels=labels, backend="numpy").save_pretrained(tmp_path / head)
        assert (tmp_path / head / GENERAL).exists() == (head == "classify")


def test_a_line_is_embedded_with_its_spaces(tmp_path, monkeypatch):
    folder = str(sentence_folder(tmp_path / "model", model_type="roberta"))
    spaced, bare = embed(folder, [" indented ", "indented"], backend="numpy")
    assert not np.allclose(spaced, bare, atol=1e-4)
    (tmp_path / "a.txt").write_bytes(b" indented \r\n")
    monkeypatch.setattr("sys.stdin", io.StringIO(" indented \r\n"))
    for source in str(tmp_path / "a.txt"), "-":
        out = tmp_path / "a.npy"
        assert main(["embed", folder, source, "--out", str(out), "--overwrite", "--backend", "numpy"]) == 0
        np.testing.assert_allclose(np.load(out), [spaced], atol=1e-6)
