"""The data of the tasks beside `classify`."""

import json
import re

import numpy as np
import pytest

from rawkernels.model._core.messages import InputError
from rawkernels.model._data.cells import as_list
from rawkernels.model._data.columns import Reading
from rawkernels.model._data.grid import HEAD_ROWS
from rawkernels.model._data.multilabel import multilabel_examples, read_multilabel
from rawkernels.model._data.retrieval import embedding_examples, ranked_examples, read_embedding, read_ranked
from rawkernels.model._data.scores import read_scored, scored_examples
from rawkernels.model._data.split import HeldOut
from rawkernels.model._data.tables import Table
from rawkernels.model._data.tagged import read_tagged, tagged_examples, word_spans


@pytest.fixture
def table(saved):
    return lambda content, name="a.csv", **reading: Table(saved(content, name), Reading(**reading))


def column(name, cells):
    return f"text\t{name}\n" + "".join(f"text {row}\t{cell}\n" for row, cell in enumerate(cells))


@pytest.mark.parametrize(
    "cell",
    [
        "a b,c",
        "a b; c",
        "a b|c|",
        '["a b", "c"]',
        "['a b', 'c']",
        "['a b' 'c']",
        "[a b, c]",
        "a b,c,c",
        "('a b', 'c')",
        "{'a b', 'c'}",
        "{a b,c}",
    ],
)
def test_labels_in_one_cell(table, cell):
    found = multilabel_examples(table(column("Tags", [cell, "", "[]", "c"])))
    assert [each.labels for each in found] == [("a b", "c"), (), (), ("c",)]


def test_short_tuples_and_sets_are_lists_but_a_name_keeps_its_brackets(table):
    found = multilabel_examples(
        table(column("labels", ["('a',)", "()", "set()", "(other)", "(2, 5)", "(2,)"]))
    )
    assert [each.labels for each in found] == [("a",), (), (), ("(other)",), ("2", "5"), ("2",)]


@pytest.mark.parametrize("cell", ["['a', 'b'", "{'a': 1, 'b': 0}", '{"a": true}'])
def test_what_only_looks_like_a_list_is_not_split_into_labels(table, cell):
    with pytest.raises(InputError, match=r"line 3: 'labels' holds .*, expected a list"):
        multilabel_examples(table(column("labels", ["a", cell])))


@pytest.mark.parametrize(
    "form", ["[{}, {}, {}]", "[{}.0, {}.0, {}.0]", "[{}. {}. {}.]", "{};{};{}", "{} {} {}"]
)
def test_a_0_or_1_for_every_label(table, caplog, form):
    found = multilabel_examples(table(column("labels", [form.format(*row) for row in ("011", "000", "100")])))
    assert [each.labels for each in found] == [("1", "2"), (), ("0",)]
    assert "line 2: each cell has a 0 or 1 for every label" in caplog.text


def test_labels_that_are_called_0_and_1(table):
    for cells in ["0,1", "1"], ["0,1", "0,1"], ["1", "0"], ["0,1", "1,2"]:
        found = multilabel_examples(table(column("labels", cells)))
        assert [",".join(each.labels) for each in found] == cells


@pytest.mark.parametrize(
    ("trained", "judged", "names", "labels"),
    [
        (["[1, 1]", "[0, 1]"], ["[0, 1]", "[0, 1]"], "01", [("1",), ("1",)]),
        (["[0, 1]", "[1]"], ["[0, 1]", "[1, 0]"], "01", [("0", "1"), ("1", "0")]),
        (["[1, 0, 0]", "[0, 0, 1]"], ["[0, 1, 0]"], "012", [("1",)]),
        (["[1, 0, 0]", "[0, 1, 1]"], ["0;2", "1"], "012", [("0", "2"), ("1",)]),
    ],
)
def test_the_training_data_says_whether_0_and_1_are_marks_or_labels(saved, trained, judged, names, labels):
    held_out = HeldOut(saved(column("labels", judged), "b.csv"))
    split = read_multilabel(saved(column("labels", trained)), Reading(), held_out)
    assert (split.names, [each.labels for each in split.held_out]) == (list(names), labels)


@pytest.mark.parametrize("slip", ["", "[0, 1]", "[0, 1, 1, 0]", "[0, 2, 1]", "[0, 0.5, 1]"])
def test_one_slip_does_not_turn_marks_into_labels(table, slip):
    with pytest.raises(InputError, match="line 3: expected a 0 or 1 for each of 3 labels, as in the other"):
        multilabel_examples(table(column("labels", ["[0, 1, 1]", slip, "[1, 0, 0]"])))
    with pytest.raises(InputError, match=r"line 2: .* each of 3 labels, as in the training data"):
        multilabel_examples(table(column("labels", [slip, "[1, 0]"]), label_places=3))


