"""The two real training runs, as settings of `rawkernels train`. The peers follow the same ones."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import BertWordPieceTokenizer

import rawkernels
from rawkernels.model import Bert, BertConfig

from . import inputs
from .worker import Bench

MINILM = "all-MiniLM-L6-v2"

_COMMON = {"batch_size": 32, "warmup": 0.1, "weight_decay": 0.01, "max_grad_norm": 1.0, "seed": 0}
_WORDS = [letter * 3 for letter in "abcdefgh"]


def banking77(bench: Bench) -> dict[str, Any]:
    data, model = _toy_files(bench.scratch) if bench.smoke else (bench.data("banking77"), bench.model(MINILM))
    files = {"data": data / "train.csv", "eval": data / "test.csv", "model": model}
    return _COMMON | files | {"epochs": 1 if bench.settings.cpu else 5, "lr": 2e-4}


def wikitext2(bench: Bench) -> dict[str, Any]:
    """BERT-base from scratch, with the test part held out. MiniLM's tokenizer is BERT's."""
    data, model = _toy_files(bench.scratch) if bench.smoke else (bench.data("wikitext2"), bench.model(MINILM))
    files = {
        "data": data / "valid.txt",
        "eval": data / "test.txt",
        "tokenizer": model,
        "cache_dir": bench.scratch / "cache",
    }
    size = {"config": "base", "max_length": 512, "max_steps": 300}
    if bench.smoke:
        size = {"config": model / "config.json", "max_length": 16, "max_steps": 30, "dropout": 0.0}
    return _COMMON | files | size | {"task": "mlm", "lr": 1e-3 if bench.smoke else 1e-4}


def _toy_files(folder: Path) -> tuple[Path, Path]:
    """Stand-ins for both data sets and for the model."""
    rng, model = np.random.default_rng(0), folder / "model"
    config = BertConfig(**inputs.Shape(1, 1).scaled(smoke=True).bert_config())
    Bert(config, head="classify", num_labels=2, backend=rawkernels.get_backend("numpy")).save_pretrained(
        model
    )
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    BertWordPieceTokenizer({word: i for i, word in enumerate(vocabulary)}).save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    for table, plain in (("train.csv", "valid.txt"), ("test.csv", "test.txt")):
        texts = [" ".join(rng.choice(_WORDS, rng.integers(2, 6))) for _ in range(60)]
        (folder / plain).write_text("\n".join(texts))
        with (folder / table).open("w", newline="") as file:
            csv.writer(file).writerows(
                [("text", "category"), *((text, f"is_{text[0] < 'e'}") for text in texts)]
            )
    return folder, model
