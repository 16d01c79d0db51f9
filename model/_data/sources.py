"""Records from what is not one text file: Parquet, workbooks, folders of texts, and tables in memory."""

import importlib
import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from .._core.messages import InputError, counted, log
from .cells import as_written
from .columns import Reading, Record, Wanted
from .files import MAX_CHARACTERS, Origin, TextFile, text_suffix
from .grid import HEAD_ROWS, Cells, find_header, grid_records

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".eml")


def is_frame(data: object) -> bool:
    """A pandas or Polars frame, a datasets.Dataset, an Arrow table, or a list of dictionaries."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return any(hasattr(type(data), name) for name in ("itertuples", "iter_rows", "features", "to_batches"))


def frame_records(frame: Any, origin: Origin) -> Iterator[Record]:
    if hasattr(type(frame), "itertuples"):
        names = list(map(str, frame.columns))
        cells = frame.astype(object).where(frame.notna(), None)
        for line, values in enumerate(cells.itertuples(index=False, name=None), 1):
            yield line, names, values
    elif hasattr(type(frame), "iter_rows"):
        yield from _mappings(frame.iter_rows(named=True), origin)
    elif hasattr(type(frame), "features"):
        yield from _mappings(frame.with_format(None), origin, frame.features and frame.features.to_dict())
    elif hasattr(type(frame), "to_batches"):
        yield from _mappings((row for batch in frame.to_batches() for row in batch.to_pylist()), origin)
    else:
        yield from _mappings(frame, origin)


def _library(module: str, extra: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        advice = f'pip install "rawkernels[{extra}]"'
        raise InputError(f"{path}: reading it needs the {extra} extra; {advice}") from None


@contextmanager
def _damage(path: Path, kind: str) -> Iterator[None]:
    """For a library's calls alone. They raise errors of many kinds for a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as {kind} ({str(error).strip()[:200]})") from None


def _parquet_records(path: Path, origin: Origin, wanted: Wanted) -> Iterator[Record]:
    parquet = _library("pyarrow.parquet", "parquet", path)

    def rows() -> Iterator[Any]:
        with _damage(path, "parquet"), parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(1024):
                yield from batch.to_pylist()

    with _damage(path, "parquet"):
        about = json.loads((parquet.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    return _mappings(rows(), origin, about.get("info", {}).get("features"))


def _mappings(
    rows: Iterable[Any], origin: Origin, features: Mapping[str, Any] | None = None
) -> Iterator[Record]:
    """Hugging Face's data sets store labels as numbers, and their names among the `features`."""
    classes = {column: names for column, kind in (features or {}).items() if (names := _class_names(kind))}
    for line, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise origin.error(line, f"got {row!r:.80}, expected a dictionary like those before it")
        values = [_named(value, classes[key]) if key in classes else value for key, value in row.items()]
        yield line, list(map(str, row)), values


def _class_names(kind: Any) -> Sequence[str] | None:
    if isinstance(kind, list) and kind:
        return _class_names(kind[0])
    if isinstance(kind, dict):
        return kind.get("names") if kind.get("_type") == "ClassLabel" else _class_names(kind.get("feature"))
    return None


def _named(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else value


def _workbook_records(path: Path, origin: Origin, wanted: Wanted) -> Iterator[Record]:
    """The rows of the visible sheet that has the best header. Formulas give their saved values."""
    openpyxl = _library("openpyxl", "xlsx", path)

    def values_in(sheet: Any) -> Iterator[Sequence[object]]:
        with _damage(path, "xlsx"):
            sheet.reset_dimensions()  # some programs write wrong ones
            yield from sheet.iter_rows(values_only=True)

    def rows(sheet: Any, width: int) -> Iterator[Cells]:
        for line, values in enumerate(values_in(sheet), 1):
            texts = (value if type(value) is str else as_written(value) for value in values)
            cells = [openpyxl.utils.escape.unescape(text).replace("\r\n", "\n") for text in texts]
            cells = [cell if wanted.schema.spaces and cell.strip() else cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            yield line, cells and cells + [""] * (width - len(cells))

    def head(sheet: Any) -> list[Cells]:
        return list(itertools.islice((row for row in rows(sheet, 0) if row[1]), HEAD_ROWS))

    with _damage(path, "xlsx"), warnings.catch_warnings(action="ignore"):  # of styles that it does not know
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        heads = {sheet: head(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
        headers = {sheet: find_header(origin, {"": lines}, wanted) for sheet, lines in heads.items() if lines}
        if not headers:
            raise InputError(f"{path} is empty")
        sheet = max(headers, key=lambda sheet: min(wanted.recognised(headers[sheet].names), 2))
        if others := [repr(other.title) for other in headers if other is not sheet]:
            log.warning(f"{path}: read the sheet {sheet.title!r}, and passed over {', '.join(others)}")
        header = headers[sheet]
        below = itertools.islice(rows(sheet, len(header.names)), header.line, None)
        yield from grid_records(origin, header, below, wanted)


READERS = dict.fromkeys((".parquet", ".pq"), _parquet_records)
READERS |= dict.fromkeys((".xlsx", ".xlsm"), _workbook_records)


class LabelFolders(Origin):
    """A folder with a sub-folder of texts for each label. A text's "line" is its position among them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "file")
        self._folder = folder
        inside = (path for child in sorted(folder.iterdir()) for path in (child, *sorted(child.rglob("*"))))
        found = [p for p in inside if p.is_file() and "/." not in f"/{p.relative_to(folder).as_posix()}"]
        # Texts that are numbered, such as "cv000.12", have no suffix to speak of.
        self._paths = [
            path
            for path in found
            if path.parent != folder and (text_suffix(path) in _TEXT_SUFFIXES or path.suffix[1:].isdecimal())
        ]
        if not self._paths:
            cause = f"{folder} is a folder, but has no sub-folder of .txt files for each label"
            raise InputError(f"{cause}; name one file, or for a corpus without labels pass --task mlm")
        if others := sorted(set(found) - set(self._paths)):
            files = counted(len(others), "file")
            log.warning(f"{folder}: passed over {files} of other kinds or of no label, as {others[0]}")

    def at(self, line: int) -> str:
        return str(self._paths[line - 1])

    def records(self, reading: Reading) -> Iterator[Record]:
        for line, path in enumerate(self._paths, 1):
            name = path.relative_to(self._folder)
            with TextFile(path, reading.encoding).open() as file:
                text = file.read(MAX_CHARACTERS + 1)
            yield line, ("text", "label", "file"), (text, name.parts[0], name.as_posix())