def test_a_separator_that_may_be_part_of_a_name_is_settled_by_its_flag(table):
    for cells in ["a", "Food, drink;a"], ["a", "Food, drink", "a;b"]:
        with pytest.raises(InputError, match=r"line 3: .*',' or ';'.*--label-separator"):
            multilabel_examples(table(column("labels", cells)))
        assert (
            multilabel_examples(table(column("labels", cells), label_separator=";"))[1].labels[0]
            == "Food, drink"
        )
    assert [each.labels for each in multilabel_examples(table(column("labels", ["a,b", "b;c"])))] == [
        ("a", "b"),
        ("b", "c"),
    ]


def test_labels_in_columns_of_0_and_1(saved):
    path, reading = saved("text,Joy,fear,anger\na,1,0,1.0\nb,FALSE,0,0\n"), Reading(label="joy, fear,anger")
    split = read_multilabel(path, reading, HeldOut(share=0))
    assert split.names == ["Joy", "fear", "anger"]
    assert [each.labels for each in split.train] == [("Joy", "anger"), ()]
    with pytest.raises(InputError, match="line 2: 'fear' holds '2', expected 0 or 1"):
        read_multilabel(saved("text,joy,fear,anger\na,1,2,0\n"), reading, HeldOut(share=0))


def test_labels_that_cannot_be_learnt(saved):
    with pytest.raises(InputError, match=r"b\.csv, line 2: the label 'c' is not in"):
        read_multilabel(saved("text,tags\na,a;b\n"), Reading(), HeldOut(saved("text,tags\nb,a;c\n", "b.csv")))
    with pytest.raises(InputError, match="no row has a label"):
        read_multilabel(saved("text,tags\na,\n"), Reading(), HeldOut(share=0))


@pytest.mark.parametrize(
    ("cells", "scores"),
    [
        (["3.8", "-1", "2e-1", ".5", "−2", "３．５"], [3.8, -1, 0.2, 0.5, -2, 3.5]),
        (["3,8", "4,125", "0,125"], [3.8, 4.125, 0.125]),
        (["3.800", "5.000", "2"], [3.8, 5, 2]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1,234.5", "2,000", "1,20,000"], [1234.5, 2000, 120000]),
        (["1 234,5", "12'000", "1\xa0000"], [1234.5, 12000, 1000]),
        (["1,200,000", "250,000"], [1200000, 250000]),
    ],
)
def test_scores_however_they_are_spelled(table, caplog, cells, scores):
    assert [each.score for each in scored_examples(table(column("Rating", cells)))] == scores
    assert ("line 2: the point in the score '3.800' is read as a decimal" in caplog.text) == (
        "3.800" in cells
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *[
            (["1", cell], "line 3: the score .* is no number")
            for cell in ("n/a", "nan", "inf", "1e999", "1_0", "4/5")
        ],
        (["1", ""], "line 3: 'score' is empty"),
        (["1", "1,234"], "line 3: the score '1,234' could be 1.234 or 1234"),
        (["950", "1.200"], "line 3: the score '1.200' could be 1.2 or 1200"),
        (["1,5", "2.5", "1.200"], "line 4: the score '1.200' could be"),
        (["2", "2.0"], "every score is 2"),
    ],
)
def test_scores_that_are_refused(saved, cells, message):
    with pytest.raises(InputError, match=message):
        read_scored(saved(column("score", cells)), Reading(), HeldOut(share=0))


def test_a_row_of_totals_is_no_example(table):
    with pytest.raises(InputError, match="line 4: this score is the sum"):
        scored_examples(table("text,value\na,1\nb,2.5\nTotal,3.5\n"))
    assert len(scored_examples(table("text,value\na,1\nb,2.5\nc,3.5\n"))) == 3


def words(example):
    return [example.text[start:end] for start, end in example.spans]


