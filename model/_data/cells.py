"""A cell's value, from any format, as a text or a list."""

import ast
import datetime
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from .columns import ColumnError
from .files import MAX_CHARACTERS, TOO_LONG

# Numbers keep their spelling, so that the labels 1.10 and 1.1 stay apart.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
# One of Python's, and any spaces between it and the next.
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""")
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_nested(value: object) -> bool:
    return not isinstance(value, str) and isinstance(value, list | tuple | Mapping | np.ndarray | set)


def encodable(text: str) -> str:
    """Half of an escaped emoji is common in text that was cut to length, and no tokenizer takes it."""
    try:
        if not text.isascii():
            text.encode()  # many times faster than the search
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def as_written(value: object) -> str:
    """Any value as text, with its spaces. A missing one is empty."""
    if isinstance(value, str):
        if len(value) > MAX_CHARACTERS:
            raise ColumnError(TOO_LONG)
        return encodable(value)
    if is_nested(value):
        return as_written(json.dumps(value, ensure_ascii=False, default=_for_json))
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, bytes):
        try:
            return as_written(value.decode())
        except UnicodeError:
            raise ColumnError("a cell holds bytes that are not UTF-8, expected a text") from None
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float | np.floating):  # one gap turns a frame's whole numbers into floats
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _for_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return sorted(map(str, value)) if isinstance(value, set) else str(value)


def as_text(value: object, column: str) -> str:
    if type(value) is str and value.isascii() and len(value) <= MAX_CHARACTERS:  # nearly every cell
        return value.strip()
    if is_nested(value):
        raise ColumnError(f"{column!r} holds several values, expected one text or number")
    return as_written(value).strip()


def as_name(value: object, column: str) -> str:
    """A label or a tag, however its accents were typed."""
    return unicodedata.normalize("NFC", as_text(value, column))


def as_list(value: Any) -> list[Any] | None:
    """The items of a list, or of one that JSON, Python or NumPy wrote into a cell. None if it is no list."""
    if is_nested(value) and not isinstance(value, Mapping):
        return sorted(value, key=str) if isinstance(value, set) else list(value)
    if not isinstance(value, str) or not (value := value.strip()).startswith("[") or not value.endswith("]"):
        return None
    try:
        return list(JSON.decode(value))
    except (ValueError, RecursionError):
        inner = value[1:-1].strip()
    if re.fullmatch(r"[\d\s]+", inner):
        return list(inner.split())
    if not inner.startswith(("'", '"', "(", "[", "{")) or len(inner) > 1 << 20:
        return None
    try:  # NumPy puts no commas between strings, which Python would join
        items = ast.literal_eval(_STRING.sub(lambda found: found[1] + ("," if found[2] else ""), value))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return list(items) if isinstance(items, list) else None
