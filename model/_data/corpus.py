"""Unlabelled text from files and folders, in pieces of bounded size."""

from collections import deque
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .._core.messages import InputError, counted, log
from .._hub.run_record import RECORD
from .columns import Reading
from .files import PathLike, TextFile, digest_files, text_suffix
from .lines import DELIMITED_SUFFIXES, JSON_SUFFIXES, doubt_lines, is_table
from .sources import is_frame
from .tables import Source, Table, read_texts

_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".raw", ".tokens", *JSON_SUFFIXES, *DELIMITED_SUFFIXES)
_PIECE = 1 << 14  # characters


class Piece(NamedTuple):
    text: str
    ends_document: bool


class Corpus:
    """Documents: a table's rows, or a text file's blocks between blank lines (its lines, if it has none)."""

    def __init__(self, source: Source, reading: Reading, without: Collection[PathLike] = ()) -> None:
        """`without` names files and folders that are no part of the corpus, even if they lie in it."""
        self._frame, self._reading = source if is_frame(source) else None, reading
        self._paths: list[Path] = []
        self.name = "the data" if self._frame is not None else str(source)
        if self._frame is None:
            if not (path := Path(source)).exists():
                raise InputError(f"{path} does not exist")
            self._paths = _files_under(path, without) if path.is_dir() else [path]

    @cached_property
    def digest(self) -> str:
        """Changes with the contents, but not when the files are moved together."""
        if self._frame is None:
            return digest_files(self._paths)
        table = Table(self._frame, self._reading)
        deque(read_texts(table), maxlen=0)
        return table.digest

    @property
    def place(self) -> str:
        """The same for a corpus that has been edited."""
        return str(Path(self.name).resolve()) if self._frame is None else self.digest

    @property
    def reading(self) -> str:
        """Everything beside the contents that decides which documents come out."""
        return repr((self._reading, [text_suffix(path) for path in self._paths]))

    @cached_property
    def _tables(self) -> list[Table]:
        sources: list[Source] = [*self._paths] or [self._frame]
        return [Table(source, self._reading) for source in sources]

    def pieces(self) -> Iterator[Piece]:
        for table in self._tables:
            if isinstance(file := table.origin, TextFile) and not is_table(file, self._reading):
                if file.suffix != ".md":  # whose tables are part of its prose
                    doubt_lines(file, file.start().split("\n"), self._reading, "name the file .csv or .tsv")
                yield from _text_pieces(file)
                continue
            for example in read_texts(table):
                yield from _split(example.text)
                yield from _split(example.pair or "")


def _walk(folder: Path, without: set[Path]) -> Iterator[Path]:
    """The visible files. Links are followed, and a folder is entered once."""
    without.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.resolve() in without or (path.is_dir() and (path / RECORD).exists()):
            log.info(f"Leaving {path} out of the corpus")
        elif path.is_dir():
            yield from _walk(path, without)
        else:
            yield path


def _files_under(folder: Path, without: Collection[PathLike]) -> list[Path]:
    visible = list(_walk(folder, {Path(path).resolve() for path in without}))
    paths = [path for path in visible if text_suffix(path) in _SUFFIXES]
    if not paths:
        raise InputError(f"{folder} holds no text files; expected {', '.join(_SUFFIXES[1:])}, or their .gz")
    if others := sorted(set(visible) - set(paths)):
        log.warning(f"{folder}: passed over {counted(len(others), 'file')} of other kinds, as {others[0]}")
    return paths


def _cut(text: str) -> int:
    """Where to end a piece of `text`: before a space if there is one, so that no word is split."""
    space = max(text.rfind(" ", 1, _PIECE), text.rfind("\n", 1, _PIECE))
    return space if space > 0 else _PIECE


def _split(document: str) -> Iterator[Piece]:
    start = 0
    while len(document) - start > _PIECE:
        end = start + _cut(document[start : start + _PIECE])
        yield Piece(document[start:end], False)
        start = end
    if document:
        yield Piece(document[start:], True)


def _lines(file: TextFile) -> Iterator[tuple[str, bool]]:
    """Each line, a long one in parts, and whether it is blank."""
    with file.open() as text:
        at_start = True
        while part := text.readline(_PIECE):
            yield part, at_start and part.isspace()
            at_start = part.endswith("\n")


def _has_blocks(file: TextFile) -> bool:
    seen_text = gap = False
    for _, blank in _lines(file):
        if gap and not blank:
            return True
        gap, seen_text = blank and seen_text, seen_text or not blank
    return False


def _text_pieces(file: TextFile) -> Iterator[Piece]:
    blocks, held = _has_blocks(file), ""
    for part, blank in _lines(file):
        held += "" if blank else part
        while len(held) > _PIECE + 1:
            end = _cut(held)
            yield Piece(held[:end], False)
            held = held[end:]
        if held and (blank or (not blocks and part.endswith("\n"))):
            yield Piece(held.rstrip(), True)
            held = ""
    if held:
        yield Piece(held.rstrip(), True)
