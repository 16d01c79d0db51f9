"""Using a model: labels and embeddings for texts of any number, in their order."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import as_choice, as_integer
from rawkernels._files import writing
from rawkernels._records import Array

from .._api.bert import Bert
from .._core.messages import InputError, counted, explaining_memory, explaining_writes, log
from .._data.columns import Example, Reading
from .._data.files import PathLike
from .._data.sources import is_frame
from .._data.tables import Table, read_texts
from .._hub.folder import CONFIG, read_json
from .._hub.run_record import trained_on
from .._hub.sentence import Floats, SentenceModel
from .._hub.tokenizer import SHORTEST, Tokenizer
from .._tasks._metrics import log_softmax
from .._tasks._settings import flag
from .pooling import sentence_vectors

#: A file's path, a table in memory, or the texts themselves, each a string or a pair of strings.
Texts: TypeAlias = PathLike | Iterable[str | tuple[str, str]] | Iterable[Mapping[str, Any]]

_READING = "text_column", "pair_column", "header", "encoding"
_SMALLER_MODEL = "choose a smaller model or another --backend"


class Prediction(NamedTuple):
    text: str
    pair: str | None
    label: str
    probability: float
    logits: Floats  # one for each label, in the model's order
    line: int  # where the text starts in its file, or its position among the texts, from 1


def predict(
    model: PathLike,
    texts: Texts,
    *,
    batch_size: int = 64,
    max_length: int | None = None,
    backend: str | Backend | None = None,
    dtype: object = "float32",
    **reading: str | None,
) -> Iterator[Prediction]:
    """The likeliest label of each text, as they are computed.

    `reading` takes `text_column`, `pair_column`, `header` and `encoding`, as `train` does. Columns that
    were named for training are used again if the file has them.
    """
    trained = trained_on(model)
    examples = _examples(texts, reading, trained.columns)
    with explaining_memory("the model", _SMALLER_MODEL):
        bert = Bert.from_pretrained(model, backend=backend, dtype=dtype)
    if bert.head != "classify" or not bert.label_names or len(bert.label_names) < 2:
        raise InputError(f"{model} is no classifier; make one with `rawkernels train DATA --model {model}`")
    if bert.initialized:
        raise InputError(f"{model} lacks its classifier's weights, so its labels would be random")
    independent = read_json(_folder(bert) / CONFIG).get("problem_type") == "multi_label_classification"
    names, batches = bert.label_names, _Batcher(bert, Tokenizer.load(_folder(bert)), batch_size, max_length)

    def predictions() -> Iterator[Prediction]:
        for batch, logits, _ in batches.run(bert.logits, _noting_pairs(examples, trained.pairs)):
            _require_finite(logits, batch, bert)
            log_chances = -np.logaddexp(0, -logits) if independent else log_softmax(logits)
            for example, row, chances in zip(batch, logits, np.exp(log_chances), strict=True):
                best = int(row.argmax())
                yield Prediction(
                    example.text, example.pair, names[best], float(chances[best]), row, example.line
                )

    return predictions()


def embed(
    model: PathLike,
    texts: Texts,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    batch_size: int = 64,
    max_length: int | None = None,
    backend: str | Backend | None = None,
    dtype: object = "float32",
    **reading: str | None,
) -> Floats:
    """One float32 row for each text, pooled as the model's Sentence Transformers files say.

    With `out` the rows stream into that .npy file, and the result is mapped from it.
    """
    examples = _examples(texts, reading, as_vectors=True)
    if out is not None:
        out = output_file(out, (".npy",), overwrite, texts)
    with explaining_memory("the model", _SMALLER_MODEL):
        bert = Bert.from_pretrained(model, head=None, backend=backend, dtype=dtype)
    sentence = SentenceModel.load(_folder(bert), bert.config.hidden_size)
    tokenizer = Tokenizer.load(_folder(bert), sentence.tokenizer_settings)
    if sentence.lower_case:
        tokenizer.lower_case()
    if max_length is None and sentence.max_length:
        max_length = min(sentence.max_length, bert.config.max_length)
    batches = _Batcher(bert, tokenizer, batch_size, max_length)
    width, prompt = sentence.width(bert.config.hidden_size), sentence.default_prompt
    skipped = 0 if sentence.include_prompt else tokenizer.prompt_length(prompt, batches.max_length)

    def blocks() -> Iterator[Floats]:
        prompted = (each._replace(text=prompt + each.text) for each in examples)
        for batch, hidden, lengths in batches.run(bert.encode, prompted):
            if lengths.min() <= skipped:
                line = batch[lengths.argmin()].line
                raise InputError(f"the text on line {line} has no token to pool, as include_prompt is false")
            with np.errstate(all="ignore"):
                vectors = sentence_vectors(sentence, hidden.astype(np.float32, copy=False), lengths, skipped)
            _require_finite(vectors, batch, bert)
            yield vectors

    if out is None:
        return np.concatenate([np.empty((0, width), np.float32), *blocks()])
    with explaining_writes(out, "--out"), writing(out) as file:
        header: Any = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
        np.lib.format.write_array_header_1_0(file, header)  # which leaves room for the first size to grow
        rows = sum(file.write(block.astype("<f4", copy=False).tobytes()) for block in blocks()) // (4 * width)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, width)})
    vectors: Floats = np.load(out, mmap_mode="r" if rows else None)
    return vectors


def output_file(out: PathLike, suffixes: tuple[str, ...], overwrite: bool, texts: Texts) -> Path:
    """`out`, once it is clear that it may be written."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--out: got {path}, expected a file whose name ends in {' or '.join(suffixes)}")
    if path.exists():
        if isinstance(texts, str | os.PathLike) and path.resolve() == Path(texts).expanduser().resolve():
            raise InputError(f"--out: {path} is the input; choose another file")
        if not overwrite:
            raise InputError(f"--out: {path} exists; pass --overwrite or choose another file")
    return path


