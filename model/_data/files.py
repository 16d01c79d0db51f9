"""Where data comes from, and text files in whatever encoding they were saved."""

import codecs
import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TypeAlias, cast

import chardet

from .._core.messages import InputError, log

PathLike: TypeAlias = str | os.PathLike[str]

MAX_CHARACTERS = 2**26  # in a line, a cell or a text
TOO_LONG = f"more than {MAX_CHARACTERS:,} characters, the limit for a line, a cell or a text"
_BLOCK = 1 << 18

# A lone surrogate, which no valid text decodes to.
_BAD, _MARK_BAD_BYTES = "\udc80", "rawkernels.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD, cast(UnicodeDecodeError, error).end))


class Origin:
    """How messages name a source of data, and a place in it."""

    def __init__(self, name: object, unit: str = "line") -> None:
        self.name, self.unit = str(name), unit

    def at(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.at(line)}: {cause}")

    def warn(self, line: int, note: str) -> None:
        log.warning(f"{self.at(line)}: {note}")


class TextFile(Origin):
    """A text file, perhaps gzipped, that can be read any number of times.

    Making one checks that the whole file decodes, so that no error comes halfway through a job.
    """

    def __init__(self, path: PathLike, encoding: str | None = None, first_rules: bool = False) -> None:
        self.path = regular_file(path)
        super().__init__(self.path)
        self.suffix = text_suffix(self.path)
        try:
            self.encoding = encoding_named(encoding or self._guess())
            guessed = not encoding and not self.encoding.startswith("utf")
            if guessed and first_rules:
                self.encoding = "cp1252"
            self._check(guessed)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path}: the gzip data is damaged ({error})") from None

    def open(self) -> IO[str]:
        """Lines end in \\n, however they were saved."""
        return io.TextIOWrapper(self._open_bytes(), self.encoding)

    def lines(self) -> Iterator[str]:
        with self.open() as text:
            yield from bounded_lines(text, self)

    def start(self) -> str:
        with self.open() as text:
            return text.read(4096)

    def _open_bytes(self) -> IO[bytes]:
        with self.path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        return cast(IO[bytes], gzip.open(self.path)) if zipped else self.path.open("rb")

    def _guess(self) -> str:
        # A corpus may not fit in memory, and its first accent may come late.
        with self._open_bytes() as file:
            sample = bytearray(file.read(2048) + file.readline(_BLOCK))
            while len(sample) <= _BLOCK and (line := file.readline(_BLOCK)):
                if not line.isascii() or 0 in line:
                    sample += line
        found = chardet.detect(
            sample, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, max_bytes=_BLOCK
        )
        if not found["encoding"] and found["mime_type"] != "application/octet-stream":
            raise InputError(f"{self.path} is {found['mime_type']}; save it as CSV, JSONL or plain text")
        return found["encoding"] or "utf-8"  # it names none for a text with many control characters

    def _check(self, guessed: bool) -> None:
        line, name = 1, self.encoding.removesuffix("-sig")
        with io.TextIOWrapper(self._open_bytes(), self.encoding, _MARK_BAD_BYTES) as file:
            while block := file.read(_BLOCK):
                if _BAD in block:
                    line += block.count("\n", 0, block.index(_BAD))
                    raise self.error(line, f"this is not valid {name}; name the encoding with --encoding")
                if guessed and not block.isascii():
                    at, text = next(
                        each for each in enumerate(block.split("\n"), line) if not each[1].isascii()
                    )
                    word = next(word for word in text.split(" ") if not word.isascii())
                    self.warn(
                        at, f"not UTF-8, so read as {name}: {word!r:.60}. If that is wrong, pass --encoding"
                    )
                    guessed = False
                line += block.count("\n")


def regular_file(path: PathLike) -> Path:
    if not os.path.isfile(path):
        raise InputError(f"{path} {'is not a regular file' if os.path.exists(path) else 'does not exist'}")
    return Path(path)


def bounded_lines(text: IO[str], origin: Origin) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_CHARACTERS + 2):
        number += 1
        if len(line) - line.endswith("\n") > MAX_CHARACTERS:
            raise origin.error(number, TOO_LONG)
        yield line


def encoding_named(encoding: str) -> str:
    """The codec for a user's name of an encoding. UTF-8 may start with a byte-order mark."""
    try:
        "".encode(encoding)
        name = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(f"--encoding: got {encoding!r}, expected a name such as cp1251") from None
    return "utf-8-sig" if name == "utf-8" else name


def text_suffix(path: Path) -> str:
    """The suffix that tells the format: ".csv" for "Data.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def digest_files(paths: Iterable[Path]) -> str:
    """Changes whenever the files' contents or order do."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
