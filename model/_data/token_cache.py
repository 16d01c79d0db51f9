"""A corpus tokenized once into a file that is then memory-mapped.

Each file of the cache ends with a checksum, and a damaged one is made again.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from rawkernels._files import writing

from .._core.messages import InputError, explaining_writes, log
from .._hub.tokenizer import Tokenizer
from .corpus import Corpus, Piece

_FORMAT = 3
_CHARACTERS_AT_ONCE = 1 << 19  # enough pieces for many cores, in a few tens of megabytes
_CHECKSUM_SIZE = 4


def cached_tokens(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> NDArray[Any]:
    """All documents end to end, each followed by the closing token."""
    dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
    # The first half of the name says whose file it is, so that a new version replaces the old one.
    slot = _short_hash(corpus.place, corpus.reading, tokenizer.digest)

    def blocks() -> Iterator[bytes]:
        log.info(f"Tokenizing {corpus.name}")
        closing, tokens = tokenizer.brackets()[1], None
        for pieces in _groups(corpus.pieces()):
            tokens = []
            for piece, ids in zip(pieces, tokenizer.plain_ids([p.text for p in pieces]), strict=True):
                tokens += ids
                if piece.ends_document:
                    tokens.append(closing)
            yield np.array(tokens, dtype).tobytes()
        if tokens is None:
            raise InputError(f"{corpus.name} holds no text")

    return _entry(cache, slot, f"{_short_hash(_FORMAT, corpus.digest)}.tokens", blocks).view(dtype)


def cached_tokenizer(corpus: Corpus, size: int, cache: Path) -> Tokenizer:
    """A tokenizer trained on the corpus, once for all ranks and restarts."""

    def blocks() -> Iterator[bytes]:
        yield Tokenizer.train(lambda: (piece.text for piece in corpus.pieces()), size).pipeline_json

    slot = _short_hash(corpus.digest, corpus.reading, size)
    return Tokenizer.trained(_entry(cache, slot, f"{_FORMAT}.tokenizer", blocks).tobytes())


def _entry(cache: Path, slot: str, version: str, blocks: Callable[[], Iterable[bytes]]) -> NDArray[np.uint8]:
    """The bytes that `blocks` gives, mapped from a file. One that is whole is used without any writing."""
    path = cache / f"{slot}-{version}"
    if not _is_whole(path):
        with explaining_writes(cache, "--cache-dir"):
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / f"{slot}.lock"):
                if not _is_whole(path):  # unless the holder of the lock has just made it
                    for stale in cache.glob(f"*{slot}-*"):
                        stale.unlink()
                    _write(path, blocks())
    return np.memmap(path, np.uint8, "r")[:-_CHECKSUM_SIZE]


def _write(path: Path, blocks: Iterable[bytes]) -> None:
    checksum = 0
    with writing(path, durable=False) as file:
        for block in blocks:
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        file.write(checksum.to_bytes(_CHECKSUM_SIZE, "little"))


def _is_whole(path: Path) -> bool:
    if not path.is_file() or (left := path.stat().st_size - _CHECKSUM_SIZE) <= 0:
        return False
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(min(left, 1 << 18)):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
        return file.read() == checksum.to_bytes(_CHECKSUM_SIZE, "little")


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