def _folder(bert: Bert) -> Path:
    assert bert.source
    return bert.source


def _require_finite(rows: NDArray[Any], batch: list[Example], bert: Bert) -> None:
    finite = np.isfinite(rows).all(axis=1)
    if not finite.all():
        advice = "the model's weights may be damaged"
        if bert.dtype.name == "float16":
            advice = "its values may pass that type's range, so try --dtype bf16 or fp32"
        raise InputError(
            f"the result for the text on line {batch[finite.argmin()].line} is not finite "
            f"with --dtype {bert.dtype.name}; {advice}"
        )


def _noting_pairs(examples: Iterator[Example], pairs: bool | None) -> Iterator[Example]:
    """Warns once of an example of the kind that the model was not trained on."""
    for example in examples:
        if pairs is not None and pairs != (example.pair is not None):
            trained, given = ("pairs", "a single text") if pairs else ("single texts", "a pair")
            log.warning(
                f"The model was trained on {trained}, but line {example.line} has {given}; "
                "see --text-column and --pair-column"
            )
            pairs = None
        yield example


class _Batcher:
    """Tokenizes examples and runs a model on them, a batch at a time."""

    def __init__(self, bert: Bert, tokenizer: Tokenizer, batch_size: int, max_length: int | None) -> None:
        self._tokenizer, self._bert = tokenizer, bert
        self._batch_size, limit = as_integer("--batch-size", batch_size, 1, 2**31), bert.config.max_length
        if max_length is None:
            self.max_length = self._tokenizer.max_length(limit)
        else:
            self.max_length = as_integer("--max-length", max_length, SHORTEST, limit)

    def run(
        self, call: Callable[..., Array], examples: Iterator[Example]
    ) -> Iterator[tuple[list[Example], NDArray[Any], NDArray[np.int32]]]:
        """Each batch, what `call` makes of it, and the lengths of its sequences."""
        cut = 0
        while batch := list(itertools.islice(examples, self._batch_size)):
            encoded = self._tokenizer.encode(batch, self.max_length)
            cut += encoded.cut
            types = encoded.types if self._bert.config.type_vocab_size > 1 else None
            with explaining_memory(counted(len(batch), "text"), "lower --batch-size or --max-length"):
                with np.errstate(all="ignore"):  # an overflow is reported with its line
                    result = call(encoded.ids, lengths=encoded.lengths, token_type_ids=types)
                result = self._bert.backend.to_numpy(result)
            yield batch, result, encoded.lengths
        if cut:
            log.warning(f"Cut {counted(cut, 'text')} to {self.max_length} tokens")


def _examples(
    texts: Texts, reading: Mapping[str, str | None], trained: tuple[str, ...] = (), as_vectors: bool = False
) -> Iterator[Example]:
    for name in reading:
        as_choice("keyword", name, _READING)
    text, pair, header, encoding = map(reading.get, _READING)
    if not isinstance(texts, str | os.PathLike) and not is_frame(texts):
        # A mapping would give its column names as the texts.
        if not isinstance(texts, Iterable) or isinstance(texts, Mapping | Set) or hasattr(texts, "columns"):
            raise TypeError(
                f"texts: got a {type(texts).__name__}, expected a path or texts in order, as a list"
            )
        if named := [name for name, value in reading.items() if value is not None]:
            raise InputError(
                f"{flag(named[0])}: got one for texts that are in no file, expected a file's path"
            )
        return itertools.starmap(_example, enumerate(texts, 1))
    if isinstance(texts, str | os.PathLike) and not os.path.exists(path := os.path.expanduser(texts)):
        raise InputError(f"{path[:200]} does not exist (to give texts in Python, pass a list)")
    return read_texts(Table(texts, Reading(text, pair, None, header, encoding, trained=trained)), as_vectors)


def _example(position: int, item: object) -> Example:
    if isinstance(item, str):
        return Example(position, item)
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(each, str) for each in item):
        return Example(position, item[0], item[1])
    raise TypeError(f"texts: got {item!r:.80} at position {position}, expected a string or a pair of strings")
