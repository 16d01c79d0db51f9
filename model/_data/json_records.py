"""Records from JSONL and JSON files, in the shapes that programs and pandas write."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .cells import JSON, is_nested
from .columns import ColumnError, Record, Wanted, listed
from .files import TextFile

MAX_DOCUMENT = 2**29  # characters of JSON that is not one record to a line, and so is read whole
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_OBJECTS = re.compile(r"\[\s*[{\]]")  # an array of them, as each page of a download is
_WRAPPERS = "data", "rows", "records", "items", "results", "examples"


def json_records(file: TextFile, wanted: Wanted) -> Iterator[Record]:
    values = _values(file)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(first[0][1], dict) and not wanted.reading.first_rules:
        try:
            if (rows := _rows_in(first[0][1], wanted)) is not None:
                file.unit, first = "record", list(enumerate(rows, 1))
        except ColumnError as error:
            raise file.error(first[0][0], str(error)) from None
    names = listed(wanted.reading.header) if wanted.reading.header else None
    for line, value in itertools.chain(first, values):
        if type(value) is not type(first[0][1]) or not isinstance(value, dict | list | str):
            raise file.error(line, 'expected an object such as {"text": "..."}')
        if isinstance(value, dict):
            yield Record(line, list(value), list(value.values()))
        elif isinstance(value, str):
            yield Record(line, ["text"], [value])
        elif names is None and wanted.recognised(cells := list(map(str, value))):
            names = cells
        elif names is None or len(value) != len(names):
            raise file.error(line, f"a list of {len(value)} values; name each with --header")
        else:
            yield Record(line, names, value)


def _rows_in(whole: dict[str, Any], wanted: Wanted) -> list[Any] | None:
    """The rows of a table that is written as one object. None if the object is itself a row."""
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas' "split"
        if not all(isinstance(row, list) and len(row) == len(whole["columns"]) for row in whole["data"]):
            raise ColumnError("each row of 'data' must have a value for each of 'columns'")
        return [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"]]
    tables = [
        key for key, rows in whole.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    ]
    try:
        role, position = next(iter(wanted.locate(list(whole)).items()))
    except ColumnError:
        if len(tables) > 1 and len(tables := [key for key in tables if key in _WRAPPERS] or tables) > 1:
            raise ColumnError(
                f"the rows could be {' or '.join(map(repr, tables))}; save one of them"
            ) from None
        if tables:
            return list(whole[tables[0]])
        if len(whole) == 1 and isinstance(inner := next(iter(whole.values())), list | dict):
            return inner if isinstance(inner, list) else _rows_in(inner, wanted) or [inner]
        if whole and all(isinstance(row, dict) for row in whole.values()):
            by_index = wanted.recognised(list(next(iter(whole.values())))) > wanted.recognised(list(whole))
            return list(whole.values()) if by_index else None
        return None
    texts = list(whole.values())[position]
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
    return next((whole[key] for key in tables if key in _WRAPPERS), None)


def _values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each value with its line. JSONL streams; from the first line that is no object, all is read at once."""
    for number, line in enumerate(file.lines() if file.start().lstrip()[:1] == "{" else ["["], 1):
        if line.isspace():
            continue
        try:
            value = JSON.decode(line.strip(",\n\ufeff\x1a"))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            yield from _spread_values(file, number)
            return
        yield number, value


def _spread_values(file: TextFile, line: int) -> Iterator[tuple[int, Any]]:
    """The values from `line` on, and in place of an array its items, each with the line where it starts."""
    with file.open() as lines:
        for _ in range(line - 1):
            lines.readline()
        text = "".join(itertools.islice(iter(lambda: lines.read(1 << 20), ""), (MAX_DOCUMENT >> 20) + 1))
    at, counted, arrays, depth = 0, 0, 0, 0
    while (at := _GAP.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if len(text) > MAX_DOCUMENT:
            raise file.error(
                line, f"more than {MAX_DOCUMENT:,} characters of JSON; write one record on each line"
            )
        if _OBJECTS.match(text, at) or text[at] == ("]" if depth else "["):
            step = 1 if text[at] == "[" else -1
            at, arrays, depth = at + 1, arrays + (depth == 0), depth + step
            continue
        try:
            value, at = JSON.raw_decode(text, at)
        except RecursionError:
            raise file.error(
                line, "this record is nested too deeply; the limit is about 900 levels"
            ) from None
        except json.JSONDecodeError as error:
            raise file.error(
                line, f"this record is not valid JSON ({error.msg}, at column {error.colno})"
            ) from None
        if arrays > 1 and not isinstance(value, dict):  # each array may be meant as one row
            raise file.error(line, 'expected an object such as {"text": "..."}')
        yield line, value
    if depth:
        raise file.error(line + text.count("\n", counted), "the file ends before its array does")
