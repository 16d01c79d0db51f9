"""Writing results: predictions as CSV, TSV or JSONL, and vectors as .npy."""

import csv
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rawkernels._files import writing

from .._core.messages import InputError, escaped, explaining_writes
from .._data.files import PathLike
from .._hub.sentence import Floats

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def output_file(out: PathLike, suffixes: tuple[str, ...], overwrite: bool, source: object) -> Path:
    """`out`, once it is clear that it may be written."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--out: got {path}, expected a file whose name ends in {' or '.join(suffixes)}")
    if path.exists():
        if isinstance(source, str | os.PathLike) and path.resolve() == Path(source).expanduser().resolve():
            raise InputError(f"--out: {path} is the input; choose another file")
        if not overwrite:
            raise InputError(f"--out: {path} exists; pass --overwrite or choose another file")
    return path


def write_vectors(blocks: Iterable[Floats], width: int, out: Path) -> Floats:
    """Returns them mapped from the file."""
    with explaining_writes(out, "--out"), writing(out) as file:
        header: Any = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
        np.lib.format.write_array_header_1_0(file, header)  # which leaves room for the first size to grow
        rows = sum(file.write(np.ascontiguousarray(block, "<f4")) for block in blocks) // (4 * width)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, width)})
    vectors: Floats = np.load(out, mmap_mode="r" if rows else None)
    return vectors


def write_predictions(
    blocks: Iterable[list[dict[str, Any]]], columns: Sequence[str], file: IO[str], suffix: str
) -> int:
    """Write in the format that goes with `suffix`, or else CSV. Returns how many rows there were.

    `columns` is the header of a table without rows. Each block is flushed, since its reader may be waiting.
    """
    # With every text quoted and the text first, no choice of separator makes a new cell out of it.
    table = csv.writer(
        file, delimiter="\t" if suffix == ".tsv" else ",", quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    count, shown = 0, escaped if file.isatty() else str

    def cell(value: object) -> object:
        if isinstance(value, list | dict):
            return shown(_as_json(value))
        return shown(_inert(value)) if isinstance(value, str) else value

    for block in blocks:
        rows = [{name: _rounded(name, value) for name, value in row.items()} for row in block]
        if suffix == ".jsonl":
            file.writelines(f"{_as_json(row)}\n" for row in rows)
        else:
            if not count:
                table.writerow(map(cell, rows[0]))
            table.writerows(map(cell, row.values()) for row in rows)
        count += len(rows)
        file.flush()
    if not count and suffix != ".jsonl":
        table.writerow(map(cell, columns))
    return count


def _rounded(field: str, value: Any) -> Any:
    """Probabilities have six decimals. A score may be of any size, and keeps float32's digits."""
    if isinstance(value, float):
        return float(f"{value:.8g}") if field == "score" else round(value, 6)
    if isinstance(value, dict):
        return {name: _rounded(field, part) for name, part in value.items()}
    return [_rounded(field, part) for part in value] if isinstance(value, list) else value


def _inert(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula, quoted or not. An apostrophe keeps it text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
