"""A model's tokenizer: loading it, training one, and turning texts into packed tokens."""

import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from rawkernels._checks import as_choice, as_integer

from .._core.messages import InputError, log
from .._data.columns import Example
from .folder import TOKENIZER_FILES, read_files, read_json

SHORTEST = 8  # the least length limit: a pair's special tokens must leave room for its texts

_SPECIALS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ROBERTA_SPECIALS = {"pad": "<pad>", "unk": "<unk>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}
_CONFIG = "tokenizer_config.json"
_PLAIN_CLASSES = "PreTrainedTokenizerFast", "TokenizersBackend"  # which follow tokenizer.json alone
_OVERRIDES = {
    "do_lower_case": ("normalizer", "BertNormalizer", "lowercase"),
    "strip_accents": ("normalizer", "BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "BertNormalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "ByteLevel", "add_prefix_space"),
}
_ALPHABET = 1000  # characters, or as many more as make up `_COVERAGE` of the text; the rest become [UNK]
_COVERAGE = 0.9995
_SAMPLE = 50_000_000  # characters to train on, which bounds the trainer's memory
_MOST_TOKENS = 1 << 22  # the trainer reserves room for all it is allowed, and ends the process if it cannot


class Encoded(NamedTuple):
    """Sequences end to end, with no padding."""

    ids: NDArray[np.int32]
    types: NDArray[np.int32]
    lengths: NDArray[np.int32]
    cut: int  # how many were shortened


class Tokenizer:
    """A `tokenizers` pipeline, with the files from which Transformers loads the same one."""

    def __init__(self, pipeline: Any, files: dict[str, bytes]) -> None:
        pipeline.no_padding()
        pipeline.no_truncation()
        self._pipeline = pipeline
        self._files = {"tokenizer.json": pipeline.to_str().encode(), **files}
        self.size: int = max(pipeline.get_vocab().values()) + 1
        self.pipeline_json = self._files["tokenizer.json"]
        self.digest = hashlib.sha256(self.pipeline_json).hexdigest()[:32]
        self._cut_side = _config(files).get("truncation_side", "right")
        added = pipeline.get_added_tokens_decoder()
        self.special_ids = sorted(index for index, token in added.items() if token.special)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        files = {str(name): content for name, content in read_files(folder, TOKENIZER_FILES).items()}
        for name in "tokenizer.json", _CONFIG:
            if name not in files and (folder / name).is_file():  # without it, the tokens would differ
                raise InputError(
                    f"{folder / name} links to a file outside the folder; put a copy in its place"
                )
        if _CONFIG in files:
            _check_config(folder / _CONFIG)
        with _failing_as(f"{folder}: cannot load the tokenizer"):
            _apply_config(files)
            return cls(_pipeline_of(folder, files), files)

    @classmethod
    def trained(cls, pipeline_json: bytes) -> "Tokenizer":
        """The one whose `pipeline_json` came from `train`."""
        config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True}
        config |= {f"{role}_token": token for role, token in _SPECIALS.items()}
        pipeline = tokenizers.Tokenizer.from_buffer(pipeline_json)
        return cls(pipeline, {_CONFIG: json.dumps(config, indent=2).encode()})

    @classmethod
    def train(cls, texts: Callable[[], Iterable[str]], size: int) -> "Tokenizer":
        """An uncased WordPiece vocabulary of at most `size` tokens; the same one for the same texts."""
        log.info("Training a tokenizer")
        stride = 1 + sum(map(len, texts())) // _SAMPLE

        def sample() -> Iterator[str]:
            return itertools.islice(texts(), 0, None, stride)

        learner: Any = BertWordPieceTokenizer()
        raw: Counter[str] = Counter()
        for text in sample():
            raw.update(text)
        counts: Counter[str] = Counter()
        for character, count in sorted(raw.items()):
            counts.update(dict.fromkeys(learner.normalize(character).replace(" ", ""), count))
        covered = np.cumsum(sorted(counts.values(), reverse=True))
        needed = int(covered.searchsorted(_COVERAGE * counts.total())) + 1
        room = min(max(_ALPHABET, needed), (size - len(_SPECIALS)) // 2)
        alphabet = sorted(character for character, _ in counts.most_common(room))
        # The trainer breaks ties by token number, and would number the continuing characters in hash
        # order. Naming them first makes it repeatable.
        first = [*_SPECIALS.values(), *alphabet, *(f"##{character}" for character in alphabet)]
        learner.train_from_iterator(
            sample(),
            vocab_size=min(size, _MOST_TOKENS),
            limit_alphabet=len(alphabet),
            initial_alphabet=alphabet,
            special_tokens=first,
            show_progress=False,
        )
        return cls.trained(BertWordPieceTokenizer(learner.get_vocab()).to_str().encode())

    def max_length(self, limit: int) -> int:
        """A model's `limit`, unless the tokenizer's files state a lower one."""
        return int(min(_config(self._files).get("model_max_length") or limit, limit))

    def save(self, folder: Path, max_length: int | None = None) -> None:
        """Write the files, such that whoever loads them cuts texts at `max_length` tokens."""
        config = _config(self._files) | ({"model_max_length": max_length} if max_length else {})
        files = self._files | {_CONFIG: json.dumps(config, indent=2).encode()}
        for name in TOKENIZER_FILES:
            if name in files:
                (folder / name).write_bytes(files[name])
            else:  # it would be another tokenizer's
                (folder / name).unlink(missing_ok=True)

    def brackets(self) -> tuple[int, int]:
        """The tokens that open and close a sequence."""
        ids = self._pipeline.encode("").ids
        if len(ids) != 2:
            raise InputError(f"the tokenizer adds {len(ids)} tokens to a text, expected two as [CLS] [SEP]")
        return ids[0], ids[1]

    def special_id(self, role: str) -> int | None:
        """The token for "pad", "unk", "cls", "sep" or "mask", if there is one."""
        named = _token_for(role, _config(self._files))
        for token in (named, _SPECIALS[role], _ROBERTA_SPECIALS[role]):
            if token and (index := self._pipeline.token_to_id(token)) is not None:
                return int(index)
        return None

    def mask_id(self) -> int:
        if (index := self.special_id("mask")) is None:
            raise InputError("the tokenizer has no mask token, which --task mlm needs")
        return index

    def name_class(self, with_types: bool) -> None:
        """For use with another model, from whose type Transformers would guess the wrong class."""
        ids = {f"{role}_token": self.special_id(role) for role in _SPECIALS}
        config = {key: self._pipeline.id_to_token(index) for key, index in ids.items() if index is not None}
        config["tokenizer_class"] = _PLAIN_CLASSES[0]
        config |= {key: value for key, value in _config(self._files).items() if value is not None}
        config["model_input_names"] = ["input_ids", *["token_type_ids"] * with_types, "attention_mask"]
        self._files[_CONFIG] = json.dumps(config, indent=2).encode()

    def plain_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Whole texts with no tokens added, on all cores."""
        self._pipeline.no_truncation()
        with _failing_as("the tokenizer cannot read the corpus"):
            return [each.ids for each in self._pipeline.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, examples: Sequence[Example], max_length: int) -> Encoded:
        """Texts or pairs as the model takes them. The longer text of a pair is cut first."""
        ids, types, lengths, cut = [], [], [], 0
        for start in range(0, len(examples), 1024):
            with _failing_as("the tokenizer cannot read the texts"):
                encodings = self._encodings(examples[start : start + 1024], max_length)
            ids.append(np.fromiter(itertools.chain.from_iterable(e.ids for e in encodings), np.int32))
            types.append(np.fromiter(itertools.chain.from_iterable(e.type_ids for e in encodings), np.int32))
            lengths += [len(each) for each in encodings]
            cut += sum(len(each) == max_length and bool(each.overflowing) for each in encodings)
        if 0 in lengths:  # only if it adds no special tokens
            raise InputError(
                f"the tokenizer gives no token for the text on line {examples[lengths.index(0)].line}"
            )
        return Encoded(np.concatenate(ids), np.concatenate(types), np.array(lengths, np.int32), cut)

    def _encodings(self, examples: Sequence[Example], max_length: int) -> list[Any]:
        # `tokenizers` keeps every combination of the pieces that it cuts off two texts, which for two
        # long ones takes gigabytes. So those are shortened apart, and then joined.
        pipeline = self._pipeline
        long = [min(len(e.text), len(e.pair or "")) > 8 * max_length for e in examples]
        pipeline.no_truncation()
        texts = [text for e in itertools.compress(examples, long) for text in (e.text, e.pair)]
        halves = iter(pipeline.encode_batch_fast(texts, add_special_tokens=False) if texts else ())
        pipeline.enable_truncation(max_length, direction=self._cut_side)
        others = [e for e, is_long in zip(examples, long, strict=True) if not is_long]
        whole = iter(
            pipeline.encode_batch_fast([e.text if e.pair is None else (e.text, e.pair) for e in others])
        )

        def joined(first: Any, second: Any) -> Any:
            # The longer text gets the odd token, so it must stay the longer.
            for half, longer in (first, len(first) > len(second)), (second, len(second) > len(first)):
                half.truncate(max_length + longer + 1, direction=self._cut_side)
                half.truncate(max_length + longer, direction=self._cut_side)  # forgets the first's leftovers
            return pipeline.post_process(first, second)

        return [joined(next(halves), next(halves)) if is_long else next(whole) for is_long in long]


@contextmanager
def _failing_as(cause: str) -> Iterator[None]:
    """`tokenizers` raises plain `Exception`, and for a panic in Rust a `BaseException` without an import."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        raise InputError(f"{cause}: {error}") from None


def _token_for(role: str, config: dict[str, Any]) -> Any:
    named = config.get(f"{role}_token")
    return named.get("content") if isinstance(named, dict) else named


def _check_config(path: Path) -> None:
    config = read_json(path)
    as_choice(f"{path}: truncation_side", config.get("truncation_side", "right"), ("left", "right"))
    if (limit := config.get("model_max_length")) not in (None, math.inf):
        as_integer(f"{path}: model_max_length", limit, SHORTEST)
    for role in _SPECIALS:
        if not isinstance(token := _token_for(role, config), str | None):
            raise InputError(f"{path}: {role}_token: got {token!r:.80}, expected a string")


def _config(files: dict[str, bytes]) -> dict[str, Any]:
    return dict(json.loads(files.get(_CONFIG, b"{}")))


def _unwrap(wrapper: Any) -> Any:
    return tokenizers.Tokenizer.from_str(wrapper.to_str())


def _apply_config(files: dict[str, bytes]) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, Transformers goes by the first."""
    config = _config(files)
    if "tokenizer.json" not in files or config.get("tokenizer_class") in _PLAIN_CLASSES:
        return
    stored = json.loads(files["tokenizer.json"])
    for key, (stage, kind, name) in _OVERRIDES.items():
        part = stored.get(stage) or {}
        if key in config and part.get("type") == kind and part.get(name) != config[key]:
            part[name] = config[key]
            files["tokenizer.json"] = json.dumps(stored, ensure_ascii=False).encode()


def _pipeline_of(folder: Path, files: dict[str, bytes]) -> Any:
    config = _config(files)
    if "tokenizer.json" in files:
        return tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    if "vocab.txt" in files:
        wordpiece = BertWordPieceTokenizer(
            str(folder / "vocab.txt"),
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
        return _unwrap(wordpiece)
    if "vocab.json" in files and "merges.txt" in files:
        space = config.get("add_prefix_space", False)
        bpe = _unwrap(ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), space))
        bpe.add_special_tokens(
            ["<s>", "<pad>", "</s>", "<unk>", tokenizers.AddedToken("<mask>", lstrip=True)]
        )
        closing, opening = ((token, bpe.token_to_id(token)) for token in ("</s>", "<s>"))
        bpe.post_processor = tokenizers.processors.RobertaProcessing(closing, opening, add_prefix_space=space)
        return bpe
    raise FileNotFoundError("expected tokenizer.json, vocab.txt, or vocab.json with merges.txt")
