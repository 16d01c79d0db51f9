"""From whatever holds a call's texts to chunks of them, each small enough to tokenize at once."""

import itertools
import operator
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

from rawkernels._checks import as_choice

from .._core.messages import InputError
from .._data.cells import encodable
from .._data.columns import TEXTS, Example, Reading, Schema, listed
from .._data.files import PathLike
from .._data.sources import is_frame
from .._data.tables import Table, read_texts
from .._tasks._settings import flag

#: A file's path, a table in memory, or the texts themselves, each a string or a pair of strings.
Texts: TypeAlias = PathLike | Iterable[str | tuple[str, str]] | Iterable[Mapping[str, Any]]

TEXT_KEYWORDS = "text_column", "pair_column", "header", "encoding"
LABEL_KEYWORDS = "label_column", "label_separator"

_CHARACTERS_PER_TOKEN = 4  # in English. A wrong guess only makes a chunk more or fewer batches
_PATIENCE = 0.05  # seconds that a text from an iterator waits for company, as long as more come


class Lines(NamedTuple):
    """Texts from someone who may want each answer before sending more."""

    texts: Iterator[str]
    has_more: Callable[[], bool]  # whether the next one can be read without waiting


class Feed(NamedTuple):
    examples: Iterator[Example]
    total: int | None = None
    #: Only where reading may block. It is asked after each example.
    has_more: Callable[[], bool] | None = None
    kept: tuple[str, ...] = ()  # the names of the columns that each example carries


class Chunk(NamedTuple):
    examples: list[Example]
    is_due: bool  # whether it must be answered before more is read


def reading_of(
    keywords: Mapping[str, Any], allowed: tuple[str, ...], trained: tuple[str, ...] = ()
) -> Reading:
    for name in keywords:
        as_choice("keyword", name, allowed)
    text, pair, header, encoding, label, separator = map(keywords.get, (*TEXT_KEYWORDS, *LABEL_KEYWORDS))
    keep = keywords.get("keep") or ()
    keep = listed(keep) if isinstance(keep, str) else keep
    if not isinstance(keep, Sequence) or not all(isinstance(name, str) and name for name in keep):
        raise TypeError(f"--keep: got {keywords['keep']!r:.80}, expected names of columns")
    return Reading(text, pair, label, header, encoding, separator, tuple(dict.fromkeys(keep)), trained)


def feed_of(
    texts: Texts | Lines,
    keywords: Mapping[str, Any],
    trained: tuple[str, ...] = (),
    as_vectors: bool = False,
    streams: bool = True,
    schema: Schema = TEXTS,
) -> Feed:
    """`keywords` say how a table is read, and `trained` are the columns to prefer.

    A call that `streams` gives answers before its input ends, so their reader may be the texts' writer.
    """
    reading = reading_of(keywords, (*TEXT_KEYWORDS, "keep") if streams else TEXT_KEYWORDS, trained)
    if isinstance(texts, Lines):
        lines = texts.texts if as_vectors or schema.spaces else map(str.strip, texts.texts)
        return Feed(map(_example, itertools.count(1), lines), None, texts.has_more if streams else None)
    is_path = isinstance(texts, str | os.PathLike)
    if isinstance(texts, str | os.PathLike) and not os.path.exists(path := os.path.expanduser(texts)):
        raise InputError(f"{path[:200]} does not exist (to give texts in Python, pass a list)")
    total = None if is_path else operator.length_hint(texts) or None
    if is_path or is_frame(texts):
        return Feed(read_texts(Table(texts, reading), as_vectors, schema), total, kept=reading.keep)
    # A mapping would give its column names as the texts.
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping | Set) or hasattr(texts, "columns"):
        raise TypeError(f"texts: got a {type(texts).__name__}, expected a path or texts in order, as a list")
    is_empty = isinstance(texts, list | tuple) and not texts  # it may be a list of no dictionaries
    if not is_empty and (named := [name for name, value in keywords.items() if value not in (None, ())]):
        raise InputError(f"{flag(named[0])}: got one for texts that are in no file, expected a file's path")
    may_block = streams and not (total and isinstance(texts, Collection))
    return Feed(map(_example, itertools.count(1), texts), total, (lambda: True) if may_block else None)


def _example(position: int, item: object) -> Example:
    if isinstance(item, str):
        return Example(position, item if item.isascii() else encodable(item))
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(each, str) for each in item):
        return Example(position, encodable(item[0]), encodable(item[1]))
    raise TypeError(f"texts: got {item!r:.80} at position {position}, expected a string or a pair of strings")


def chunks(feed: Feed, tokens: int, max_length: int, batch_size: int | None) -> Iterator[Chunk]:
    """Of about so many `tokens`, or of fewer where the source is slow or may be waiting for answers."""
    has_more = feed.has_more
    room, longest, brackets = (count * _CHARACTERS_PER_TOKEN for count in (tokens, max_length, 2))
    chunk: list[Example] = []
    size, since = 0, time.monotonic()
    for example in feed.examples:
        chunk.append(example)
        length = len(example.text) + len(example.pair or "") + brackets
        size += length if length < longest else longest + length // 256  # what is cut off only takes memory
        is_due = has_more is not None and (
            (batch_size is not None and (len(chunk) == batch_size or size >= room))
            or time.monotonic() - since > _PATIENCE
            or not has_more()
        )
        if is_due or size >= room:
            yield Chunk(chunk, is_due)
            chunk, size, since = [], 0, time.monotonic()
    if chunk:
        yield Chunk(chunk, True)
