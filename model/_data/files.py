"""Reading text in whatever form it was saved."""

import codecs
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TypeAlias, cast

from .._core.messages import InputError, log

PathLike: TypeAlias = str | os.PathLike[str]

_BLOCK = 1 << 18
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet",
    rb"PAR1": "a Parquet file",
    rb"%PDF-": "a PDF",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed, and not with gzip",
}


class TextFile:
    """A text file, perhaps gzipped, that can be read any number of times.

    Making one checks that the whole file decodes, so that no error comes halfway through a job.
    """

    def __init__(self, path: PathLike, encoding: str | None = None) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            found = "is not a regular file" if self.path.exists() else "does not exist"
            raise InputError(f"{self.path} {found}")
        self.suffix = text_suffix(self.path)
        try:
            start = self._start()
            self.encoding = (
                self._checked(encoding_named(encoding)) if encoding else self._detect_encoding(start)
            )
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path}: the gzip data is damaged ({error})") from None

    def open(self) -> IO[str]:
        """Lines end in \\n, however they were saved."""
        return io.TextIOWrapper(self._open_bytes(), self.encoding)

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def _open_bytes(self) -> IO[bytes]:
        with self.path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        return cast(IO[bytes], gzip.open(self.path)) if zipped else self.path.open("rb")

    def _start(self) -> bytes:
        """The first bytes, unless they are those of a format that is not text."""
        with self._open_bytes() as file:
            start = file.read(4096)
        for magic, kind in _NOT_TEXT.items():
            if re.match(magic, start):
                raise InputError(f"{self.path} is {kind}; save it as CSV, JSONL or plain text")
        return start

    def _detect_encoding(self, start: bytes) -> str:
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return self._checked(encoding)
        even, odd = start[::2].count(0), start[1::2].count(0)
        if even + odd > len(start) // 16:
            if 4 * min(even, odd) > max(even, odd):  # UTF-16 has its zeros on one side
                raise InputError(f"{self.path} does not look like text; if it is, pass --encoding")
            return self._checked("utf-16-le" if odd > even else "utf-16-be")
        line, has_utf8 = self._scan("utf-8")
        if not line:
            return "utf-8"
        if has_utf8:
            advice = "save the file in one encoding, or name it with --encoding"
            raise self.error(line, f"this is not UTF-8, but other lines are; {advice}")
        # Western text has accents here and there. Long runs of them are another alphabet.
        if re.search(rb"[\xa1-\xff]{6}", start) or self._scan("cp1252")[0]:
            raise self.error(line, "this is neither UTF-8 nor Windows-1252; name it with --encoding")
        log.warning(f"{self.path}, line {line}: not UTF-8, so read as Windows-1252 (see --encoding)")
        return "cp1252"

    def _checked(self, encoding: str) -> str:
        if line := self._scan(encoding)[0]:
            raise self.error(line, f"this is not valid {encoding.removesuffix('-sig')}; see --encoding")
        return encoding

    def _scan(self, encoding: str) -> tuple[int, bool]:
        """The first line that does not decode, or 0; and whether anything beyond ASCII does decode."""
        first_bad, line, beyond_ascii = 0, 1, False
        with io.TextIOWrapper(self._open_bytes(), encoding, _MARK_BAD_BYTES) as file:
            while block := file.read(_BLOCK):
                if not block.isascii():
                    if not first_bad and _BAD in block:
                        first_bad = line + block.count("\n", 0, block.index(_BAD))
                    beyond_ascii = beyond_ascii or not block.replace(_BAD, "").isascii()
                line += block.count("\n")
        return first_bad, beyond_ascii


# A lone surrogate, which no valid text decodes to.
_BAD, _MARK_BAD_BYTES = "\udc80", "rawkernels.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD, cast(UnicodeDecodeError, error).end))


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
