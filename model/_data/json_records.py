"""Examples from JSONL and JSON files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .columns import ColumnError, Columns, Example, pairs_among
from .files import TextFile

# Numbers keep their spelling, so that the labels 1.10 and 1.1 stay apart.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff\x1a]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_examples(file: TextFile, columns: Columns, labelled: bool) -> Iterator[Example]:
    keys: list[str | None] = []
    seen: set[str] = set()
    guessed = columns.text is None and not columns.trained
    for line, record in _records(file):
        if not isinstance(record, dict):
            raise file.error(line, 'expected an object such as {"text": "..."}')
        try:
            if not keys:
                names = list(record)
                keys = [None if i is None else names[i] for i in columns.locate(names, labelled)]
            elif guessed and keys[1] is None and not seen.issuperset(record) and pairs_among(list(record)):
                raise ColumnError("this record holds a pair of texts, but the first one does not")
            seen.update(record)
            text, pair, label = (None if key is None else _value(record, key) for key in keys)
        except ColumnError as error:
            raise file.error(line, str(error)) from None
        yield Example(line, text or "", pair, label)


def _value(record: dict[str, Any], key: str) -> str:
    if key not in record:
        key = list(record)[Columns(text=key).locate(list(record), labelled=False)[0]]
    value = record[key]
    if isinstance(value, list | dict):
        raise ColumnError(f"{key!r} holds several values, expected one text or number")
    if isinstance(value, bool):
        return str(value).lower()
    # Half of an escaped emoji is common in text that was cut to length.
    return _SURROGATE.sub("\ufffd", value or "").strip()


def _records(file: TextFile) -> Iterator[tuple[int, Any]]:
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
            except RecursionError:
                raise file.error(line, "this record is nested too deeply") from None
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