WORDS, TAGS = [["Ada", "King", "#", '"'], ["in", "Rome"]], [["B-PER", "I-PER", "O", "O"], ["O", "B-LOC"]]
CONLL = 'Ada\tB-PER\nKing\tI-PER\n#\tO\n"\tO\n\nin\tO\nRome\tB-LOC\n'
TAGGED = {
    "tabs.conll": CONLL,
    "tab-between.tsv": CONLL.replace("\n\n", "\n\t\n"),
    "four-columns.txt": "-DOCSTART- -X- -X- O\n\n" + CONLL.replace("\t", " NN I-NP "),
    "comments.conll": "# id = 1\n" + CONLL.replace("\n\n", "\n\n\n# two words\n"),
    "header.tsv": "Word\tTag\n" + CONLL.replace("B-LOC", "b-LOC"),
    "commas.csv": CONLL.replace('"', '""""').replace("\t", ",").replace("\n\n", "\n,\n"),
    "windows.conll": CONLL.replace("\n", "\r\n").encode("utf-16"),
    "lists.jsonl": "".join(
        json.dumps({"id": 1, "tokens": words, "ner_tags": tags}) + "\n"
        for words, tags in zip(WORDS, TAGS, strict=True)
    ),
    "columns.json": json.dumps({"tokens": WORDS, "tags": TAGS}),
    "pandas.csv": 'tokens,tags\n"{}","{}"\n"{}","{}"\n'.format(
        *(str(each).replace('"', '""') for each in (WORDS[0], TAGS[0], WORDS[1], TAGS[1]))
    ),
    "spaces.csv": 'tokens,tags\n"Ada King # """,B-PER I-PER O O\nin Rome,O B-LOC\n',
    "spans-by-pandas.csv": 'text,entities\n"  Ada King #""","[(2, 10, \'PER\')]"\n'
    + f'in Rome,"{[{"start": 3, "end": 7, "label": "LOC"}]}"\n',
    "spans.jsonl": json.dumps({"text": 'Ada King #"', "entities": [{"start": 0, "end": 8, "label": "PER"}]})
    + '\n{"text": " in\\nRome", "entities": [[4, 8, "LOC"]]}',
}
TAGGED |= {
    f"{name}.csv": above + TAGGED["spaces.csv"]
    for name, above in {
        "title": "Our report,\n,\n",
        "sep": "sep=,\n",
        "most-titles": "Our report\n,\n" * (HEAD_ROWS - 1),
        "long-titles": ("Our report " * 100 + "\n") * 5,
    }.items()
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_form_gives_the_same_words_and_tags(table, name):
    found = tagged_examples(table(TAGGED[name], name))
    assert ([words(each) for each in found], [each.tags for each in found]) == (WORDS, TAGS)


@pytest.mark.parametrize("write", [repr, json.dumps, lambda items: str(np.array(items))])
def test_a_list_in_a_cell_gives_the_items_that_were_written(write):
    items = ["it's", 'a "b"', "' '", "\u200b", "c\\d", "two\nlines", "é, ]", "a long word " * 9]
    assert as_list(write(items)) == items


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("# id = 1\n1\tAda\tB-PER\n2\tleft\tO\n", "a.iob2", "line 2: the first column holds numbers"),
        (
            "id,words,labels\n" + "1,Ada,B-PER\n2,Rome,B-LOC\n" * 2,
            "a.csv",
            "line 1: the first column holds numbers",
        ),
        ("B-PER Ada\nO left\n", "a.bio", "line 1: the first column holds tags"),
        (
            '{"words": "Ada", "labels": "B-X"}\n{"words": "King", "labels": "I-X"}',
            "a.jsonl",
            "line 2: each row has one word",
        ),
    ],
)
def test_another_layout_of_words_and_tags_is_refused(table, content, name, message):
    with pytest.raises(InputError, match=message):
        tagged_examples(table(content, name))


def test_spans_count_pythons_characters(table, caplog):
    text = "😀 去東京 Rome's"
    record = {"text": text, "entities": [[3, 5, "LOC"], [6, 10, "LOC"]]}
    (found,) = tagged_examples(table(json.dumps(record), "a.jsonl"))
    assert words(found) == ["😀", "去", "東", "京", "Rome", "'", "s"] and found.spans == word_spans(text)
    assert found.tags == ["O", "O", "B-LOC", "I-LOC", "B-LOC", "O", "O"] and not caplog.text
    tagged_examples(table('{"text": "in Rome", "entities": [[3, 6, "LOC"]]}', "a.jsonl"))
    assert "line 1: a span starts or ends inside a word" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "2 words but 1 tag"),
        ({"text": "a" * (2**21 + 1), "entities": []}, "a text has more than 2,097,152 characters"),
        ({"tokens": ["a"], "tags": [None]}, "the word 'a' has an empty tag"),
        ({"text": "ab", "entities": [[1, 3, "X"]]}, "the span 1 to 3 is empty or outside its text"),
        ({"text": "ab", "entities": [[-1, 1, "X"]]}, "the span -1 to 1 is empty or outside"),
        ({"text": "a b", "entities": [[0, 3, "X"], [2, 3, "Y"]]}, "the span 2 to 3 overlaps"),
        ({"text": "ab", "entities": [{"start": 0, "label": "X"}]}, "got the entity"),
        (
            {"text": "a b", "entities": [{"start": 0, "end": 1, "label": "X", "text": "b"}]},
            "the span 0 to 1 holds 'a'",
        ),
    ],
)
def test_bad_tags_name_their_line(table, record, message):
    with pytest.raises(InputError, match=f"line 2: {message}"):
        tagged_examples(table("\n" + json.dumps(record), "a.jsonl"))


