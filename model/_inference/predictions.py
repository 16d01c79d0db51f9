"""Predictions as CSV, TSV or JSONL."""

import csv
import json
import re
from collections.abc import Iterable
from typing import IO, Any

from .._core.messages import escaped
from .inference import Prediction

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_predictions(predictions: Iterable[Prediction], file: IO[str], suffix: str) -> int:
    """Write in the format that goes with `suffix`, or else CSV. Returns how many there were."""
    # With every text quoted and the text first, no choice of separator makes a new cell out of one.
    table = csv.writer(
        file, delimiter="\t" if suffix == ".tsv" else ",", quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    count, shown = 0, escaped if file.isatty() else str
    for count, each in enumerate(predictions, 1):
        row: dict[str, Any] = {"text": each.text} | ({} if each.pair is None else {"text_pair": each.pair})
        row |= {"label": each.label, "probability": round(each.probability, 6), "line": each.line}
        if suffix == ".jsonl":
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            continue
        if count == 1:
            table.writerow(row)
        table.writerow(shown(_inert(cell)) if isinstance(cell, str) else cell for cell in row.values())
    if not count and suffix != ".jsonl":
        table.writerow(["text", "label", "probability", "line"])
    return count


def _inert(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula, quoted or not. An apostrophe keeps it text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
