"""Examples for search: anchors with their positives and negatives, and queries with judged passages."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from .._core.messages import InputError
from .cells import as_list, as_text
from .columns import LABEL, PAIR, TEXT, ColumnError, Example, Reading, Role, Schema, pairs_among, plain
from .files import Origin
from .scores import SCORE, check_varied, score_as_label, scores_from_labels, with_scores
from .split import HeldOut, Split, folded, read_split, same_texts
from .tables import Row, Source, Table, all_rows

_ANCHOR = Role("query", TEXT.flag, ("anchor", "query"), ("question",))
_POSITIVE = Role("passage", PAIR.flag, ("positive", "passage"), ("answer", "document", "context", "pos"))
_SIMILARITY = SCORE._replace(others=("similarity", "labels", "relevance", "is_duplicate"))
_RELEVANCE = Role("label", LABEL.flag, ("label",), ("score", "relevance", "relevant", *SCORE.others))
_USUAL = (*_ANCHOR.best, *_POSITIVE.best, *_POSITIVE.others, "negative", "score", "relevance")


def read_embedding(source: Source, reading: Reading, held_out: HeldOut) -> Split[Example]:
    def together(example: Example) -> Hashable:
        return _query(example) if example.score is None else same_texts(example)

    split = read_split(embedding_examples, source, reading, held_out, together=together)
    if len({example.score is None for example in split.train[:1] + split.held_out[:1]}) > 1:
        raise InputError(
            f"one of {split.origins[0].name} and {split.origins[1].name} has scores, and the other none"
        )
    if split.train[0].score is not None:
        check_varied(split)
    return split


def embedding_examples(table: Table) -> list[Example]:
    """`text` and `pair`, with a `score`, or else as anchor and positive with any number of `negatives`."""
    examples = all_rows(
        table, Schema(_embedding_columns, _USUAL, open_ended=_is_negative), _embedding_example
    )
    return scores_from_labels(table.origin, examples) if "label" in table.columns else examples


def read_ranked(source: Source, reading: Reading, held_out: HeldOut) -> Split[Example]:
    """Only queries that have a relevant passage are held out, each with all its rows."""
    split = read_split(ranked_examples, source, reading, held_out, together=_query, can_judge=_has_relevant)
    check_varied(split)
    check_relevant(split.origins[1], split.held_out)
    return split


def ranked_examples(table: Table) -> list[Example]:
    """A query in `text`, a passage in `pair`, and a `score` from 0 to 1."""
    examples = with_scores(table, Schema(_ranked_columns, _USUAL))
    for example in examples:
        if not 0 <= (example.score or 0) <= 1:
            raise table.origin.error(
                example.line, f"the label is {example.score:g}, expected one from 0 to 1"
            )
    return examples


def by_query(examples: Sequence[Example]) -> list[list[int]]:
    """The positions of each query's examples."""
    rows = defaultdict(list)
    for row, example in enumerate(examples):
        rows[_query(example)].append(row)
    return list(rows.values())


def check_relevant(origin: Origin, examples: Sequence[Example]) -> None:
    """A ranking cannot be judged for a query whose labels are all 0."""
    for rows in by_query(examples):
        if not _has_relevant([examples[row] for row in rows]):
            first = examples[rows[0]]
            cause = f"the query {first.text!r:.80} has no relevant passage to evaluate on"
            raise origin.error(first.line, f"{cause}; add one or remove its rows")


def _query(example: Example) -> str:
    return folded(example.text)


def _has_relevant(examples: list[Example]) -> bool:
    return any(example.score for example in examples)


def _is_negative(name: str) -> bool:
    return plain(name).startswith("negative") or plain(name) == "neg"


def _two_texts(names: Sequence[str], reading: Reading) -> dict[str, int]:
    text, pair = reading.text, reading.pair
    is_search = _ANCHOR.is_among(names) and _POSITIVE.is_among(names)
    if not (text or pair or is_search) and len(pairs := pairs_among(names)) == 1:
        text, pair = pairs[0]
    # Beside a query, a column called "text" holds the passages.
    second = _POSITIVE if _POSITIVE.is_among(names) else _POSITIVE._replace(others=("text",))
    return {"text": _ANCHOR.find(names, text), "pair": second.find(names, pair)}


def _embedding_columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    texts = _two_texts(names, reading)
    if reading.label or (_SIMILARITY.is_among(names) and not any(map(_is_negative, names))):
        return texts | {"label": _SIMILARITY.find(names, reading.label)}
    return texts


def _ranked_columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    return _two_texts(names, reading) | {"label": _RELEVANCE.find(names, reading.label)}


def _embedding_example(row: Row) -> Example:
    if "label" in row.cells:
        return score_as_label(row)
    for role in "text", "pair":
        if not row.text(role):
            raise ColumnError(f"{row.columns[role]!r} is empty; give a text or remove the row")
    negatives = []
    for name, cell in row.further.items():
        is_list = not isinstance(cell, str) or cell.startswith(('["', "['", "[]"))  # "[1]" may be a text
        items = as_list(cell) if is_list else None
        negatives += [as_text(item, name) for item in ([cell] if items is None else items)]
    return row.example(negatives=tuple(filter(None, negatives)))
