"""Files of one text to a line, and how they are told from tables."""

import re
from collections.abc import Iterable, Iterator

from .._core.messages import counted, log
from .columns import TEXT, TEXTS, Reading, Record, Wanted
from .delimited import header_in, marks, split
from .files import Origin, TextFile
from .grid import HEAD_ROWS

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")
ONE_TEXT = ("text",)  # the columns of a file of lines
_R_FIRST_ROW = '"1" "'
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def is_json(file: TextFile) -> bool:
    if file.suffix in (*JSON_SUFFIXES, *DELIMITED_SUFFIXES):
        return file.suffix in JSON_SUFFIXES
    return JSON_START.match(file.start()) is not None


def is_table(file: TextFile, reading: Reading) -> bool:
    """By its name, or else by its first line: Excel's "Unicode Text" is a TSV file named .txt."""
    if file.suffix in DELIMITED_SUFFIXES or is_json(file):
        return True
    first = file.start().lstrip("\n").partition("\n")[0]
    # With a space in it, a line that has a comma is more often a sentence.
    return header_in(first, Wanted(TEXTS, reading), "\t" if " " in first else ",\t;|") is not None


def doubt_lines(origin: Origin, first: Iterable[str], reading: Reading, remedy: str = "") -> None:
    """Warn if the `first` lines of what is read as one text to a line look like a table's."""
    lines = [(number, line[:4096].strip()) for number, line in enumerate(first, 1) if line.strip()]
    wanted = Wanted(TEXTS, reading)
    for index, (number, line) in enumerate(lines[:5]):
        separator, names = header_in(line, wanted) or ("\x1f", [line])
        below = [len(split(text, separator)) >= len(names) for _, text in lines[index + 1 :]]
        is_header = len(names) > 1 and 2 * sum(below) > len(below) and all(n.count(" ") < 3 for n in names)
        starts_table = TEXT.is_among([line]) or JSON_START.match(line)
        if index == 0 and (line == "[" or line.startswith('["')):
            starts_table, remedy = True, "name the file .json"
        if index == 0 and re.match(r"\[?{'[^']*': ", line):  # as Python prints a dictionary
            starts_table, remedy = True, "save it as JSON"
        if is_header or (index == 0 and starts_table) or (index == 1 and line.startswith(_R_FIRST_ROW)):
            name = next((each for each in names if TEXT.is_among([each])), "NAME")
            advice = f"to read one column, {remedy or f'pass --text-column {name!r}'}"
            origin.warn(number, f"this looks like part of a table, but each line is read as a text; {advice}")
            return
    whole = lines[: max(len(lines) - 1, 2)]  # the last may be cut
    for separator in "\t,;|" if len(lines) > 1 and not remedy else "":
        widths = {len(split(line, separator)) for _, line in whole}
        if len(widths) == 1 < min(widths) <= marks(lines[0][1], separator) + 1:
            cause = f"the lines have cells between {separator!r}, but each is read as one text"
            origin.warn(lines[0][0], f"{cause}; if it is a table, pass --text-column or --header")
            return


def line_records(file: TextFile, reading: Reading) -> Iterator[Record]:
    doubt_lines(file, file.start().split("\n")[:HEAD_ROWS], reading)
    blank, last = 0, 0
    for number, line in enumerate(file.lines(), 1):
        if line and not line.isspace():
            blank += number - last - 1
            last = number
            yield number, ONE_TEXT, [line.removesuffix("\n")]
    if blank:
        log.warning(f"{file.path}: passed over {counted(blank, 'blank line')}")
