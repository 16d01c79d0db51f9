"""Where data comes from, and text files in whatever encoding they were saved."""

import codecs
import gzip
import hashlib
import io
import os
import re
import threading
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import IO, TypeAlias, cast

import numpy as np

from .._core.messages import InputError, log

PathLike: TypeAlias = str | os.PathLike[str]

MAX_CHARACTERS = 2**26  # in a line, a cell or a text
TOO_LONG = f"more than {MAX_CHARACTERS:,} characters, the limit for a line, a cell or a text"
_BLOCK = 1 << 18
_EXAMINED = 1 << 26  # bytes that the encoding is guessed from: a corpus may not fit in memory
_FIRST_ENCODINGS = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"
_ACCENTED_WORD = re.compile(r"\w{,20}[^\0-\x7f][\w\x80-\U0010ffff]{,20}")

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
            self.encoding = encoding_named(encoding or self._guess(first_rules))
            self._check(guessed=not encoding and not self.encoding.startswith("utf"))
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

    def _guess(self, first_rules: bool) -> str:
        import chardet

        with self._open_bytes() as file:
            found = chardet.detect(
                file.read(_EXAMINED + 1),
                encoding_era=chardet.EncodingEra.MODERN_WEB,
                max_bytes=_EXAMINED,
                prefer_superset=False,  # or else UTF-8 whose first accent comes later would be Windows-1252
                include_encodings=_FIRST_ENCODINGS if first_rules else None,
                exclude_encodings=["cp1258"],  # hardly used, and Italian is taken for it
            )
        if not found["encoding"] and found["mime_type"] != "application/octet-stream":
            raise InputError(f"{self.path} is {found['mime_type']}; save it as CSV, JSONL or plain text")
        # Its own default, which it withholds if control characters abound.
        return found["encoding"] or "cp1252"

    def _check(self, guessed: bool) -> None:
        line, name = 1, self.encoding.removesuffix("-sig")
        with io.TextIOWrapper(self._open_bytes(), self.encoding, _MARK_BAD_BYTES) as file:
            while block := file.read(_BLOCK):
                if _BAD in block:
                    line += block.count("\n", 0, block.index(_BAD))
                    raise self.error(line, f"this is not valid {name}; name the encoding with --encoding")
                if guessed and not block.isascii() and (word := _ACCENTED_WORD.search(block)):
                    note = f"not UTF-8, so read as {name}: {word[0]!r}. If that is wrong, pass --encoding"
                    western = "" if name == "cp1252" else " (cp1252 for Western text)"
                    self.warn(line + block.count("\n", 0, word.start()), note + western)
                    guessed = False
                line += block.count("\n")


def regular_file(path: PathLike) -> Path:
    if not os.path.isfile(path):
        raise InputError(f"{path} {'is not a regular file' if os.path.exists(path) else 'does not exist'}")
    return Path(path)


def bounded_lines(text: IO[str], origin: Origin) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_CHARACTERS and line[MAX_CHARACTERS] != "\n":
            raise origin.error(number, TOO_LONG)
        yield line.removeprefix("\ufeff")  # files that were joined end to end have marks inside


def encoding_named(encoding: str) -> str:
    """The codec for a name. UTF-8 includes ASCII, and may start with a byte-order mark."""
    try:
        "".encode(encoding)
        name = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(f"--encoding: got {encoding!r}, expected a name such as cp1251") from None
    return "utf-8-sig" if name in ("utf-8", "ascii") else name


def text_suffix(path: Path) -> str:
    """The suffix that tells the format: ".csv" for "Data.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def digest_files(paths: Iterable[Path], stop: threading.Event | None = None) -> str:
    """Changes whenever the files' contents or order do. Another thread may `stop` it."""
    digest = hashlib.sha256()
    block = np.empty(1 << 24, np.uint8).data  # large, since a thread waits for Python's lock after each
    for path in paths:
        with path.open("rb") as file:
            own = hashlib.sha256()
            while size := file.readinto(block):
                if stop and stop.is_set():
                    raise CancelledError
                own.update(block[:size])
        digest.update(own.digest())
    return digest.hexdigest()[:32]
