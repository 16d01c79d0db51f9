"""Examples from CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._core.messages import InputError, counted, log
from .columns import ColumnError, Columns, Example, plain
from .files import TextFile

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are then part of the text
_HEADER_SEARCH_ROWS = 30
_OPEN_QUOTE = re.compile(f'(^|[{_SEPARATORS}]) *"([^"]|"")*$')


class _Header(NamedTuple):
    line: int  # 0 if the user gave the names
    separator: str
    names: list[str]
    above: Sequence[tuple[int, str]] = ()  # the lines before it that are not blank, with their numbers


def reads_as_header(line: str, columns: Columns) -> bool:
    for separator in _SEPARATORS:
        names = _cells(line, separator)
        if len(names) > 1 and columns.recognised(names) and (separator == "\t" or " " not in line):
            return True
    return False


def delimited_examples(file: TextFile, columns: Columns, labelled: bool) -> Iterator[Example]:
    csv.field_size_limit(2**31 - 1)
    header = _find_header(file, columns, labelled)
    try:
        positions = columns.locate(header.names, labelled)
    except ColumnError as error:
        advice = "" if columns.recognised(header.names) else ". If there is no header, pass --header"
        raise file.error(max(header.line, 1), f"{error}{advice}") from None
    _pass_over_titles(file, header, [position for position in positions if position is not None])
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
    separator = header.separator if len(header.names) > 1 else _NO_SEPARATOR
    return header._replace(separator=separator, above=lines[: len(above)])


def _pass_over_titles(file: TextFile, header: _Header, positions: list[int]) -> None:
    """Sorting a file, or joining two, puts rows above its header. They must not be taken for titles."""

    def could_be_row(line: str) -> bool:
        filled, width = list(map(bool, _split(line, header.separator))), len(header.names)
        return len(filled) >= width and sum(filled) >= min(width, 2) and all(filled[i] for i in positions)

    numbers = [*(number for number, _ in header.above), header.line]
    # A first line with a blank one under it is a title, even if it has a comma.
    set_apart = len(numbers) > 1 and numbers[1] > numbers[0] + 1
    if doubtful := [number for number, line in header.above[set_apart:] if could_be_row(line)]:
        raise file.error(
            doubtful[0],
            f"this could be a row of data, but line {header.line} reads as the header; "
            "remove what stands above it, move it to the top, or pass --header if there is none",
        )
    if header.above:
        lines, first = counted(len(header.above), "line"), header.above[0][1].strip()
        log.warning(f"{file.path}: passed over {lines} above the header, starting with {first!r:.80}")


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


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _cells(line: str, separator: str) -> list[str]:
    """Without the empty ones that a spreadsheet leaves at the end."""
    cells = _split(line, separator)
    while len(cells) > 2 and not cells[-1]:
        cells.pop()
    return cells
