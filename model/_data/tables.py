"""One way to read every table: from any source to the cells that a task wants, each row with its line."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .._core.messages import InputError, counted, log
from . import sources
from .cells import as_text, as_written
from .columns import (
    PAIR_NAMES,
    TEXT,
    TEXT_NAMES,
    TEXTS,
    ColumnError,
    Example,
    Reading,
    Record,
    Role,
    Schema,
    Wanted,
    pairs_among,
    plain,
)
from .delimited import delimited_records
from .files import Origin, TextFile, digest_files, regular_file
from .grid import check_width
from .json_records import json_records
from .lines import ONE_TEXT, is_json, is_table, line_records

#: A path, a pandas or Polars frame, a datasets.Dataset or a list of dictionaries.
Source: TypeAlias = Any
T = TypeVar("T")

_COMPANIONS = "answer", "answers", "prompt", "response", "reply", "context", "title", "subject"
_SECOND_TEXTS = set(map(plain, (*TEXT_NAMES, *sum(PAIR_NAMES, _COMPANIONS))))
_KEPT = Role("column to keep", "--keep")


class Row(NamedTuple):
    line: int
    cells: Mapping[str, Any]  # by role, as the source holds them
    columns: Mapping[str, str]  # the name of each role's column
    kept: Mapping[str, str] | None
    further: Mapping[str, Any]  # the cells of the schema's open-ended columns, by name

    def text(self, role: str) -> str:
        return as_text(self.cells[role], self.columns[role])

    def example(self, **fields: Any) -> Example:
        pair = self.text("pair") if "pair" in self.cells else None
        return Example(self.line, self.text("text"), pair, kept=self.kept, **fields)

    def verbatim(self) -> Example:
        """With the spaces around its texts, which are tokens to a byte-level tokenizer."""
        example = self.example()
        pair = None if example.pair is None else as_written(self.cells["pair"])
        return example._replace(text=as_written(self.cells["text"]), pair=pair)


class Table:
    """A source of rows. `name` stands in messages for one that is in memory."""

    def __init__(self, source: Source, reading: Reading, name: str = "the data") -> None:
        self.reading, self._source = reading, source
        self.columns: dict[str, str] = {}  # by role, once a row has been read
        self.unread: list[str] = []  # the first row's other columns
        self._path, self._contents = None, hashlib.sha256()
        self.origin = Origin(name, "row")
        if sources.is_frame(source):
            return
        if not isinstance(source, str | os.PathLike):
            expected = "a path, a data frame, a datasets.Dataset or a list of dictionaries"
            raise TypeError(f"{name}: got {source!r:.80}, expected {expected}")
        if os.path.isdir(path := Path(source).expanduser()):
            self.origin = sources.LabelFolders(path)
            return
        self._path = regular_file(path)
        if path.suffix.lower() in sources.READERS:
            self.origin = Origin(path, "row")
        else:
            self.origin = TextFile(path, reading.encoding, reading.first_rules)

    @property
    def digest(self) -> str:
        """Of a file's bytes, or else of the cells that have been read."""
        return digest_files([self._path]) if self._path else self._contents.hexdigest()[:32]

    def read(self, schema: Schema, make: Callable[[Row], T]) -> Iterator[T]:
        """What `make` gives for each row, in order. Its ColumnError is reported with the row's line."""
        wanted = Wanted(schema, self.reading)
        known: Sequence[str] | None = None
        for line, names, values in self._records(wanted):
            try:
                if names != known:
                    check_width(self.origin, line, names)
                    positions = self._positions(names, values, wanted, is_first=known is None)
                    keep = self._kept_positions(names, is_first=known is None)
                    others = [i for i in range(len(names)) if i not in positions.values()]
                    further = [i for i in others if schema.open_ended(names[i])]
                    if known is None:
                        self.unread = [names[i] for i in others if not schema.open_ended(names[i])]
                    known = names
                if len(values) < len(names):
                    if lacking := [self.columns[role] for role, i in positions.items() if i >= len(values)]:
                        raise ColumnError(f"the row ends before its {lacking[0]!r} cell")
                    values = [*values, *[None] * (len(names) - len(values))]
                cells = {role: values[i] for role, i in positions.items()}
                kept = (
                    {name: "" if i is None else as_written(values[i]) for name, i in keep} if keep else None
                )
                more = {names[i]: values[i] for i in further} if further else {}
                if not self._path:
                    self._contents.update(as_written([cells, more]).encode())
                made = make(Row(line, cells, self.columns, kept, more))
            except ColumnError as error:
                raise self.origin.error(line, str(error)) from None
            yield made

    def _records(self, wanted: Wanted) -> Iterator[Record]:
        origin = self.origin
        if isinstance(origin, sources.LabelFolders):
            return origin.records(self.reading)
        if not self._path:
            return sources.frame_records(self._source, origin)
        if not isinstance(origin, TextFile):
            return sources.READERS[self._path.suffix.lower()](self._path, origin, wanted)
        if is_json(origin):
            return json_records(origin, wanted)
        if wanted.schema.labelled or self.reading.names_columns or is_table(origin, self.reading):
            return delimited_records(origin, wanted)
        return line_records(origin, self.reading)

    def _positions(
        self, names: Sequence[str], values: Sequence[Any], wanted: Wanted, is_first: bool
    ) -> dict[str, int]:
        """The first row decides the columns. Later ones may have them in another order or letter case."""
        reading = self.reading
        if is_first:
            positions = wanted.locate(names)
            self.columns = {role: names[position] for role, position in positions.items()}
            if "text" in positions and not reading.text and not reading.pair:
                self._doubt_columns(names, values if wanted.schema.labelled else ())
            return positions
        if reading.text is None and not reading.trained and "pair" not in self.columns and pairs_among(names):
            raise ColumnError("this record holds a pair of texts, but the first one does not")
        return {role: TEXT.find(names, name) for role, name in self.columns.items()}

    def _kept_positions(self, names: Sequence[str], is_first: bool) -> list[tuple[str, int | None]]:
        return [
            (name, _KEPT.find(names, name) if is_first or plain(name) in map(plain, names) else None)
            for name in self.reading.keep
        ]

    def _doubt_columns(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Say so where the columns that were chosen may not be those that were meant."""
        reading, source, text = self.reading, self.origin.name, self.columns["text"]
        missing = [each for each in reading.trained if each and plain(each) not in map(plain, names)]
        if missing and names is not ONE_TEXT:
            cause = f"the model was trained on the column {missing[0]!r}, which is not here"
            log.warning(f"{source}: {cause}, so {text!r} is read; --text-column names another")
        if reading.trained or "pair" in self.columns:
            return
        for name, value in itertools.zip_longest(names, values[: len(names)]):
            is_text = plain(name) in _SECOND_TEXTS or (type(value) is str and value.split(None, 4)[4:])
            if is_text and name not in (*self.columns.values(), *reading.keep):
                log.warning(
                    f"{source}: the texts are in {text!r}, and {name!r:.60} is not read. To read both "
                    "as a pair, pass --text-column and --pair-column; --text-column alone settles it"
                )
                return


def read_texts(table: Table, as_vectors: bool = False, schema: Schema = TEXTS) -> Iterator[Example]:
    """The texts or pairs in order. Only blank rows, titles and repeated headers are passed over."""
    doubtful = as_vectors and not table.reading.pair
    spaces = as_vectors or schema.spaces
    for example in table.read(schema._replace(spaces=spaces), Row.verbatim if spaces else Row.example):
        if doubtful and example.pair is not None:
            both, doubtful = f"{table.columns['text']!r} and {table.columns['pair']!r}", False
            advice = "for the vectors of one column, name it with --text-column"
            log.warning(f"{table.origin.name}: {both} are joined into one vector for each row; {advice}")
        yield example


def all_rows(table: Table, schema: Schema, make: Callable[[Row], Example]) -> list[Example]:
    """A table to learn from or to be judged on, which must hold some text."""
    examples = list(table.read(schema, make))
    empty = [example for example in examples if not example.text]
    if len(empty) == len(examples):
        raise InputError(f"{table.origin.name} holds no texts")
    if empty:
        table.origin.warn(empty[0].line, f"kept {counted(len(empty), 'row')} with an empty text")
    if lone := [example for example in examples if example.pair == ""]:
        table.origin.warn(lone[0].line, f"kept {counted(len(lone), 'pair')} with an empty second text")
    return examples
