"""Records from JSONL and JSON files, in the shapes that programs and pandas write."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .cells import JSON, is_nested
from .columns import ColumnError, Record, Wanted, listed
from .files import MAX_CHARACTERS, TextFile

MAX_DOCUMENT = 2**29  # characters of JSON that is not one record to a line, and so is read whole
# What stands between values. Brackets do too where objects follow, so that each of those has its own line.
_GAP = re.compile(r"[\s,\[\]\ufeff\x1a]*+(?={|\Z)|[\s,\ufeff]*")
_WRAPPERS = "data", "rows", "records", "items", "results", "examples"


def json_records(file: TextFile, wanted: Wanted) -> Iterator[Record]:
    values = _values(file)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and not wanted.reading.first_rules:
        try:
            if (rows := _rows_in(first[0][1], wanted)) is not None:
                file.unit, first = "record", list(enumerate(rows, 1))
        except ColumnError as error:
            raise file.error(first[0][0], str(error)) from None
    names = listed(wanted.reading.header) if wanted.reading.header else None
    for line, value in itertools.chain(first, values):
        if value is None and isinstance(first[0][1], str):
            value = ""
        if type(value) is not type(first[0][1]) or not isinstance(value, dict | list | str):
            raise file.error(line, 'expected an object such as {"text": "..."}')
        if isinstance(value, dict):
            yield line, list(value), list(value.values())
        elif isinstance(value, str):
            yield line, ["text"], [value]
        elif names is None and wanted.recognised(cells := list(map(str, value))):
            names = cells
        elif names is None or len(value) != len(names):
            raise file.error(line, f"a list of {len(value)} values; name each with --header")
        else:
            yield line, names, value


def _rows_in(whole: object, wanted: Wanted) -> list[Any] | None:
    """The rows of a table that is written as one value. None if the value is itself a row."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas' "split"
        if not all(isinstance(row, list) and len(row) == len(whole["columns"]) for row in whole["data"]):
            raise ColumnError("each row of 'data' must have a value for each of 'columns'")
        return [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"]]
    tables = [key for key, rows in whole.items() if isinstance(rows, list) and rows and type(rows[0]) is dict]
    wrapped = [key for key in tables if key in _WRAPPERS]
    if not (found := _text_column(whole, wanted)):
        if len(keys := wrapped or tables) > 1:
            raise ColumnError(f"the rows could be {' or '.join(map(repr, keys))}; save one of them")
        inner = [whole[key] for key in keys or whole]
        if len(inner) == 1 and is_nested(inner[0]):
            return _rows_in(inner[0], wanted) or (inner if inner[0] else [])
        if all(index.isdecimal() and isinstance(text, str) for index, text in whole.items()):  # a Series
            return inner
        by_index = all(isinstance(row, dict) for row in inner)  # pandas' "index"
        return inner if by_index and wanted.recognised([*inner[0]]) > wanted.recognised([*whole]) else None
    role, name = found
    texts = whole[name]
    if isinstance(texts, dict):  # pandas' default: each column maps the index to its values
        series = {name: column for name, column in whole.items() if isinstance(column, dict)}
        return [{name: column.get(index) for name, column in series.items()} for index in texts]
    if isinstance(texts, list) and texts and isinstance(texts[0], dict):
        return texts
    if isinstance(texts, list) and (role == "text" or any(map(is_nested, texts))):  # not one row's words
        columns = {name: column for name, column in whole.items() if isinstance(column, list)}
        if len(set(map(len, columns.values()))) > 1:
            raise ColumnError(f"the columns {', '.join(map(repr, columns))} differ in length")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    # A "message" or a "query" may stand beside the rows. Replies beside a row have its own columns.
    for key, value in whole.items() if name != "text" else ():
        rows = _rows_in(value, wanted) if key in (*_WRAPPERS, *tables) else None
        first = {"text": rows[0]} if rows and type(rows[0]) is str else rows and rows[0]
        within = type(first) is dict and _text_column(first, wanted)
        if within and (key in _WRAPPERS or within != found):
            return rows
    return None


def _text_column(record: dict[str, Any], wanted: Wanted) -> tuple[str, str] | None:
    """Its role and its name, if the record has all the columns of a row."""
    try:
        role, position = next(iter(wanted.locate(list(record)).items()))
    except ColumnError:
        return None
    return role, list(record)[position]


def _values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each value with its line. JSONL streams; from the first line that is no object, all is read at once."""
    with file.open() as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS), ""), 1):
            if (record := _object_in(line)) is not None:
                yield number, record
            elif not line.isspace():
                # In blocks, since one read would take memory for all that it may return.
                blocks = itertools.islice(iter(lambda: text.read(1 << 20), ""), (MAX_DOCUMENT >> 20) + 1)
                yield from _values_in("".join([line, *blocks]), file, number)


def _object_in(line: str) -> Any:
    line = line.strip(" \t,\n\ufeff\x1a")
    try:
        return JSON.decode(line) if line.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def _values_in(text: str, file: TextFile, line: int) -> Iterator[tuple[int, Any]]:
    """The `json` module reads each value, but gives no lines, and stops at a second one or a last comma."""
    if len(text) > MAX_DOCUMENT:
        cause = f"more than {MAX_DOCUMENT:,} characters of JSON"
        raise file.error(line, f"{cause}; write one record on each line")
    start = end = unclosed = 0
    while gap := _GAP.match(text, end):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        unclosed += gap[0].count("[") - gap[0].count("]")
        if start == len(text):
            break
        try:
            value, end = JSON.raw_decode(text, start)
        except RecursionError:
            cause = "this record is nested too deeply; the limit is about 900 levels"
            raise file.error(line, cause) from None
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, at column {error.colno}"
            at = line + text.count("\n", start, error.pos) if text[start] == "[" else line
            raise file.error(at, f"this record is not valid JSON ({cause})") from None
        yield line, value
    if unclosed > 0:
        raise file.error(line, "the file ends before its array does")
