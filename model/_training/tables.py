"""Examples from CSV, TSV, JSONL and JSON files as people save them. Every value stays text."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from .columns import ColumnError, Columns, pairs_among, plain
from .files import TextFile
from .messages import InputError, counted, log

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are then part of the text
_HEADER_SEARCH_ROWS = 30
_OPEN_QUOTE = re.compile(f'(^|[{_SEPARATORS}]) *"([^"]|"")*$')


class Example(NamedTuple):
    line: int  # where it starts in its file
    text: str
    pair: str | None = None
    label: str | None = None


def read_examples(file: TextFile, columns: Columns, labelled: bool) -> Iterator[Example]:
    """The file's examples in order. Only blank rows, titles and repeated headers are passed over."""
    if _is_json(file):
        examples = _json_examples(file, columns, labelled)
    elif labelled or columns != Columns() or is_table(file, columns):
        examples = _delimited_examples(file, columns, labelled)
    else:
        examples = _line_examples(file)
    for example in examples:
        if labelled:
            if not example.label:
                raise file.error(example.line, "the label is empty; give one or remove the row")
            example = example._replace(label=unicodedata.normalize("NFC", example.label))
        yield example


def is_table(file: TextFile, columns: Columns) -> bool:
    """By its name, or else by its first line: Excel's "Unicode Text" is a TSV file named .txt."""
    if file.suffix in DELIMITED_SUFFIXES or _is_json(file):
        return True
    with file.open() as text:
        first = text.read(4096).lstrip("\n").partition("\n")[0]
    for separator in _SEPARATORS:
        names = _cells(first, separator)
        if len(names) > 1 and columns.recognised(names) and (separator == "\t" or " " not in first):
            return True
    return False


def _line_examples(file: TextFile) -> Iterator[Example]:
    blank, last = 0, 0
    with file.open() as lines:
        for number, line in enumerate(lines, 1):
            if text := line.strip():
                blank += number - last - 1
                last = number
                yield Example(number, text)
    if blank:
        log.warning(f"{file.path}: passed over {counted(blank, 'blank line')}")


# CSV and TSV


class _Header(NamedTuple):
    line: int  # 0 if the user gave the names
    separator: str
    names: list[str]


def _delimited_examples(file: TextFile, columns: Columns, labelled: bool) -> Iterator[Example]:
    csv.field_size_limit(2**31 - 1)
    header = _find_header(file, columns, labelled)
    try:
        positions = columns.locate(header.names, labelled)
    except ColumnError as error:
        advice = "" if columns.recognised(header.names) else ". If there is no header, pass --header"
        raise file.error(max(header.line, 1), f"{error}{advice}") from None
    quoted = header.separator != "\t" or _quotes_are_syntax(file, header)
    width, keys = len(header.names), [plain(name) for name in header.names]
    blank = gap = 0
    for line, cells in _rows(file, header, quoted):
        if not cells:
            gap += 1
            continue
        blank, gap = blank + gap, 0
        if any(cells[width:]):
            cause = f"{len(cells)} cells under a header of {width}"
            raise file.error(line, f"{cause}; put quotes around a text that holds {header.separator!r}")
        like_header = width > 1 and len(cells[0]) < 100 and plain(cells[0]) == keys[0]
        if like_header and list(map(plain, cells[:width])) == keys:
            log.warning(f"{file.path}, line {line}: passed over a repeat of the header")
            continue
        for position in positions:
            if position is not None and position >= len(cells):
                raise file.error(line, f"the row ends before its {header.names[position]!r} cell")
        text, pair, label = (None if position is None else cells[position] for position in positions)
        yield Example(line, text or "", pair, label)
    if blank and not labelled:  # results no longer line up with the file's rows
        log.warning(f"{file.path}: passed over {counted(blank, 'blank row')}")


