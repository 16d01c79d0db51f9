"""Sentence Transformers' folders give its vectors or are refused by name, and training keeps them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file
from support.packages import needs
from support.tiny_bert import tiny_config
from support.tiny_tokenizers import AWKWARD, tokenizer_folder
from support.training_runs import small_run

from rawkernels.model import Bert, embed, train
from rawkernels.model._core.messages import InputError
from rawkernels.model._hub.tokenizer import Tokenizer

sentence_transformers = needs("sentence_transformers")

TEXT, GENERAL, POOLING = (
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTED = {GENERAL: {"prompts": {"query": "The quick fox: ", "none": None}, "default_prompt_name": "query"}}
CUT_AT_20 = {"truncation": {"direction": "Right", "max_length": 20, "strategy": "LongestFirst", "stride": 0}}
CUT_AT_20["padding"] = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_to_multiple_of": None}
CUT_AT_20["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}


def dense(inputs, outputs, activation=None, **more):
    named = {"activation_function": f"torch.nn.modules.{activation}"} if activation else {}
    return "Dense", {"in_features": inputs, "out_features": outputs, **named, **more}


def sentence_folder(folder, files=None, later=(), model_type="bert"):
    """`later` has the kind and the settings of each module after the pooling."""
    if model_type == "bert":
        settings = {"do_lower_case": False, "model_max_length": 100}
        tokenizer_folder(folder, "WordPiece", "bert", settings, stored=CUT_AT_20)
    else:
        tokenizer_folder(folder, "BPE", model_type, {"model_max_length": 100})
    Bert(tiny_config(model_type, vocab_size=400), backend="numpy").save_pretrained(folder)
    modules, random = [], np.random.default_rng(0)
    contents = {TEXT: {"max_seq_length": 40}} | (files or {})
    contents[POOLING] = {"word_embedding_dimension": 64} | contents.get(POOLING, {})
    for index, (kind, settings) in enumerate([("Transformer", None), ("Pooling", None), *later]):
        path = f"{index}_{kind}" if index else ""
        (folder / path).mkdir(exist_ok=True)
        kind = kind if "." in kind else f"sentence_transformers.models.{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
        if settings:
            contents[f"{path}/config.json"] = settings
        if kind.endswith("Dense"):
            shape = settings["out_features"], settings["in_features"]
            shapes = {"linear.weight": shape} | (
                {"linear.bias": shape[:1]} if settings.get("bias", 1) else {}
            )
            shapes |= (
                {"residual.weight": shape} if settings.get("use_residual") and len(set(shape)) > 1 else {}
            )
            tensors = {name: random.normal(0, 0.2, size).astype(np.float32) for name, size in shapes.items()}
            save_file(tensors, folder / path / "model.safetensors")
    for name, content in (contents | {"modules.json": modules}).items():
        (folder / name).write_text(json.dumps(content))
    return folder


def assert_peers_vectors(folder):
    peer = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    found = embed(folder, AWKWARD, backend="numpy", batch_size=5)
    np.testing.assert_allclose(found, peer.encode(AWKWARD), rtol=0, atol=1e-4)
    return peer, found


WITHOUT_PROMPT = {POOLING: {"pooling_mode": MODES, "include_prompt": False}}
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
    "many steps": {
        "later": [
            ("Normalize", None),
            dense(64, 32, "activation.GELU", use_residual=True),
            dense(32, 32, "activation.ReLU", use_residual=True, bias=False),
            ("Dropout", {"dropout": 0.5}),
            dense(32, 16, "activation.SiLU"),
            dense(16, 16, "activation.Sigmoid"),
            dense(16, 80, "linear.Identity"),
        ]
    },
}


@pytest.mark.parametrize("name", FOLDERS)
def test_vectors_are_the_peers(tmp_path, name):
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
