"""Folders as Sentence Transformers saves them, of a tiny model."""

import json

import numpy as np
from safetensors.numpy import save_file

from rawkernels.model import Bert
from support.tiny_bert import tiny_config
from support.tiny_tokenizers import tokenizer_folder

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
WITHOUT_PROMPT = {POOLING: {"pooling_mode": MODES, "include_prompt": False}}


def dense(inputs, outputs, activation=None, **more):
    named = {"activation_function": f"torch.nn.modules.{activation}"} if activation else {}
    return "Dense", {"in_features": inputs, "out_features": outputs, **named, **more}


MANY_STEPS = [
    ("Normalize", None),
    dense(64, 32, "activation.GELU", use_residual=True),
    dense(32, 32, "activation.ReLU", use_residual=True, bias=False),
    ("Dropout", {"dropout": 0.5}),
    dense(32, 16, "activation.SiLU"),
    dense(16, 80, "linear.Identity"),
]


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