def _rows(file: TextFile, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header, each with the line on which it starts. A blank one has no cells."""
    with file.open() as lines:
        reader = csv.reader(
            # Files that were joined end to end have byte-order marks inside.
            (line.removeprefix("\ufeff") for line in itertools.islice(lines, header.line, None)),
            delimiter=header.separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        line = header.line + 1
        try:
            for row in reader:
                cells = [cell.strip(" \t\n\xa0\x1a") for cell in row]
                empty_text = row == [""] and len(header.names) == 1  # written as ""
                yield line, cells if any(cells) or empty_text else []
                line = header.line + reader.line_num + 1
        except csv.Error:
            cause = 'a quoted cell does not end properly; write a quote inside a cell as ""'
            raise file.error(line, cause) from None


def _quotes_are_syntax(file: TextFile, header: _Header) -> bool:
    """Spreadsheets quote cells in TSV files; most other programs leave quotes as part of the text."""
    width = len(header.names)
    if any(0 < len(cells) < width or any(cells[width:]) for _, cells in _rows(file, header, quoted=False)):
        return True
    try:
        # Every line is a whole row, so a quote that joins lines or cells is a stray one.
        rows = _rows(file, header, quoted=True)
        return not any("\n" in cell or "\t" in cell for _, cells in rows for cell in cells)
    except InputError:
        return False


def _find_header(file: TextFile, columns: Columns, labelled: bool) -> _Header:
    """The first line that reads as a header, under the separator that suits it best."""
    with file.open() as text:
        filled = ((number, line) for number, line in enumerate(text, 1) if line.strip(f" \n{_SEPARATORS}"))
        lines = list(itertools.islice(filled, _HEADER_SEARCH_ROWS))
    separators = "\t,;|" if file.suffix == ".tsv" else _SEPARATORS
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0][1], re.IGNORECASE)):  # Excel's
        separators, lines = hint[1], lines[1:]
    if not lines:
        raise InputError(f"{file.path} is empty")
    if columns.header:
        names = [name.strip() for name in columns.header.split(",")]
        separator = max(separators, key=lambda s: sum(len(_cells(x, s)) == len(names) for _, x in lines))
        return _Header(lines[0][0] - 1, separator if len(names) > 1 else _NO_SEPARATOR, names)

    lines = _with_line_breaks_joined(lines)

    def rank(header: _Header) -> tuple[int, int]:
        return columns.recognised(header.names), len(header.names)

    readings = [max((_Header(n, s, _cells(line, s)) for s in separators), key=rank) for n, line in lines]
    header = next((reading for reading in readings if rank(reading)[0]), readings[0])
    wanted = plain(columns.text or "text")
    if sum(map(bool, header.names)) == 1 and (labelled or wanted not in map(plain, header.names)):
        # Perhaps only a title, such as "Review".
        wider = (r for r in readings if len(r.names) > 1)
        header = next((r for r in wider if rank(r)[0] > 1 or wanted in map(plain, r.names)), header)
    above = readings[: readings.index(header)]
    if rank(header)[0] == 1 and any(len(other.names) == len(header.names) > 1 for other in above):
        return readings[0]  # a row of data that happens to hold such a word
    if above:
        log.warning(f"{file.path}: passed over {counted(len(above), 'line')} above the header")
    return header if len(header.names) > 1 else header._replace(separator=_NO_SEPARATOR)


def _with_line_breaks_joined(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """A name in a header may hold a line break too. A joined row takes the number of its last line."""
    rows, start = [], 0
    while start < len(lines):
        end = start + 1
        if _OPEN_QUOTE.search(lines[start][1]):
            quotes = itertools.accumulate(line.count('"') for _, line in lines[start : start + 5])
            end = start + next((n for n, count in enumerate(quotes, 1) if count % 2 == 0), 1)
        rows.append((lines[end - 1][0], " ".join(line.rstrip("\n") for _, line in lines[start:end])))
        start = end
    return rows


def _cells(line: str, separator: str) -> list[str]:
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    while len(cells) > 2 and not cells[-1]:
        cells.pop()
    return cells


# JSON

# Numbers keep their spelling, so that the labels 1.10 and 1.1 stay apart.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff\x1a]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _is_json(file: TextFile) -> bool:
    if file.suffix in (*JSON_SUFFIXES, *DELIMITED_SUFFIXES):
        return file.suffix in JSON_SUFFIXES
    with file.open() as text:
        return re.match(r'\s*(\[\s*)?\{\s*"', text.read(4096)) is not None


def _json_examples(file: TextFile, columns: Columns, labelled: bool) -> Iterator[Example]:
    keys: list[str | None] = []
    seen: set[str] = set()
    guessed = columns.text is None and not columns.trained
    for line, record in _json_records(file):
        if not isinstance(record, dict):
            raise file.error(line, 'expected an object such as {"text": "..."}')
        try:
            if not keys:
                names = list(record)
                keys = [None if i is None else names[i] for i in columns.locate(names, labelled)]
            elif guessed and keys[1] is None and not seen.issuperset(record) and pairs_among(list(record)):
                raise ColumnError("this record holds a pair of texts, but the first one does not")
            seen.update(record)
            text, pair, label = (None if key is None else _json_value(record, key) for key in keys)
        except ColumnError as error:
            raise file.error(line, str(error)) from None
        yield Example(line, text or "", pair, label)


def _json_value(record: dict[str, Any], key: str) -> str:
    if key not in record:
        key = list(record)[Columns(text=key).locate(list(record), labelled=False)[0]]
    value = record[key]
    if isinstance(value, list | dict):
        raise ColumnError(f"{key!r} holds several values, expected one text or number")
    if isinstance(value, bool):
        return str(value).lower()
    # Half of an escaped emoji is common in text that was cut to length.
    return _SURROGATE.sub("\ufffd", value or "").strip()


def _json_records(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each value, whether they stand one to a line, spread over lines or in one array."""
    with file.open() as text:
        buffer, at, line, ended, open_arrays = "", 0, 1, False, 0
        while True:
            gap = _BETWEEN_RECORDS.match(buffer, at)
            assert gap
            line, at = line + gap[0].count("\n"), gap.end()
            open_arrays += gap[0].count("[") - gap[0].count("]")
            try:
                record, end = _DECODER.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if ended and at == len(buffer):
                    if open_arrays > 0:
                        raise file.error(line, "the file ends before its array does") from None
                    return
                if ended or not cut_short:
                    raise file.error(line, f"this record is not valid JSON ({error.msg})") from None
                more = text.read(max(1 << 16, len(buffer) - at))
                buffer, at, ended = buffer[at:] + more, 0, not more
                continue
            yield line, record
            line, at = line + buffer.count("\n", at, end), end
