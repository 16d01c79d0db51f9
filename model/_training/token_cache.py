"""A corpus tokenized once into a file that is then memory-mapped."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from .corpus import Corpus, Piece
from .files import writing
from .messages import InputError, log
from .tokenizer import Tokenizer

_FORMAT = 2
_CHARACTERS_AT_ONCE = 1 << 19  # enough pieces for many cores, in a few tens of megabytes


def cached_tokens(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> NDArray[Any]:
    """All documents end to end, each followed by the closing token."""
    dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
    # The first half of the name says whose file it is, so that a new version replaces the old one.
    slot = _short_hash(corpus.path.resolve(), corpus.reading, tokenizer.digest)
    path = cache / f"{slot}-{_short_hash(_FORMAT, corpus.digest)}.tokens"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{slot}.lock"):
        if not path.exists():
            log.info(f"Tokenizing {corpus.path}")
            for stale in cache.glob(f"*{slot}-*"):
                stale.unlink()
            closing = tokenizer.brackets()[1]
            with writing(path) as file:
                for pieces in _groups(corpus.pieces()):
                    tokens: list[int] = []
                    for piece, ids in zip(pieces, tokenizer.plain_ids([p.text for p in pieces]), strict=True):
                        tokens += ids
                        if piece.ends_document:
                            tokens.append(closing)
                    file.write(np.array(tokens, dtype).data)
                if not file.tell():
                    raise InputError(f"{corpus.path} holds no text")
        return np.memmap(path, dtype, "r")


def cached_tokenizer(corpus: Corpus, size: int, cache: Path) -> Tokenizer:
    """A tokenizer trained on the corpus, once for all ranks and restarts."""
    folder = cache / f"tokenizer-{_short_hash(_FORMAT, corpus.digest, corpus.reading, size)}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            tokenizer = Tokenizer.train(lambda: (piece.text for piece in corpus.pieces()), size)
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            tokenizer.save(partial)
            partial.rename(folder)
    return Tokenizer.load(folder)


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.text) + 16  # even an empty text takes memory
        if size >= _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group
