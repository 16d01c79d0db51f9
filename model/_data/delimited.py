"""Records from CSV and TSV files: which separator they have, and what their quotes mean."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from .._core.messages import InputError
from .columns import MAX_COLUMNS, Record, Wanted, listed
from .files import MAX_CHARACTERS, TOO_LONG, TextFile
from .grid import HEAD_ROWS, Cells, Header, check_width, find_header, grid_records, trimmed

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are then part of the text
_NAME_LINES = 5  # that a name in a header may span
_R_HEADER = re.compile(r'"[^",;|\t]+"( "[^",;|\t]+")++\n?')  # as R's write.table has it
_Lines: TypeAlias = Sequence[tuple[int, str]]
_Rows: TypeAlias = Iterator[Cells]


def delimited_records(file: TextFile, wanted: Wanted) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = first_lines(file, HEAD_ROWS)
    separators = "\t,;|" if file.suffix == ".tsv" else _SEPARATORS
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0][1], re.IGNORECASE)):  # Excel's
        separators, lines = hint[1], lines[1:]
    elif lines and (_R_HEADER.fullmatch(lines[0][1]) or lines[-1][1].startswith(f'"{len(lines) - 1}" "')):
        separators = " "
    elif lines and wanted.reading.header:
        separators = _best_separator(file, lines, separators, wanted)
    joined = lines if wanted.reading.header else list(_joined(lines, separators))
    heads = {each: [(number, split(text, each)) for number, text in joined] for each in separators}
    header = find_header(file, heads, wanted)
    if numbered := not wanted.reading.header and _has_row_names(lines, header):
        header = header._replace(names=["", *header.names])
    separator = header.separator if len(header.names) > 1 else _NO_SEPARATOR

    def rows(quoted: bool) -> _Rows:
        texts = _doubting_spaces(file, header, wanted) if separator in ",;" else file.lines()
        if numbered or separator == " ":  # R's way to write a quote
            texts = (text.replace('\\"', '""') for text in texts)
        return _rows(file, texts, header, quoted, wanted.schema.spaces)

    quoted = separator != "\t" or _quotes_are_syntax(file, rows, len(header.names), wanted)
    spaced = f"{separator} " in dict(lines).get(header.line, "")
    warned = False
    for line, names, cells in grid_records(file, header, rows(quoted), wanted):
        if not warned and (warned := _holds_rows(cells, separator, spaced)):
            note = "a quoted cell starts here whose lines look like rows; they are read as one text"
            advice = 'If its quote is part of a text, put the text in quotes and write that one as ""'
            file.warn(line, f"{note}. {advice}")
        yield line, names, cells


def first_lines(file: TextFile, count: int) -> _Lines:
    """Of those that hold more than separators, each with its number."""
    filled = ((n, line) for n, line in enumerate(file.lines(), 1) if line.strip(f" \n{_SEPARATORS}"))
    return [(number, line[: 1 << 20]) for number, line in itertools.islice(filled, count)]


def header_in(line: str, wanted: Wanted, separators: str = _SEPARATORS) -> tuple[str, list[str]] | None:
    """The separator and the names, if a line could be the header of several columns."""
    for separator in " " if _R_HEADER.fullmatch(line) and not wanted.reading.first_rules else separators:
        names = trimmed(split(line, separator))
        if len(names) > 1 and wanted.recognised(names):
            return separator, names
    return None


def split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _rows(file: TextFile, lines: Iterator[str], header: Header, quoted: bool, spaces: bool) -> _Rows:
    """The rows under a header, each with the line on which it starts. A blank one has no cells."""
    reader = csv.reader(
        itertools.islice(lines, header.line, None),
        delimiter=header.separator if len(header.names) > 1 else _NO_SEPARATOR,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = header.line + 1
    try:
        for row in reader:
            check_width(file, line, row)
            cells = [cell.strip(" \t\n\xa0\x1a") for cell in row]
            if spaces:
                cells = [cell and whole.rstrip("\x1a") for cell, whole in zip(cells, row, strict=True)]
            is_blank = not any(cells) and (row != [""] or len(header.names) > 1)  # "" alone is an empty text
            yield line, [] if is_blank else cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = 'a quoted cell does not end properly; write a quote inside a cell as ""'
        raise file.error(line, TOO_LONG if "limit" in str(error) else cause) from None


def _joined(lines: _Lines, separators: str) -> Iterator[tuple[int, str]]:
    """A name in a header may hold a line break too. A joined row takes the number of its last line."""
    while lines:
        texts, span = [line for _, line in lines[:_NAME_LINES]], 1
        for separator in separators:
            reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
            with contextlib.suppress(csv.Error):  # a title may have a quote that no cell's end closes
                next(reader)
                span = max(span, reader.line_num)
        yield lines[span - 1][0], " ".join(line.rstrip("\n") for line in texts[:span])
        lines = lines[span:]


def marks(text: str, separator: str) -> int:
    """How often `separator` stands as it would between cells, and not as in a sentence or a number."""
    in_prose = 0 if separator == "\t" else text.count(f"{separator} ") + text.endswith(separator)
    in_numbers = len(re.findall(r"(?<![^\s;|])[-$€£]?\d+,\d+(?![^\s;|.])", text)) if separator == "," else 0
    return text.count(separator) - in_prose - in_numbers


def _best_separator(file: TextFile, lines: _Lines, separators: str, wanted: Wanted) -> str:
    """For a file with no header: the one that gives most lines as many cells as --header has names."""
    width, corrects = len(listed(wanted.reading.header or "")), not wanted.reading.first_rules

    def rank(separator: str) -> tuple[int, int]:
        # A tab is no part of prose, so a line with one too many is a faulty row of that kind.
        most = MAX_COLUMNS if separator == "\t" and corrects else width
        fitting = [line for _, line in lines if width <= len(trimmed(split(line, separator))) <= most]
        return len(fitting), sum(marks(line, separator) >= width - 1 for line in fitting if corrects)

    if file.suffix != ".csv" and corrects:
        separators = "\t,;|"
    best, second = sorted(separators, key=rank, reverse=True)[:2]
    if width > 1 and best != "\t" and rank(best) == rank(second) > (0, 0):
        advice = f"if that is wrong, put sep={second} on a line above it"
        file.warn(lines[0][0], f"split at {best!r}, though {second!r} fits --header as well; {advice}")
    return best


def _has_row_names(lines: _Lines, header: Header) -> bool:
    """R starts each row with a name of its own, and gives that column no name in the header."""
    starts = [text[0] for number, text in lines if number >= header.line][:2]
    # Narrower ones are the later lines of a text.
    rows = [cells for _, cells in header.below if len(cells) >= len(header.names)]
    wider = [cells[0] for cells in rows if len(cells) > len(header.names) and cells[-1]]
    if not wider or len(set(wider)) < len(wider):
        return False
    if starts == ['"', '"']:
        return len(rows[0]) > len(header.names) and 2 * len(wider) > len(rows)
    return len(header.names) > 1 and wider == [str(number) for number in range(1, len(rows) + 1)]


def _quotes_are_syntax(file: TextFile, rows: Callable[[bool], _Rows], width: int, wanted: Wanted) -> bool:
    """Spreadsheets quote cells in TSV files; most other programs leave quotes as part of the text."""
    if any(0 < len(cells) < width or any(cells[width:]) for _, cells in rows(False)):
        return True
    joined = None  # the first cell that takes in other cells
    try:
        for line, cells in rows(True):
            if 0 < len(cells) < width or any(cells[width:]):
                return False
            for column, cell in enumerate(cells):
                if "\n" in cell or "\t" in cell:
                    joined = joined or (line, column, cell.count("\n"), '"' in cell)
    except InputError:
        return False
    if joined is None or wanted.reading.first_rules:
        return joined is None
    # Both readings give whole rows. The quotes are stray if what they would take in is like its column.
    line, column, breaks, has_doubled_quotes = joined
    if has_doubled_quotes or not breaks:  # only a program that quotes cells writes those, or a tab in one
        return True
    later = (_kinds(cells) for number, cells in rows(False) if number >= line)
    first, *middle, last = itertools.islice(later, breaks + 1)
    taken = {*first[column + 1 :], *itertools.chain(*middle), *last[:column]}
    seen = Counter(kind for _, cells in rows(False) for kind in _kinds(cells) if kind in taken)
    if stray := max(seen.values(), default=0) > 1:
        file.warn(line, "the quote that opens here is read as part of its text, since each line is a row")
    return not stray


def _kinds(cells: Sequence[str]) -> list[tuple[int, str]]:
    """Each cell with its column. Codes and numbers, such as card_lost or A17, count as alike."""
    return [(i, "0" if re.fullmatch(r"\S*[\d_]\S*", cell[:40]) else cell) for i, cell in enumerate(cells)]


def _doubting_spaces(file: TextFile, header: Header, wanted: Wanted) -> Iterator[str]:
    """The file's lines. A row without its last cell has room for a text's comma, which a space betrays."""
    separator, width, found = header.separator, len(header.names), wanted.locate(header.names)
    after = [found[role] + 1 for role in ("text", "pair") if role in found]
    first = balance = 0  # of the separators with a space after them, against those without
    lines, spaced = file.lines(), f"{separator} "
    for number, line in enumerate(lines, 1):
        yield line
        if number < header.line:
            continue
        if '"' in line or width - 1 in found.values():  # its writer quotes what needs it, or no cell is spare
            yield from lines
            return
        balance += 2 * line.count(spaced) - line.count(separator)
        if not first and spaced in line and len(cells := line.split(separator)) >= width:
            first = number if any(re.match(r" +\S", cells[i]) for i in after) else 0
    if first and balance < 0:
        note = f"a text ends at a {separator!r} with a space after it, unlike the others"
        file.warn(first, f"{note}; if that is part of the text, put the text in quotes")


def _holds_rows(cells: Sequence[str], separator: str, spaced: bool) -> bool:
    """Whether a cell's lines have the separators that rows would, as when a stray quote has joined them."""
    if separator == _NO_SEPARATOR:  # any line could be a row, so the only sign is a mark for inches
        return any(
            "\n" in cell.strip() and re.search(r"(?<![\w.,])\d\d?(\.\d)?\Z", cell[-6:]) for cell in cells
        )
    for column, cell in enumerate(cells):
        if "\n" in cell and separator in cell and separator != " ":
            lines, after = [line for line in cell.split("\n") if line], len(cells) - 1 - column
            needs = [after, *[len(cells) - 1] * (len(lines) - 2), column]
            rows = [(line, need) for line, need in zip(lines, needs, strict=False) if need]
            if all(line.count(separator) >= need for line, need in rows):
                # Those that could be prose count if what they set apart recurs, as labels do.
                ends = [line.split(separator)[-bool(after)].strip() for line, _ in rows]
                recurs = cells[-bool(after)] in ends or (all(ends) and len(set(ends)) < len(ends))
                if spaced or recurs or 2 * sum(marks(line, separator) >= n for line, n in rows) > len(rows):
                    return True
    return False
