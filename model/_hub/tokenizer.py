"""A model's tokenizer: loading it, training one, and turning texts into packed tokens."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from .._core.messages import InputError, log
from .folder import CHAT_TEMPLATE, TOKENIZER_FILES, read_files
from .tokenizer_classes import BERT_TOKENS, PLAIN_CLASSES, ROBERTA_TOKENS
from .tokenizer_files import (
    ADDED_TOKENS,
    PIPELINE,
    SETTINGS,
    SPECIAL_TOKENS,
    Loaded,
    load_pipeline,
    settings_in,
)
from .tokenizer_files import SHORTEST as SHORTEST
from .tokenizer_first import first_digest, first_pipeline
from .truncation import Encoded as Encoded
from .truncation import Text, Truncation
from .words import Words

_ALPHABET = 1000  # characters, or as many more as make up `_COVERAGE` of the text; the rest become [UNK]
_COVERAGE = 0.9995
_LONGEST = 1 << 22  # characters of one text to learn from, since the trainer holds all its words at once
_SAMPLE = 50_000_000  # characters to train on, which bounds the trainer's memory
_MOST_TOKENS = 1 << 22  # the trainer reserves room for all it is allowed, and ends the process if it cannot


class Tokenizer:
    """A `tokenizers` pipeline, with the files from which Transformers loads the same one."""

    def __init__(self, loaded: Loaded, files: dict[str, bytes], folder: Path | None = None) -> None:
        self._loaded, self._pipeline, self._files, self._folder = loaded, loaded.pipeline, files, folder
        self._first_rules = False
        self._pipeline.no_padding()
        self._settings = settings_in(files)  # as they will be saved
        vocabulary = self._pipeline.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        added = self._pipeline.get_added_tokens_decoder()
        self.special_ids = sorted(index for index, token in added.items() if token.special)
        self._longest_token = max((len(str(token).encode()) for token in added.values()), default=0)
        self._words = Words.of(self._pipeline, vocabulary)

    @classmethod
    def load(
        cls, folder: Path, settings: Mapping[str, Any] | None = None, first_rules: bool = False
    ) -> "Tokenizer":
        """As Transformers loads it, or by the `first_rules` for a run that began under those.

        `settings` win over those of tokenizer_config.json.
        """
        files = {str(name): content for name, content in read_files(folder, TOKENIZER_FILES).items()}
        for name in PIPELINE, SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS:
            if name not in files and (folder / name).is_file():  # without it, the tokens would differ
                raise InputError(
                    f"{folder / name} links to a file outside the folder; put a copy in its place"
                )
        with _failing_as(f"{folder}: cannot load the tokenizer"):
            loaded = first_pipeline(folder, files) if first_rules else load_pipeline(folder, settings or {})
            tokenizer = cls(loaded, files, folder)
        tokenizer._first_rules = first_rules
        return tokenizer

    @classmethod
    def trained(cls, pipeline_json: bytes) -> "Tokenizer":
        """The one whose `pipeline_json` came from `train`."""
        config = {"tokenizer_class": "BertTokenizer", "do_lower_case": True}
        config |= {f"{role}_token": token for role, token in BERT_TOKENS.items()}
        pipeline = tokenizers.Tokenizer.from_buffer(pipeline_json)
        files = {PIPELINE: pipeline.to_str().encode(), SETTINGS: json.dumps(config, indent=2).encode()}
        return cls(Loaded(pipeline, BERT_TOKENS), files)

    @classmethod
    def train(cls, texts: Callable[[], Iterable[str]], size: int) -> "Tokenizer":
        """An uncased WordPiece vocabulary of at most `size` tokens; the same one for the same texts."""
        log.info("Training a tokenizer")
        stride = 1 + sum(map(len, texts())) // _SAMPLE

        def sample() -> Iterator[str]:
            return (text[:_LONGEST] for text in itertools.islice(texts(), 0, None, stride))

        learner: Any = BertWordPieceTokenizer()
        raw: Counter[str] = Counter()
        for text in sample():
            raw.update(text)
        counts: Counter[str] = Counter()
        for character, count in sorted(raw.items()):
            counts.update(dict.fromkeys(learner.normalizer.normalize_str(character).replace(" ", ""), count))
        covered = np.cumsum(sorted(counts.values(), reverse=True))
        needed = int(covered.searchsorted(_COVERAGE * counts.total())) + 1
        room = min(max(_ALPHABET, needed), (size - len(BERT_TOKENS)) // 2)
        alphabet = sorted(character for character, _ in counts.most_common(room))
        # The trainer breaks ties by token number, and would number the continuing characters in hash
        # order. Naming them first makes it repeatable.
        first = [*BERT_TOKENS.values(), *alphabet, *(f"##{character}" for character in alphabet)]
        learner.train_from_iterator(
            sample(),
            vocab_size=min(size, _MOST_TOKENS),
            limit_alphabet=len(alphabet),
            initial_alphabet=alphabet,
            special_tokens=first,
            show_progress=False,
        )
        return cls.trained(BertWordPieceTokenizer(learner.get_vocab()).to_str().encode())

    @property
    def pipeline_json(self) -> bytes:
        self._pipeline.no_truncation()
        return str(self._pipeline.to_str()).encode()

    @property
    def digest(self) -> str:
        """Of all that decides `plain_ids`."""
        splits = bytes([self._pipeline.encode_special_tokens])
        return hashlib.sha256(self.pipeline_json + splits).hexdigest()[:32]

    def identity(self) -> dict[str, str | None]:
        """For a run's record: digests of the files, which stay the same however a version reads them."""
        whole = hashlib.sha256()
        for name, content in sorted(self._files.items()):
            whole.update(name.encode() + hashlib.sha256(content).digest())
        first = {"sha256": first_digest(self._folder, self._files)}
        return first if self._first_rules else first | {"files": whole.hexdigest()[:32]}

    def max_length(self, limit: int) -> int:
        """A model's `limit`, unless the tokenizer's files state a lower one."""
        return int(min(self._loaded.limit, limit))

    def files(self, max_length: int) -> dict[str, bytes]:
        """For `save_tokenizer`, such that whoever loads them, or tokenizer.json alone, gets our tokens."""
        settings = self._settings | {"model_max_length": max_length}
        settings.pop("chat_template", None)  # which training did not apply, but Sentence Transformers would
        if "max_length" in settings:  # Transformers' copy of tokenizer.json's limit
            settings["max_length"] = max_length
        self._pipeline.enable_truncation(max_length, direction=self._loaded.cut_side)
        stored = json.loads(self._pipeline.to_str())
        if padding := self._loaded.padding:  # a fixed length would have to be the new limit
            stored["padding"] = {**padding, "strategy": "BatchLongest"}
        files = self._files | {
            PIPELINE: json.dumps(stored, ensure_ascii=False).encode(),
            SETTINGS: json.dumps(settings, indent=2).encode(),
        }
        files.pop(CHAT_TEMPLATE, None)
        return files

    def lower_case(self) -> None:
        """As Sentence Transformers does it: a first stage, which special tokens do not pass through."""
        normalizers, current = tokenizers.normalizers, self._pipeline.normalizer
        stages: list[Any] = [] if current is None else [current]
        if isinstance(current, normalizers.Sequence):
            stages = [current[index] for index in range(len(current))]
        if not any(isinstance(stage, normalizers.Lowercase) for stage in stages):
            self._pipeline.normalizer = normalizers.Sequence([normalizers.Lowercase(), *stages])
            self._words = None  # it follows BERT's normalizer alone

    def add_prefix_space(self) -> None:
        """So that a byte-level tokenizer gives a lone word the tokens that it has in a sentence."""
        kinds: Any = tokenizers.pre_tokenizers  # its stubs do not say that a Sequence can be iterated
        whole: Any = self._pipeline.pre_tokenizer
        for stage in whole if isinstance(whole, kinds.Sequence) else [whole]:
            if isinstance(stage, kinds.ByteLevel):
                stage.add_prefix_space = self._settings["add_prefix_space"] = True

    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that it adds before a text, and those after it."""
        self._pipeline.no_truncation()
        sample = self._pipeline.encode("a")
        own = [place for place, text in enumerate(sample.sequence_ids) if text is not None]
        return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]

    def prompt_length(self, prompt: str, max_length: int) -> int:
        """How many tokens at the start of a sequence Sentence Transformers counts as the prompt's."""
        self._pipeline.enable_truncation(max_length, direction=self._loaded.cut_side)
        ids = self._pipeline.encode(prompt).ids if prompt else []
        return len(ids) - (ids[-1] in self.special_ids) if ids else 0

    def brackets(self) -> tuple[int, int]:
        """The tokens that open and close a sequence."""
        ids = self._pipeline.encode("").ids
        if len(ids) != 2:
            raise InputError(f"the tokenizer adds {len(ids)} tokens to a text, expected two as [CLS] [SEP]")
        return ids[0], ids[1]

    def special_id(self, role: str) -> int | None:
        """The token for "pad", "unk", "cls", "sep" or "mask", if there is one."""
        for token in (self._loaded.named.get(role), BERT_TOKENS[role], ROBERTA_TOKENS[role]):
            if token and (index := self._pipeline.token_to_id(token)) is not None:
                return int(index)
        return None

    def mask_id(self) -> int:
        if (index := self.special_id("mask")) is None:
            raise InputError("the tokenizer has no mask token, which --task mlm needs")
        return index

    def name_class(self, with_types: bool) -> None:
        """For use with another model, from whose type Transformers would guess the wrong class."""
        ids = {f"{role}_token": self.special_id(role) for role in BERT_TOKENS}
        config = {key: self._pipeline.id_to_token(index) for key, index in ids.items() if index is not None}
        config["tokenizer_class"] = PLAIN_CLASSES[0]
        config |= {key: value for key, value in self._settings.items() if value is not None}
        config["model_input_names"] = ["input_ids", *["token_type_ids"] * with_types, "attention_mask"]
        self._settings, self._loaded = config, self._loaded._replace(has_types=with_types)

    def plain_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Whole texts with no tokens added, on all cores."""
        self._pipeline.no_truncation()
        with _failing_as("the tokenizer cannot read the corpus"):
            return [each.ids for each in self._pipeline.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, examples: Sequence[Text], max_length: int) -> Encoded:
        """Texts or pairs as the model takes them. The longer text of a pair is cut first."""
        truncation = Truncation(self._pipeline, max_length, self._loaded.cut_side, self._longest_token)
        with _failing_as("the tokenizer cannot read the texts"):
            encoded = self._words.encode(examples, truncation) if self._words else truncation.encode(examples)
        if not encoded.lengths.all():  # only if it adds no special tokens
            line = examples[int(encoded.lengths.argmin())].line
            raise InputError(f"the tokenizer gives no token for the text on line {line}")
        if not self._loaded.has_types:
            encoded.types[:] = 0
        return encoded


def save_tokenizer(folder: Path, files: Mapping[str, bytes]) -> None:
    for name in TOKENIZER_FILES:
        if name in files:
            (folder / name).write_bytes(files[name])
        else:  # it would be another tokenizer's
            (folder / name).unlink(missing_ok=True)


@contextmanager
def _failing_as(cause: str) -> Iterator[None]:
    """`tokenizers` raises plain `Exception`, and for a panic in Rust a `BaseException` without an import."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, InputError):
        raise
    except BaseException as error:
        raise InputError(f"{cause}: {error}") from None
