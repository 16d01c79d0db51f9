"""Tokenizer folders as the first release read them, which in places was not as Transformers does.

The runs that it stopped go on with these tokens, so that their sequences stay the same, and every run.json
has a digest of this tokenizer.json. So nothing here may change.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from .tokenizer_classes import BERT_TOKENS
from .tokenizer_files import PIPELINE, Loaded, settings_in

_OVERRIDES = {
    "do_lower_case": ("normalizer", "BertNormalizer", "lowercase"),
    "strip_accents": ("normalizer", "BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "BertNormalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "ByteLevel", "add_prefix_space"),
}


def first_pipeline(folder: Path, files: Mapping[str, bytes]) -> Loaded:
    config = settings_in(files)
    tokens = {role: token for role in BERT_TOKENS if (token := config.get(f"{role}_token"))}
    return Loaded(
        tokenizers.Tokenizer.from_buffer(_pipeline_json(folder, files)),
        {role: token["content"] if isinstance(token, dict) else token for role, token in tokens.items()},
        limit=config.get("model_max_length") or math.inf,
        cut_side=config.get("truncation_side", "right"),
    )


def first_digest(folder: Path | None, files: Mapping[str, bytes]) -> str | None:
    if files.keys().isdisjoint((PIPELINE, "vocab.txt", "vocab.json")):  # that release read no other
        return None
    try:
        return hashlib.sha256(_pipeline_json(folder, files)).hexdigest()[:32]
    except TypeError:  # a vocab.txt without [CLS] or [SEP], which that release refused
        return None


def _pipeline_json(folder: Path | None, files: Mapping[str, bytes]) -> bytes:
    if PIPELINE in files:
        return _with_overrides(files[PIPELINE], settings_in(files))
    assert folder
    return str(_from_vocabulary(folder, settings_in(files)).to_str()).encode()


def _with_overrides(content: bytes, config: dict[str, Any]) -> bytes:
    if config.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        return content
    stored = json.loads(content)
    for key, (stage, kind, name) in _OVERRIDES.items():
        part = stored.get(stage) or {}
        if key in config and part.get("type") == kind and part.get(name) != config[key]:
            part[name] = config[key]
            content = json.dumps(stored, ensure_ascii=False).encode()
    return content


def _from_vocabulary(folder: Path, config: dict[str, Any]) -> Any:
    if (folder / "vocab.txt").is_file():
        wordpiece = BertWordPieceTokenizer(
            str(folder / "vocab.txt"),
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
        return tokenizers.Tokenizer.from_str(wordpiece.to_str())
    space = config.get("add_prefix_space", False)
    wrapper = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), space)
    bpe: Any = tokenizers.Tokenizer.from_str(wrapper.to_str())
    bpe.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", tokenizers.AddedToken("<mask>", lstrip=True)])
    closing, opening = ((token, bpe.token_to_id(token)) for token in ("</s>", "<s>"))
    bpe.post_processor = tokenizers.processors.RobertaProcessing(closing, opening, add_prefix_space=space)
    return bpe
