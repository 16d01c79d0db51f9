"""Examples from tables and lines of text, as people save them. Every value stays text."""

import re
import unicodedata
from collections.abc import Iterator

from .._core.messages import counted, log
from .columns import Columns, Example
from .delimited import delimited_examples, reads_as_header
from .files import TextFile
from .json_records import json_examples

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")


def read_examples(file: TextFile, columns: Columns, labelled: bool) -> Iterator[Example]:
    """The file's examples in order. Only blank rows, titles and repeated headers are passed over."""
    if _is_json(file):
        examples = json_examples(file, columns, labelled)
    elif labelled or columns != Columns() or is_table(file, columns):
        examples = delimited_examples(file, columns, labelled)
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
    return reads_as_header(first, columns)


def _is_json(file: TextFile) -> bool:
    if file.suffix in (*JSON_SUFFIXES, *DELIMITED_SUFFIXES):
        return file.suffix in JSON_SUFFIXES
    with file.open() as text:
        return re.match(r'\s*(\[\s*)?\{\s*"', text.read(4096)) is not None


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