def test_the_names_of_tags(saved, table):
    path = saved(CONLL, "a.conll")
    assert read_tagged(path, Reading(), HeldOut(saved("a B-LOC\nb I-LOC\n", "b.conll"))).names == [
        *("O", "B-LOC", "B-PER", "I-PER", "I-LOC")
    ]
    with pytest.raises(InputError, match=r"b\.conll, line 1: the tag 'B-ORG' is not in"):
        read_tagged(path, Reading(), HeldOut(saved("a B-ORG\n", "b.conll")))
    with pytest.raises(InputError, match="line 2: got 'King', expected 2 columns"):
        tagged_examples(table(CONLL.replace("\tI-PER", ""), "a.conll"))


def test_rows_to_embed(table):
    def rows(*arguments, **reading):
        return [
            (e.text, e.pair, e.negatives, e.score) for e in embedding_examples(table(*arguments, **reading))
        ]

    assert (
        rows("id,Question,Answer\n1,a,b\n")
        == rows("x,y\na,b\n", text="x", pair="y")
        == [("a", "b", (), None)]
    )
    assert rows("anchor,positive,negative_1,Negative 2\na,b,[1],\n") == [("a", "b", ("[1]",), None)]
    lines = '{"query": "a", "passage": "b"}\n{"query": "c", "passage": "d", "negatives": ["e", "f"]}'
    assert rows(lines, "a.jsonl") == [("a", "b", (), None), ("c", "d", ("e", "f"), None)]
    assert rows("sentence1;sentence2;score\na;b;3,5\n") == [("a", "b", (), 3.5)]
    with pytest.raises(InputError, match="line 3: 'positive' is empty"):
        rows("anchor,positive\na,b\nc,\n")
    with pytest.raises(InputError, match="line 2: 'pos' holds a list of texts"):
        rows("query;pos\na;['b', 'c']\n")


@pytest.mark.parametrize(
    ("text", "label", "negatives", "score", "warning"),
    [
        ("query,passage,hard_negative,neg_2,negative_id,region\na,b,c,d,7,x", None, ("c", "d"), None, ""),
        ("query,passage,relevant\na,b,0", None, (), 0, ""),
        ("query,passage,is_selected\na,b,0", None, (), None, "'is_selected' is not read"),
        ("query,passage,gold\na,b,0", None, (), None, "'gold' is not read"),
        ("query,passage,negative,negative_score\na,b,c,0.5", None, ("c",), None, "'negative_score' is not"),
        ("query,passage,negative,label\na,b,c,0", None, ("c",), None, "'label' is not read"),
        ("query,passage,negative,label\na,b,c,0", "label", (), 0, "the negatives are not read"),
        ("premise,hypothesis,label\na,b,0", None, (), 0, "they teach the reverse"),
    ],
)
def test_no_negative_or_judgement_is_lost_without_a_word(
    table, caplog, text, label, negatives, score, warning
):
    (found,) = embedding_examples(table(text, label=label))
    assert (found.negatives, found.score) == (negatives, score)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("read", "text", "certain"),
    [
        (read_ranked, "query,passage,label\na,b,1\na,c,0\nd,e,1\nf,g,1\nf,h,0.5", "line 4: .* 2 of the 3"),
        (read_ranked, "query,passage,label\na,b,1\na,c,0", None),
        (read_embedding, "query,passage\na,b\na,c\nd,a", "line 2: .* 1 of the 2"),
        (read_embedding, "query,passage,negative\na,b,c", None),
    ],
)
def test_a_query_that_cannot_be_answered_wrongly_is_reported(saved, caplog, read, text, certain):
    read(path := saved(text), Reading(), HeldOut(path))
    assert re.search(f"{certain} queries", caplog.text) if certain else "MRR" not in caplog.text


def test_a_querys_rows_stay_together_and_can_be_judged(saved, table):
    rows = [
        f"q{query},p{passage},{int(passage == 0 and query % 2)}"
        for passage in range(4)
        for query in range(20)
    ]
    path = saved("query,passage,label\n" + "\n".join(rows))
    for seed in range(5):
        split = read_ranked(path, Reading(), HeldOut(seed=seed))
        queries = {each.text for each in split.held_out}
        assert len(split.held_out) == 8 and len(queries) == 2 and all(int(each[1:]) % 2 for each in queries)
    with pytest.raises(InputError, match="line 2: the query 'q0' has no relevant passage"):
        read_ranked(path, Reading(), HeldOut(path))
    split = read_embedding(saved("anchor,positive,x\n" + "\n".join(rows)), Reading(), HeldOut())
    assert not {each.text for each in split.train} & {each.text for each in split.held_out}
    with pytest.raises(InputError, match="line 2: the label is 3, expected one from 0 to 1"):
        ranked_examples(table("query,passage,label\na,b,3\n"))
