"""Examples for search: anchors with their positives and negatives, and queries with judged passages."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from .._core.messages import InputError, log
from .cells import as_list, as_text
from .columns import (
    LABEL,
    PAIR,
    TEXT,
    ColumnError,
    Example,
    Reading,
    Role,
    Schema,
    pairs_among,
    plain,
    text_columns,
)
from .files import Origin
from .scores import SCORE, check_varied, score_as_label, scores_from_labels, with_scores
from .split import HeldOut, Split, folded, read_split, same_texts
from .tables import Row, Source, Table, all_rows

_ANCHOR = Role("query", TEXT.flag, ("anchor", "query"), ("question",))
_POSITIVE = Role("passage", PAIR.flag, ("positive", "passage"), ("answer", "document", "context", "pos"))
_JUDGEMENTS = "relevance", "relevant", "is_relevant"
_SIMILARITY = SCORE._replace(others=("similarity", "labels", "is_duplicate", *_JUDGEMENTS))
_RELEVANCE = Role("label", LABEL.flag, ("label",), ("score", *_JUDGEMENTS, *SCORE.others))
# These match a column's plain name.
_NEGATIVE = re.compile(r"(hard)?(negative.*|negs?\d*)")
_ABOUT_A_TEXT = re.compile(r"(hard)?neg(ative)?s?\d*(doc|passage)?(id|score)s?\d*")
_MAY_JUDGE = re.compile("label|score|relev|similar|gold|rating|selected|correct")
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
    check_searchable(split.origins[1], split.held_out)
    return split


def embedding_examples(table: Table) -> list[Example]:
    """`text` and `pair`, with a `score`, or else as anchor and positive with any number of `negatives`."""
    examples = all_rows(
        table, Schema(_embedding_columns, _USUAL, open_ended=_is_negative), _embedding_example
    )
    name = table.origin.name
    if "label" not in table.columns:
        if unread := [column for column in table.unread if _MAY_JUDGE.search(plain(column))]:
            cause = f"{unread[0]!r:.60} is not read, so every row's passage counts as a positive"
            log.warning(f"{name}: {cause}; to learn from scores, name their column with --label-column")
        return examples
    if any(example.negatives for example in examples):
        log.warning(f"{name}: the negatives are not read, since the pairs have scores; see --label-column")
    if plain(table.columns["text"]) == "premise" and plain(table.columns["label"]) == "label":
        cause = "the labels are read as scores, and a higher one as more alike"
        log.warning(f"{name}: {cause}; if entailment is 0, as is usual, they teach the reverse")
    return scores_from_labels(table.origin, [example._replace(negatives=()) for example in examples])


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
    """A ranking cannot be judged for a query whose labels are all 0, and cannot fail if none is."""
    queries = _queries(examples)
    for rows in queries:
        if not _has_relevant(rows):
            cause = f"the query {rows[0].text!r:.80} has no relevant passage to evaluate on"
            raise origin.error(rows[0].line, f"{cause}; add one or remove its rows")
    _doubt_mrr(origin, [rows[0] for rows in queries if all(row.score for row in rows)], len(queries))


def check_searchable(origin: Origin, examples: Sequence[Example]) -> None:
    """An anchor cannot fail if there is no passage but its positives and itself."""
    if not examples or examples[0].score is not None:
        return
    passages = {folded(text or "") for each in examples for text in (each.pair, *each.negatives)}
    queries = _queries(examples)
    certain = [
        rows[0]
        for rows in queries
        if passages <= {_query(rows[0]), *(folded(row.pair or "") for row in rows)}
    ]
    _doubt_mrr(origin, certain, len(queries))


def _queries(examples: Sequence[Example]) -> list[list[Example]]:
    return [[examples[row] for row in rows] for rows in by_query(examples)]


def _doubt_mrr(origin: Origin, certain: Sequence[Example], queries: int) -> None:
    if certain:
        origin.warn(
            certain[0].line,
            f"there is no wrong passage for {len(certain):,} of the {queries:,} queries to evaluate on, so "
            "any model gets an MRR of 1 there; add some, or judge by the loss",
        )


def _query(example: Example) -> str:
    return folded(example.text)


def _has_relevant(examples: list[Example]) -> bool:
    return any(example.score for example in examples)


def _is_negative(name: str) -> bool:
    return bool(_NEGATIVE.fullmatch(plain(name)) and not _ABOUT_A_TEXT.fullmatch(plain(name)))


def _two_texts(names: Sequence[str], reading: Reading) -> dict[str, int]:
    text, pair = reading.texts_among(names)
    is_search = _ANCHOR.is_among(names) and _POSITIVE.is_among(names)
    if not (text or pair or is_search) and len(pairs := pairs_among(names)) == 1:
        text, pair = pairs[0]
    # Beside a query, a column called "text" holds the passages.
    second = _POSITIVE if _POSITIVE.is_among(names) else _POSITIVE._replace(others=("text",))
    return {"text": _ANCHOR.find(names, text), "pair": second.find(names, pair)}


def _columns_to_score(names: Sequence[str], reading: Reading) -> dict[str, int]:
    """As in training, or else as for any other model."""
    try:
        return _two_texts(names, reading)
    except ColumnError:
        return text_columns(names, reading)


def _columns_to_rank(names: Sequence[str], reading: Reading) -> dict[str, int]:
    if (
        reading.text
        or reading.pair
        or TEXT._replace(others=()).is_among(names)
        or not _POSITIVE.is_among(names)
    ):
        return text_columns(names, reading)
    return {"text": _POSITIVE._replace(flag=TEXT.flag).find(names)}


QUERIES_AND_PASSAGES = Schema(_columns_to_score, _USUAL, labelled=False)
PASSAGES = Schema(_columns_to_rank, _USUAL, labelled=False)


def _embedding_columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    texts = _two_texts(names, reading)
    if reading.label or (_SIMILARITY.is_among(names) and not any(map(_is_negative, names))):
        return texts | {"label": _SIMILARITY.find(names, reading.label)}
    return texts


def _ranked_columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    return _two_texts(names, reading) | {"label": _RELEVANCE.find(names, reading.label)}


def _embedding_example(row: Row) -> Example:
    if "label" in row.cells:
        return score_as_label(row)._replace(negatives=_negatives(row))
    for role in "text", "pair":
        if not row.text(role):
            raise ColumnError(f"{row.columns[role]!r} is empty; give a text or remove the row")
        if len(_texts_in(row.cells[role])) > 1:
            raise ColumnError(f"{row.columns[role]!r} holds a list of texts; give each a row of its own")
    return row.example(negatives=_negatives(row))


def _negatives(row: Row) -> tuple[str, ...]:
    negatives = (as_text(item, name) for name, cell in row.further.items() for item in _texts_in(cell))
    return tuple(filter(None, negatives))


def _texts_in(cell: object) -> list[object]:
    is_list = not isinstance(cell, str) or cell.startswith(('["', "['", "[]"))  # "[1]" may be a text
    items = as_list(cell) if is_list else None
    return [cell] if items is None else items
