"""Which files of a folder make up its model: those to save with it, and those that another replaces."""

import glob
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .folder import (
    ADAPTER,
    CONFIG,
    SENTENCE_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    read_files,
    read_json,
)
from .sentence import GENERAL, MODULES, read_modules

_SHARD = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]"
_WEIGHT_FILES = (
    *(WEIGHTS, WEIGHTS_INDEX, f"model{_SHARD}.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", f"pytorch_model{_SHARD}.bin"),
    *("tf_model.h5", "flax_model.msgpack", "rust_model.ot"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
_SETTINGS_FILES = CONFIG, ADAPTER, *TOKENIZER_FILES, *SENTENCE_FILES
_SENTENCEPIECE = "sentencepiece.bpe.model", "spm.model"
_UNREADABLE = OSError, ValueError, LookupError, TypeError

#: Sentence Transformers' files for these kinds of model describe one head, and would misdescribe another.
_HEAD_OF = {"CrossEncoder": ("classify", "rerank"), "SparseEncoder": ("mlm",)}


def travelling_files(folder: Path, head: str | None) -> dict[Path, bytes]:
    """What a model from `folder` is saved with, besides its configuration and weights."""
    kind = None
    with suppress(*_UNREADABLE):
        kind = read_json(folder / GENERAL).get("model_type")
    if head and head not in _HEAD_OF.get(str(kind), (head,)):
        return read_files(folder, TOKENIZER_FILES)
    return read_files(folder, (*TOKENIZER_FILES, *SENTENCE_FILES, *_module_patterns(folder)))


def files_that_loaders_read(folder: Path) -> set[Path]:
    """Whoever's they are, these would be taken for parts of a model in `folder`."""
    return _matches(folder, *_WEIGHT_FILES, *_SETTINGS_FILES)


def model_files(folder: Path) -> set[Path]:
    """The files of the model that is in `folder`, whoever saved it. Without weights there is none."""
    weights = _matches(folder, *_WEIGHT_FILES)
    if not weights:
        return set()
    with suppress(*_UNREADABLE):
        shards = read_json(folder / WEIGHTS_INDEX)["weight_map"]
        weights |= {Path(path.name) for path in folder.glob("*.safetensors") if path.name in shards.values()}
    settings = [name for name in _SETTINGS_FILES if name not in VOCABULARY_FILES and "/" not in name]
    files = weights | _matches(folder, *settings, "generation_config.json", *_module_patterns(folder))
    files |= _matches(folder, *_own_vocabulary(folder))
    return {name for name in files if (folder / name).parent.resolve() == folder.resolve() / name.parent}


def _matches(folder: Path, *patterns: str) -> set[Path]:
    return {path.relative_to(folder) for each in patterns for path in folder.glob(each) if path.is_file()}


def _module_patterns(folder: Path) -> Iterator[str]:
    with suppress(*_UNREADABLE):  # `embed` says what is wrong with the list
        for module in read_modules(folder / MODULES):
            if module.path != Path():
                for name in CONFIG, WEIGHTS, "pytorch_model.bin":
                    yield f"{glob.escape(module.path.as_posix())}/{name}"


def _own_vocabulary(folder: Path) -> tuple[str, ...]:
    """A file named like a vocabulary is the model's only if it holds the model's tokens."""
    with suppress(*_UNREADABLE):
        if (folder / "tokenizer.json").is_file():
            model = read_json(folder / "tokenizer.json")["model"]
            tokens, has_merges = model["vocab"], "merges" in model
        elif (folder / "merges.txt").is_file() and (folder / "vocab.json").is_file():
            tokens, has_merges = {}, True
        else:
            tokens, has_merges = [] if _matches(folder, *_SENTENCEPIECE) else {"[UNK]"}, False
        if isinstance(tokens, list):
            return _SENTENCEPIECE
        if has_merges:
            if set(json.loads((folder / "vocab.json").read_bytes())) >= set(tokens):
                return "vocab.json", "merges.txt"
        elif set((folder / "vocab.txt").read_text("utf-8").split("\n")) >= set(tokens):
            return ("vocab.txt",)
    return ()
