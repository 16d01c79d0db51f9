"""Examples with a number to learn, however the number is spelled."""

import math
import re
import unicodedata
from collections.abc import Sequence

from .._core.messages import InputError
from .columns import LABEL, LABEL_NAMES, ColumnError, Example, Reading, Role, Schema, texts_and
from .files import Origin
from .split import HeldOut, Split, read_split
from .tables import Row, Source, Table, all_rows

SCORE = Role("score", LABEL.flag, ("score", "rating", "value", "label"), ("similarity", *LABEL_NAMES))
_SPACES = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")  # between thousands


def _spelling(point: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(\{thousands}\d{{2}})*(\{thousands}\d{{3}})+"
    return re.compile(rf"[-+]?(({whole})(\{point}\d*)?|\{point}\d+)(e[-+]?\d+)?", re.IGNORECASE)


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}  # by decimal mark


def read_scored(source: Source, reading: Reading, held_out: HeldOut) -> Split[Example]:
    split = read_split(scored_examples, source, reading, held_out)
    check_varied(split)
    return split


def scored_examples(table: Table) -> list[Example]:
    """Texts or pairs, each with a finite `score`."""
    return with_scores(table, texts_and(SCORE))


def check_varied(split: Split[Example]) -> None:
    if len({example.score for example in split.own}) < 2:
        raise InputError(
            f"{split.origins[0].name}: every score is {split.train[0].score:g}, expected them to vary"
        )


def with_scores(table: Table, schema: Schema) -> list[Example]:
    """The examples of a schema whose "label" is a number."""
    return scores_from_labels(table.origin, all_rows(table, schema, score_as_label))


def score_as_label(row: Row) -> Example:
    """The number stays text until the whole column has shown its decimal mark."""
    if not (cell := row.text("label")):
        raise ColumnError(f"{row.columns['label']!r} is empty, expected a number; give one or remove the row")
    return row.example(label={"true": "1", "false": "0"}.get(cell.lower(), cell))


def scores_from_labels(origin: Origin, examples: Sequence[Example]) -> list[Example]:
    readings = [_readings(example.label or "") for example in examples]
    for example, values in zip(examples, readings, strict=True):
        if not values:
            raise origin.error(example.line, f"the score {example.label!r:.80} is no number")
    marks = {mark for values in readings if len(values) == 1 for mark in values}
    # Nothing says otherwise of 3.800 or 2.500, unless they stand among numbers such as 950.
    has_hundreds = any(re.fullmatch(r"[-+]?\d{3}", example.label or "") for example in examples)
    if not marks and not has_hundreds and not any("," in (example.label or "") for example in examples):
        marks = {"."}
        doubtful = (
            each for each, values in zip(examples, readings, strict=True) if values["."] != values[","]
        )
        if first := next(doubtful, None):
            origin.warn(
                first.line,
                f"the point in the score {first.label!r} is read as a decimal one; "
                "if it marks thousands, remove it from all",
            )

    def scored(example: Example, values: dict[str, float]) -> Example:
        choices = set(values.values())
        if len(choices) > 1 and len(marks) != 1:
            cause = f"the score {example.label!r} could be {min(choices):.12g} or {max(choices):.12g}"
            advice = "write the scores without marks between thousands, or with another number of decimals"
            raise origin.error(example.line, f"{cause}; {advice}")
        return example._replace(label=None, score=values[min(marks)] if len(choices) > 1 else choices.pop())

    scored_rows = list(map(scored, examples, readings))
    _refuse_totals(origin, scored_rows)
    return scored_rows


def _refuse_totals(origin: Origin, examples: Sequence[Example]) -> None:
    """A spreadsheet's row of totals would be learnt as one enormous score."""
    scores, last = [example.score or 0.0 for example in examples], examples[-1]
    is_named = re.fullmatch(r"(grand |sub)?(totals?|sum|average|mean)?:?", last.text, re.IGNORECASE)
    if is_named and len(scores) > 2 and not last.pair:
        total = sum(scores[:-1])
        if any(math.isclose(scores[-1], each, rel_tol=1e-3) for each in (total, total / (len(scores) - 1))):
            raise origin.error(
                last.line, "this score is the sum or the mean of those above it; remove the row"
            )


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that gives it a finite one."""
    cell = _SPACES.sub("", unicodedata.normalize("NFKC", cell).replace("−", "-")) if len(cell) < 400 else ""
    values = {
        mark: float(cell.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(cell)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}
