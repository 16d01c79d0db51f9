"""Transformers' tokenizer classes, each as the `tokenizers` pipeline that it builds.

Most classes take only the vocabulary from tokenizer.json, and make the other stages from their own defaults
and tokenizer_config.json. So the file alone does not say which tokens Transformers gives.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Pipeline

from .options import Options

Stored = Mapping[str, Any]  # the contents of tokenizer.json, or as much as the vocabulary files give
Named = Callable[[str], tuple[str, int]]  # a special token and its id, by role

BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
ROBERTA_TOKENS = {"pad": "<pad>", "unk": "<unk>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}
_WITH_ENDS = ROBERTA_TOKENS | {"bos": "<s>", "eos": "</s>"}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    model: str  # the kind of vocabulary
    build: Callable[[Stored, Options, str], Any]  # the stages up to the model, given the unknown token
    brackets: Callable[[Named, Options], Any] | None  # the post-processor, unless `build` keeps the file's
    tokens: Mapping[str, str]  # the default for each role
    has_types: bool = False
    mask_takes_space: bool = False  # the one before it
    extra_tokens: tuple[str, ...] = ()
    sentencepiece: str | None = None  # the file that can stand in for tokenizer.json


def _wordpiece(stored: Stored, config: Options, unknown: str) -> Any:
    pipeline = Pipeline(models.WordPiece(stored["model"]["vocab"], unk_token=unknown))
    pipeline.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents", bool),
        lowercase=config.flag("do_lower_case", True),
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    return pipeline


def _byte_level(stored: Stored, config: Options, unknown: str) -> Any:
    model = stored["model"]
    merges: Any = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    pipeline = Pipeline(
        models.BPE(model["vocab"], merges, continuing_subword_prefix="", end_of_word_suffix="")
    )
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.flag("add_prefix_space", False))
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _qwen2(stored: Stored, config: Options, unknown: str) -> Any:
    pipeline, words = _byte_level(stored, config, unknown), Regex(_QWEN2_WORDS)
    to_bytes = pre_tokenizers.ByteLevel(config.flag("add_prefix_space", False), use_regex=False)
    pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), to_bytes])
    if "post_processor" not in stored:  # there is no tokenizer.json, so Transformers would follow these
        config.require("add_bos_token", False)
        config.require("add_eos_token", False)
    bare = json.loads(Pipeline(models.BPE()).to_str()) | {"post_processor": stored.get("post_processor")}
    pipeline.post_processor = Pipeline.from_str(json.dumps(bare)).post_processor
    return pipeline


def _precompiled(stored: Stored) -> Any:
    """SentencePiece's own normalizer, if the file has it."""
    normalizer = stored.get("normalizer") or {}
    stages = normalizer.get("normalizers", [normalizer])
    tables = [stage["precompiled_charsmap"] for stage in stages if stage.get("type") == "Precompiled"]
    return normalizers.Precompiled(base64.b64decode(tables[0])) if tables else None


def _deberta(stored: Stored, config: Options, unknown: str) -> Any:
    pieces = list(map(tuple, stored["model"]["vocab"]))
    unknown_id = pieces.index((unknown, 0.0)) if (unknown, 0.0) in pieces else stored["model"]["unk_id"]
    pipeline, strip = Pipeline(models.Unigram(pieces, unknown_id, False)), normalizers.Strip(False, True)
    stages: list[Any] = [normalizers.Lowercase()] * config.flag("do_lower_case", False)
    if (table := _precompiled(stored)) is not None:
        stages += [table, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        stages += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    pipeline.normalizer = normalizers.Sequence(stages)
    scheme = "always" if config.flag("add_prefix_space", True) else "first"
    splits: list[Any] = [pre_tokenizers.Punctuation("isolated")] * config.flag("split_by_punct", False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    pipeline.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return pipeline


def _unigram(stored: Stored, config: Options, unknown_id: int) -> Any:
    pipeline = Pipeline(models.Unigram(list(map(tuple, stored["model"]["vocab"])), unknown_id, False))
    pipeline.normalizer = _precompiled(stored)
    scheme = "always" if config.flag("add_prefix_space", True) else "never"
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    pipeline.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return pipeline


def _xlm_roberta(stored: Stored, config: Options, unknown: str) -> Any:
    return _unigram(stored, config, 3)


def _camembert(stored: Stored, config: Options, unknown: str) -> Any:
    pieces = [piece for piece, _ in stored["model"]["vocab"]]
    return _unigram(stored, config, pieces.index(unknown) if unknown in pieces else 0)


def _bert_brackets(named: Named, config: Options) -> Any:
    opening, closing = named("cls"), named("sep")
    single = [f"{opening[0]}:0", "$A:0", f"{closing[0]}:0"]
    return processors.TemplateProcessing(single, [*single, "$B:1", f"{closing[0]}:1"], [opening, closing])


def _roberta_brackets(named: Named, config: Options) -> Any:
    trims, space = config.flag("trim_offsets", True), config.flag("add_prefix_space", False)
    return processors.RobertaProcessing(named("sep"), named("cls"), trims, space)


def _sentencepiece_brackets(named: Named, config: Options) -> Any:
    opening, closing = named("bos"), named("eos")
    single = [opening[0], "$A", closing[0]]
    return processors.TemplateProcessing(single, [*single, closing[0], "$B", closing[0]], [opening, closing])


_BERT = TokenizerClass("WordPiece", _wordpiece, _bert_brackets, BERT_TOKENS, has_types=True)

CLASSES = {
    "BertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "DistilBertTokenizer": TokenizerClass("WordPiece", _wordpiece, _bert_brackets, BERT_TOKENS),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", _wordpiece, _roberta_brackets, _WITH_ENDS | {"unk": "[UNK]"}, mask_takes_space=True
    ),
    "RobertaTokenizer": TokenizerClass("BPE", _byte_level, _roberta_brackets, _WITH_ENDS),
    "XLMRobertaTokenizer": TokenizerClass("Unigram", _xlm_roberta, _sentencepiece_brackets, _WITH_ENDS),
    "CamembertTokenizer": TokenizerClass(
        "Unigram",
        _camembert,
        _sentencepiece_brackets,
        _WITH_ENDS,
        mask_takes_space=True,
        extra_tokens=("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"),
    ),
    "DebertaV2Tokenizer": TokenizerClass(
        "Unigram",
        _deberta,
        _bert_brackets,
        BERT_TOKENS | {"bos": "[CLS]", "eos": "[SEP]"},
        has_types=True,
        sentencepiece="spm.model",
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE", _qwen2, None, dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>")
    ),
}
#: These follow tokenizer.json in every stage.
PLAIN_CLASSES = "PreTrainedTokenizerFast", "TokenizersBackend", "PreTrainedTokenizer"
