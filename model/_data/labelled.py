"""Examples with one label each, checked before any training starts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from .._core.messages import InputError, counted
from .cells import as_list, as_name, is_nested
from .columns import LABEL, ColumnError, Example, Reading, Schema, plain, texts_and
from .files import Origin, TextFile
from .split import HeldOut, Split, read_split
from .tables import Row, Source, Table, all_rows

_UNLABELLED = re.compile(
    r"[-–—?_.]+|#?n/a|na|nan|null|<na>|(?-i:None)|unlabell?ed|tbd|todo|-(1|99+|100)(\.0)?", re.I
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
#: Columns that another task reads, for the message when a table has no text or no label.
_OTHER_TASKS = {
    "tag": ("tokens", "nertags", "entities"),
    "multilabel": ("tags",),
    "regress": ("score", "rating", "value"),
    "embed": ("anchor", "positive", "negative", "passage", "answer"),
}


def read_labelled(source: Source, reading: Reading, held_out: HeldOut) -> Split[Example]:
    split = read_split(labelled_examples, source, reading, held_out, label=lambda example: example.label)
    origin, own = split.origins[0], split.own
    split.names = label_names(origin, [(example.line, str(example.label)) for example in own])
    if len({*split.names, *reading.kept_labels}) < 2:
        raise InputError(f"{origin.name}: every label is {split.names[0]!r}, expected at least two kinds")
    _note_other_tasks(origin, own, split.names)
    check_known(split, reading, ((example.line, str(example.label)) for example in split.held_out))
    return split


def labelled_examples(table: Table) -> list[Example]:
    try:
        examples = all_rows(table, Schema(_columns), _example)
    except InputError as error:
        file = table.origin
        if not isinstance(file, TextFile) or table.reading.header or "--task" in str(error):
            raise
        if re.search(r"[ \t][BI]-\w+\n", file.start()):
            raise InputError(f"{error}. For words and their tags, pass --task tag") from None
        if file.suffix == ".txt":
            raise InputError(f"{error}. For text without labels, pass --task mlm") from None
        raise
    is_search = [plain(table.columns.get(role, "")) for role in ("text", "pair")] == ["query", "passage"]
    if is_search and {example.label for example in examples} == {"0", "1"}:
        table.origin.warn(
            examples[0].line, "these are read as two classes; to rank passages, pass --task rerank"
        )
    return examples


def _columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    try:
        return texts_and(LABEL).choose(names, reading)
    except ColumnError as error:
        keys = set(map(plain, names))
        tasks = [task for task, columns in _OTHER_TASKS.items() if keys.intersection(columns)]
        raise ColumnError(f"{error}. These columns suit --task {tasks[0]}" if tasks else error) from None


def _example(row: Row) -> Example:
    column = row.columns["label"]
    if is_nested(row.cells["label"]):
        raise ColumnError(
            f"{column!r} holds several values; to give a text several labels, pass --task multilabel"
        )
    if not (label := as_name(row.cells["label"], column)):
        raise ColumnError("the label is empty; give one or remove the row")
    return row.example(label=label)


def label_names(origin: Origin, uses: Sequence[tuple[int, str]], doubts_marks: bool = True) -> list[str]:
    """The names in order, from each use of one with its line. Those that may be slips are reported."""
    lines = {name: line for line, name in reversed(uses)}
    names = sorted(lines, key=lines.__getitem__)
    spellings: dict[str, str] = {}
    alike = []
    for name in names:
        key = unicodedata.normalize("NFKC", name[:1000]).casefold().removesuffix(".0").rstrip(".")
        if (other := spellings.setdefault(" ".join(key.split()), name)) != name:
            alike.append((name, other))
    for name, other in alike[:10]:
        apart = f"the label {name!r:.80} counts apart from {other!r:.80} on {origin.unit} {lines[other]}"
        origin.warn(lines[name], f"{apart}; spell them alike if they are one")
    counts = Counter(name for _, name in uses)
    if lone := [name for name in names if counts[name] == 1]:  # a slip, or a row of totals
        labels = counted(len(lone), "label")
        origin.warn(lines[lone[0]], f"kept {labels} with only one example, starting with {lone[0]!r:.80}")
    marks = [name for name in names if doubts_marks and _UNLABELLED.fullmatch(name)]
    others = set(names).difference(marks)
    if any(name == "+" or re.match(r"-\d", name) for name in others):  # then a minus is part of a scale
        marks = [name for name in marks if name[0] != "-"]
    for name in marks if len(others) > 1 else ():
        rows = counted(counts[name], "row")
        origin.warn(
            lines[name], f"{name!r} is read as a label, on {rows}; remove them if it means unlabelled"
        )
    # Whole numbers go in their own order, so that the labels 0 to 11 keep those numbers.
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name))


def check_known(split: Split[Example], reading: Reading, uses: Iterable[tuple[int, str]]) -> None:
    known = {*split.names, *reading.kept_labels}
    for line, name in uses:
        if name not in known:
            raise split.origins[1].error(line, f"the label {name!r:.80} is not in {split.origins[0].name}")


def _note_other_tasks(origin: Origin, examples: Sequence[Example], names: Sequence[str]) -> None:
    def warn(name: str, advice: str) -> None:
        line = next(example.line for example in examples if example.label == name)
        origin.warn(line, f"{name!r:.80} is read as one class of {len(names):,}; {advice}")

    parts = Counter(part.strip() for name in names for part in set(re.split("[,;|]", name)))
    joined = [
        name
        for name in names
        if re.search("[;|]", name)
        or as_list(name) is not None
        or ("," in name and all(parts[part.strip()] > 1 for part in name.split(",")))
    ]
    if len(names) > 2 and all(map(_NUMBER.fullmatch, names)):
        values = [float(name.replace(",", ".")) for name in names]
        fractions = [name for name, value in zip(names, values, strict=True) if value % 1]
        if fractions and set(fractions) <= set(joined):  # "3,5" is a score, or two labels
            return warn(
                fractions[0], "for several labels, pass --task multilabel; for scores, --task regress"
            )
        if fractions or (len(names) > 20 and max(values) - min(values) > 2 * len(names)):
            return warn((fractions or names)[0], "to learn a number, pass --task regress")
    if joined := joined or [name for name in names if re.search(r"[^\d\s],\S", name)]:
        warn(joined[0], "to give a text several labels, pass --task multilabel")
