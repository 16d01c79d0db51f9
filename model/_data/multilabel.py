"""Examples with any number of labels: listed in one cell, or marked in a column for each."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from .._core.messages import InputError
from .cells import as_list, as_name
from .columns import LABEL, ColumnError, Example, Reading, Schema, listed, text_columns
from .labelled import check_known, label_names
from .split import HeldOut, Split, read_split
from .tables import Row, Source, Table, all_rows

PLACES = "label_places"  # in metrics.json
_LABELS = LABEL._replace(best=("label", "labels", "tags"))
_SEPARATORS = ",;|"
_MARKS = dict.fromkeys(("1", "1.", "1.0", "true", "yes"), True)
_MARKS |= dict.fromkeys(("0", "0.", "0.0", "false", "no"), False)
# As Python writes them.
_TUPLE_OR_SET = re.compile(r"""\((['"].*['"],?|\d+,[\d, ]*)?\)|\{([^{}:]*|['"].*['"])}|set\(\)""")
_MARKED = "label "  # starts the role of a column of 0 and 1, before its label


def read_multilabel(source: Source, reading: Reading, held_out: HeldOut) -> Split[Example]:
    forms: list[int] = []

    def read(table: Table) -> list[Example]:
        examples, places = _read(table, forms[0] if forms else None)
        forms.append(places)
        return examples

    split = read_split(read, source, reading, held_out)
    uses = [(example.line, name) for example in split.own for name in example.labels]
    if not uses:
        raise InputError(f"{split.origins[0].name}: no row has a label")
    marked = [role.removeprefix(_MARKED) for role in split.columns if role.startswith(_MARKED)]
    split.names = marked or list(map(str, range(forms[0]))) or label_names(split.origins[0], uses)
    split.facts[PLACES] = forms[0]
    judged = ((example.line, name) for example in split.held_out for name in example.labels)
    check_known(split, reading, judged)
    return split


def multilabel_examples(table: Table) -> list[Example]:
    """Each example's `labels` are distinct."""
    return _read(table, table.reading.label_places)[0]


def _read(table: Table, trained: int | None) -> tuple[list[Example], int]:
    """With the places in a cell such as [0, 1, 1], or 0 for names. `trained` is that of the training data."""
    examples = all_rows(table, Schema(_columns, _LABELS.best), _example)
    rows = list(map(_vector, examples)) if "label" in table.columns else []
    if not (places := _places(rows, trained)):
        return _named(table, examples), 0
    for example, row in zip(examples, rows, strict=True):
        if len(row) != places:
            like = "the training data" if trained else "the other rows"
            raise table.origin.error(
                example.line, f"expected a 0 or 1 for each of {places} labels, as in {like}"
            )
    if not trained:
        advice = "to name them, give each a column and list those in --label-column"
        table.origin.warn(
            examples[0].line, f"each cell has a 0 or 1 for every label, so they are numbered from 0; {advice}"
        )
    numbered = (tuple(str(place) for place, mark in enumerate(row) if mark) for row in rows)
    return [
        e._replace(label=None, labels=labels) for e, labels in zip(examples, numbered, strict=True)
    ], places


def _named(table: Table, examples: Sequence[Example]) -> list[Example]:
    if not (separator := table.reading.label_separator):
        _check_separators(table, examples)
    pattern = re.escape(separator) if separator else f"[{_SEPARATORS}]"

    def finished(example: Example) -> Example:
        names = example.labels if example.label is None else map(str.strip, re.split(pattern, example.label))
        return example._replace(label=None, labels=tuple(dict.fromkeys(filter(None, names))))

    return list(map(finished, examples))


def _columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    texts = text_columns(names, reading)
    if reading.label and "," in reading.label and reading.label not in names:
        positions = [_LABELS.find(names, name) for name in listed(reading.label) if name]
        return texts | {_MARKED + names[position]: position for position in positions}
    return texts | {"label": _LABELS.find(names, reading.label)}


def _example(row: Row) -> Example:
    """Names that are joined in one cell stay in `label` until the whole column has shown its separator."""
    if "label" not in row.cells:
        marks = {role: row.text(role) for role in row.cells if role.startswith(_MARKED)}
        for role, mark in marks.items():
            if mark.lower() not in _MARKS:
                raise ColumnError(f"{row.columns[role]!r} holds {mark!r:.80}, expected 0 or 1")
        return row.example(
            labels=tuple(r.removeprefix(_MARKED) for r, m in marks.items() if _MARKS[m.lower()])
        )
    cell, column = row.cells["label"], row.columns["label"]
    if isinstance(cell, str) and (found := _TUPLE_OR_SET.fullmatch(cell.strip())):
        cell = f"[{found[1] or found[2] or ''}]"
    if (items := as_list(cell)) is not None:
        return row.example(labels=tuple(as_name(item, column) for item in items))
    joined = as_name(cell, column)
    if re.match(r"""[\[{]['"]""", str(row.cells["label"]).lstrip()):
        raise ColumnError(f"{column!r} holds {row.text('label')!r:.80}, expected a list of labels")
    return row.example(label=joined[1:-1] if re.fullmatch(r"\[[^][]*]", joined) else joined)


def _vector(example: Example) -> tuple[bool, ...]:
    """The marks of a cell such as [0, 1, 1], and none for any other."""
    cells = example.labels if example.label is None else re.split(rf"[\s{_SEPARATORS}]+", example.label)
    is_vector = len(cells) > 1 and all(cell.lower() in _MARKS for cell in cells)
    return tuple(_MARKS[cell.lower()] for cell in cells) if is_vector else ()


def _places(rows: Sequence[tuple[bool, ...]], trained: int | None) -> int:
    """How many each cell must have, or 0 if the cells list names."""
    if not any(rows):
        return 0
    if trained:
        return trained
    widths = Counter(map(len, rows))
    repeats = sum(len(set(row)) < len(row) for row in rows)  # which a list of names would not have
    # [0, 1] and [1, 0] may also list the labels 0 and 1, but hardly in both orders and on every row.
    is_even = len(widths) == 1 and (repeats or (trained is None and set(rows) != {(False, True)}))
    is_mostly = repeats and 2 * widths[0] <= len(rows)
    return max(widths.keys() - {0}, key=widths.__getitem__) if is_even or is_mostly else 0


def _check_separators(table: Table, examples: Sequence[Example]) -> None:
    """Where cells use several separators, one of them may be part of a name, as in "Food, drink"."""
    parts: dict[str, set[str]] = defaultdict(set)
    first: dict[str, Example] = {}
    for example in examples:
        cell = example.label or ""
        used = "".join(separator for separator in _SEPARATORS if separator in cell)
        parts[used].update(part.strip() for part in re.split(f"[{_SEPARATORS}]", cell))
        first.setdefault(used, example)
    for used in filter(None, parts) if len(set("".join(parts))) > 1 else ():
        elsewhere = set().union(*(names for other, names in parts.items() if other != used))
        if len(used) > 1 or parts[used].isdisjoint(elsewhere - {""}):
            choices = " or ".join(repr(each) for each in _SEPARATORS if each in "".join(parts))
            cause = f"labels could be separated by {choices}, as in {first[used].label!r:.80}"
            raise table.origin.error(first[used].line, f"{cause}; choose with --label-separator")
