"""Packing a kernel's arguments by the parameter list in its own source.

Launchers pass plain Python values, a struct as its fields in order, and cannot get a width wrong.
"""

import ctypes
import functools
import re
import struct
from collections.abc import Sequence
from typing import Any

_CODES = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f"}
_POINTER = "P"
_QUALIFIERS = re.compile(r"\b(const|__grid_constant__)\b")
_COMMENT = re.compile(r"//.*")
_KERNEL = re.compile(r"^KERNEL\s+(?:__\w+\([^)]*\)\s+)*(\w+)\(([^)]*)\)", re.MULTILINE)
_STRUCT = re.compile(r"struct (?:alignas\((\d+)\) )?(\w+) \{(?=(.*?)(?:DEVICE|\}))", re.DOTALL)
_DECLARATION = re.compile(r"\s*(\w+)\s*(\*?)\s*\w+(?:\[(\d+)\])?\s*")


@functools.lru_cache(64)
def _parsed(source: str) -> tuple[str, dict[str, str]]:
    """Its code without comments, and each kernel's parameters. The variants of a source share them."""
    code = _COMMENT.sub("", source)
    return code, dict(_KERNEL.findall(code))


def _fields(declaration: str, source: str) -> tuple[list[str], int]:
    """The `struct` codes of one declaration, padding included, and its alignment."""
    match = _DECLARATION.fullmatch(_QUALIFIERS.sub("", declaration))
    if not match:
        raise ValueError(f"Cannot pass {declaration.strip()!r}: expected 'type name' or 'type name[count]'")
    kind, pointer, count = match[1], match[2], int(match[3] or 1)
    if kind == "u8" and not pointer:
        return [f"{count}s"], 1
    if pointer or kind in _CODES:
        code = _POINTER if pointer else _CODES[kind]
        return [code] * count, struct.calcsize(code)
    body = next((found for found in _STRUCT.finditer(source) if found[2] == kind), None)
    if not body:
        raise ValueError(f"Cannot pass {declaration.strip()!r}: {kind} is no known scalar or struct")
    codes, _, alignment = _layout(body[3].split(";")[:-1], source, int(body[1] or 1))
    return codes * count, alignment


def _layout(declarations: list[str], source: str, alignment: int) -> tuple[list[str], list[int], int]:
    """The codes, offsets and alignment of a C struct with these members."""
    codes: list[str] = []
    offsets = []

    def pad(multiple: int) -> int:
        size = struct.calcsize("".join(codes))
        codes.append(f"{-size % multiple}x")
        return size + -size % multiple

    for declaration in declarations:
        member, multiple = _fields(declaration, source)
        offsets.append(pad(multiple))
        codes += member
        alignment = max(alignment, multiple)
    pad(alignment)
    return codes, offsets, alignment


class Signature:
    """One kernel's arguments. The driver copies them at launch, so a single buffer serves all launches."""

    def __init__(self, name: str, source: str) -> None:
        source, parameters = _parsed(source)
        if name not in parameters:
            raise ValueError(f"The source has no kernel called {name}")
        self._name = name
        codes, self.offsets, _ = _layout(parameters[name].split(","), source, 1)
        values = [code for code in codes if not code.endswith("x")]
        self._count = len(values)
        self._pointers = [i for i, code in enumerate(values) if code == _POINTER]
        self._struct = struct.Struct("".join(codes))
        self.buffer = ctypes.create_string_buffer(self._struct.size)
        start = ctypes.addressof(self.buffer)
        self._addresses = (ctypes.c_void_p * len(self.offsets))(*(start + offset for offset in self.offsets))

    def pack(self, arguments: Sequence[Any]) -> int:
        """The `void**` for a launch. A pointer is given as an array, an address or None."""
        values = list(arguments)
        if len(values) != self._count:
            raise TypeError(f"{self._name}: got {len(values)} values, expected {self._count}")
        for i in self._pointers:
            value = values[i]
            if value is None:
                values[i] = 0
            elif type(value) is not int:
                values[i] = value.data.ptr
        try:
            self._struct.pack_into(self.buffer, 0, *values)
        except struct.error as error:
            raise ValueError(f"{self._name}: got a value that does not fit: {error}") from None
        return ctypes.addressof(self._addresses)
