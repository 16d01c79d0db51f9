"""The digest by which a run.json of format 1 knows its tokenizer.

It is that of a tokenizer.json, written as the first release wrote it. Nothing here may change, or stopped
runs would seem to have another tokenizer. It decides no token.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from .tokenizer_files import PIPELINE, settings_in

_OVERRIDES = {
    "do_lower_case": ("normalizer", "BertNormalizer", "lowercase"),
    "strip_accents": ("normalizer", "BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "BertNormalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "ByteLevel", "add_prefix_space"),
}


def recorded_digest(folder: Path | None, files: Mapping[str, bytes]) -> str | None:
    config = settings_in(files)
    if PIPELINE in files:
        content = _with_overrides(files[PIPELINE], config)
    else:
        assert folder
        try:
            content = _from_vocabulary(folder, config).to_str().encode()
        except TypeError:  # without [CLS] or [SEP], which that release refused
            return None
    return hashlib.sha256(content).hexdigest()[:32]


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
