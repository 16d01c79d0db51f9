"""Records from JSONL and JSON files, in the shapes that programs and pandas write."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from .cells import JSON, is_nested
from .columns import ColumnError, Record, Wanted, listed, plain
from .files import MAX_CHARACTERS, Origin, TextFile
from .grid import HEAD_ROWS, Header, doubt_header
from .lines import JSON_START

MAX_DOCUMENT = 2**29  # characters of JSON that is not one record to a line, and so is read whole
# The brackets and commas around objects, up to a first name or the end. The usual "}, {" is left alone.
# None of it lies in a string: the quote would end that, and one of ,:]} would come next, but not :id".
_JOINT = re.compile(r'(?:\A|}(?!,[ \t\n]*{))[][,\s\ufeff\x1a]*+(?:{(?=\s*"(?:\s*[^],:}\s]|:\w+"))|\Z)')
_WRAPPERS = "data", "rows", "records", "items", "results", "examples"
_REMARKS = "message", "description", "query", "comment"  # names of texts, but also of what is said of a table
_Value: TypeAlias = tuple[int, Any]  # with its line


def json_records(file: TextFile, wanted: Wanted) -> Iterator[Record]:
    values = _values(file)
    if not wanted.reading.first_rules:
        values = _unwrapped(values, file, wanted)
    head = list(itertools.islice(values, HEAD_ROWS))
    kind, values = type(head[0][1]) if head else dict, itertools.chain(head, values)
    names = listed(wanted.reading.header) if wanted.reading.header else None
    if kind is list and names is None and wanted.recognised(cells := list(map(str, head[0][1]))):
        names, below = cells, [(line, list(map(str, row))) for line, row in head[1:] if type(row) is list]
        header = Header(next(values)[0], "", names, [], below, len(names))
        with contextlib.suppress(ColumnError):  # the first row reports it
            doubt_header(file, header, next(iter(wanted.locate(names).values())), wanted)
    if kind is str and JSON_START.match(head[0][1]):
        file.warn(head[0][0], "this quoted JSON is read as a text; if it holds rows, encode it only once")
    for line, value in values:
        if kind is str and isinstance(value, str | None):
            yield line, ["text"], [value]
        elif type(value) is not kind or not is_nested(value):
            raise file.error(line, 'expected an object such as {"text": "..."}')
        elif isinstance(value, dict):
            yield line, list(value), list(value.values())
        elif names is None or len(value) != len(names):
            raise file.error(line, f"a list of {len(value)} values; name each with --header")
        elif value == names:
            file.warn(line, "passed over a repeat of the header")
        else:
            yield line, names, value


def _unwrapped(values: Iterator[_Value], file: TextFile, wanted: Wanted) -> Iterator[_Value]:
    """The rows, where one value holds them all or each is a page of them. Such rows are counted from 1."""
    head = list(itertools.islice(values, HEAD_ROWS))
    if len(head) == 1:
        line, whole = head[0]
        is_flat = type(whole) is list and not any(map(is_nested, whole))
        is_row = is_flat and "," in (wanted.reading.header or "")
        try:
            if not is_row and (rows := _rows_in(whole, wanted)) is not None:
                values, file.unit = enumerate(rows, 1), "record"
                head = list(itertools.islice(values, HEAD_ROWS))
        except ColumnError as error:
            raise file.error(line, str(error)) from None
    values = itertools.chain(head, values)
    if key := _key_of_pages(head, file, wanted):
        values, file.unit = enumerate(_paged(values, key, Origin(file.name, file.unit), wanted), 1), "record"
    return values


def _key_of_pages(head: Sequence[_Value], file: TextFile, wanted: Wanted) -> str | None:
    """Where the rows are, if the values are pages. A page may have a "message", and a row its replies."""
    records = [(line, value) for line, value in head if type(value) is dict]
    for line, record in records:
        if (own := _text_column(record, wanted)[1]) == "text":
            return None
        is_remark = plain(own) in _REMARKS and all(each.get(own) == record[own] for _, each in records)
        for key, row in _first_rows(record, wanted, of_texts=is_remark or wanted.reading.text == "text"):
            inner = _text_column(row, wanted)[1]
            if not own and inner and (key in _WRAPPERS or wanted.reading.text):
                return key
            if own and ((inner or is_remark) if key in _WRAPPERS else inner not in ("", own)):
                paged = is_remark and inner
                if plain(own) not in wanted.given and (len(head) > 1 or not paged):
                    both = f"the texts could be {own!r} or in the rows of {key!r}"
                    file.warn(line, f"{both}, and {key if paged else own!r} is read; --text-column chooses")
                return key if paged else None
    return None


def _first_rows(record: dict[str, Any], wanted: Wanted, of_texts: bool) -> Iterator[tuple[str, Any]]:
    """The key and the first row of each table in a record. A wrapper's list `of_texts` may count as one."""
    for key, value in record.items():
        wraps = key in _WRAPPERS or (type(value) is dict and not value.keys().isdisjoint(_WRAPPERS))
        if (wraps or type(value) is list) and (rows := _rows_under(value, wanted)):
            if type(rows[0]) is dict:
                yield key, rows[0]
            elif of_texts and wraps:
                yield key, {"text": rows[0]} if type(rows[0]) is str else {}


def _paged(pages: Iterator[_Value], key: str, origin: Origin, wanted: Wanted) -> Iterator[Any]:
    for line, page in pages:
        rows = _rows_under(page.get(key), wanted) if type(page) is dict else None
        if rows is None:
            raise origin.error(line, f"other pages have their rows in {key!r}, but this one does not")
        yield from rows


def _rows_under(value: object, wanted: Wanted) -> list[Any] | None:
    """Those that one key of a page holds: a table, or a single row."""
    with contextlib.suppress(ColumnError):
        rows = _rows_in(value, wanted)
        return [value] if rows is None and type(value) is dict else rows
    return None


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
    role, name = _text_column(whole, wanted)
    if not role:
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
    return None


def _text_column(record: dict[str, Any], wanted: Wanted) -> tuple[str, str]:
    """Its role and its name. Both are empty unless the record has all the columns of a row."""
    try:
        role, position = next(iter(wanted.locate(list(record)).items()))
    except ColumnError:
        return "", ""
    return role, list(record)[position]


def _values(file: TextFile) -> Iterator[_Value]:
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


def _document(text: str, file: TextFile, line: int) -> Iterator[_Value]:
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
    braces = list(itertools.accumulate((str(value).count("{") for value in values[:-1]), initial=1))
    lines = list(
        itertools.accumulate((piece.count("\n") for piece in text.split("{", braces[-1])), initial=line)
    )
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
