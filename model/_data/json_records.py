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
# The brackets and commas around objects, up to a first name or the end. The usual "}, {" is left alone.
# None of it lies in a string: the quote would end that, and one of ,:]} would come next.
_JOINT = re.compile(r'(?:\A|}(?!,[ \n]*{))[][,\s\ufeff\x1a]*+(?:{(?=\s*"\s*[^],:}\s])|\Z)')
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
        keys = wrapped or tables or [key for key in (*_WRAPPERS, "values") if is_nested(whole.get(key))]
        if len(keys) > 1:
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
    """Each value with its line. JSONL streams; from the first line that is no value, all is read at once."""
    with file.open() as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS), ""), 1):
            try:
                values = _unpacked(JSON.decode(line.strip(" \t,\n\ufeff\x1a") or "[]"))
            except (ValueError, RecursionError):
                # In blocks, since one read would take memory for all that it may return.
                blocks = itertools.islice(iter(lambda: text.read(1 << 20), ""), (MAX_DOCUMENT >> 20) + 1)
                yield from _document("".join([line, *blocks]), file, number)
            else:
                yield from zip(itertools.repeat(number), values)


def _document(text: str, file: TextFile, line: int) -> Iterator[tuple[int, Any]]:
    """The values of JSON that starts on `line` and spreads over others."""
    if len(text) > MAX_DOCUMENT:
        cause = f"no whole record, and the limit for other JSON is {MAX_DOCUMENT:,} characters"
        raise file.error(line, f"{cause}; write one record on each line")
    try:
        whole = JSON.decode(f"[{_JOINT.sub(_with_commas, text)}]")
        values = [each for value in whole for each in _unpacked(value)]
    except RecursionError:
        raise file.error(line, "this record is nested too deeply; the limit is about 900 levels") from None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and not text.startswith("["):  # an array's last lines, as `tail` gives
            return _document(f"[{text}", file, line)
        at, found = line + error.lineno - 1, error.doc[error.pos : -1][:20]
        cause = f"this record is not valid JSON ({error.msg}: {found!r}, on line {at})"
        at = line if text.startswith('{"') else at  # a line of JSONL that is cut short fails on a later one
        raise file.error(at, cause if found else "the file ends before its array or record does") from None
    # The module gives no positions, but an object starts at the first brace that those before it do not hold.
    lines = list(itertools.accumulate((piece.count("\n") for piece in text.split("{")), initial=line))
    braces = itertools.accumulate((str(value).count("{") for value in values[:-1]), initial=1)
    return zip((lines[min(brace, len(lines) - 1)] for brace in braces), values, strict=False)


def _with_commas(joint: re.Match[str]) -> str:
    """Commas as JSON wants them. jq and joined files leave them out, and people type one too many."""
    return re.sub(r"(?<=[]}])(?=\n*[{[])", ",", re.sub(r"[^][{}\n]", "", joint[0]))


def _unpacked(value: Any) -> list[Any]:
    """The objects of an array, or of an array of pages. Any other value stands for itself."""
    if type(value) is not list:
        return [value]
    inner = [each for item in value for each in _unpacked(item)]
    return inner if not inner or type(inner[0]) is dict else [value]
