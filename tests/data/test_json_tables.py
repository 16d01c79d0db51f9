"""Tables in JSON, in the shapes that programs and pandas write."""

import json

import pytest
from support.examples import TWO, rows, texts

from rawkernels.model._core.messages import InputError
from rawkernels.model._data import files, json_records

RECORDS = [{"text": text, "label": label} for text, label in TWO]
SHAPES = {
    "wrapped": {"data": RECORDS},
    "described": {"description": "Two reviews", "version": 1, "data": RECORDS},
    "wrapped twice": {"result": {"count": 2, "reviews": RECORDS}},
    "beside a message": {"message": "OK", "label": "v1", "tickets": RECORDS},
    "wrapped beside a message": {"message": "OK", "label": "v1", "data": {"items": RECORDS}},
    "in a result": {"message": "OK", "label": "v1", "result": {"items": RECORDS}},
    "columns": {"text": {"0": "good", "1": "bad"}, "label": {"1": "neg", "0": "pos"}},
    "index": dict(enumerate(RECORDS)),
    "split": {"columns": ["text", "label"], "index": [0, 1], "data": TWO},
    "table": {"schema": {"fields": [{"name": "text"}]}, "data": RECORDS},
    "lists": {"text": ["good", "bad"], "label": ["pos", "neg"]},
    "pages": [RECORDS[:1], [], RECORDS[1:]],
    "beside a status": {"status": 200, "data": {"items": RECORDS}},
    "a sheet's range": {"range": "A1:B3", "values": [["text", "label"], *TWO]},
    "rows": [["text", "label"], *TWO],
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_json_tables_of_every_shape(read, shape, indent):
    assert rows(read(json.dumps(SHAPES[shape], indent=indent), "a.json")) == TWO


@pytest.mark.parametrize("shape", SHAPES)
def test_a_json_table_on_one_line_may_be_longer_than_a_line(read, shape, monkeypatch):
    for module in files, json_records:
        monkeypatch.setattr(module, "MAX_CHARACTERS", 20)
    assert rows(read(json.dumps(SHAPES[shape]), "a.json")) == TWO


def test_other_json(read):
    for content in (
        '["good", "bad"]',
        '"good"\n"bad"\n',
        '{"texts": ["good", "bad"]}',
        '{"all": ["good", "bad"]}',
        '{"0": "good", "1": "bad"}',
        '{"name": "text", "index": [0, 1], "data": ["good", "bad"]}',
        '{"message": "OK", "data": ["good", "bad"]}',
        json.dumps({"query": "cards", "hits": RECORDS}),
    ):
        assert texts(read(content, "a.json", False)) == ["good", "bad"]
    assert rows(read(json.dumps(TWO), "a.json", header="text,label")) == TWO
    assert rows(read('{"text": "a", "label": "b", "by": [{"text": "c"}], "x": NaN}', "a.json")) == [
        ("a", "b")
    ]
    for content, message in [
        (json.dumps({"train": RECORDS, "test": RECORDS}), "line 1: the rows could be 'train' or 'test'"),
        (json.dumps({"data": [*RECORDS, {"text": "a", "label": ""}]}), "record 3: the label is empty"),
        ('{"text": ["a", "b"], "label": ["x"]}', "differ in length"),
        ('[\n"a",\nb\n]', "line 3: this record is not valid JSON"),
        (json.dumps(TWO), "record 1: a list of 2 values; name each with --header"),
    ]:
        with pytest.raises(InputError, match=message):
            read(content, "a.json")
    with pytest.raises(InputError, match="line 1: a list of 2 values"):
        read('["a", "b"]\n["c", "d"]\n', "a.jsonl", False)


@pytest.mark.parametrize(
    "record",
    [
        {"text": "good", "items": [{"sku": 1}]},
        {"text": "good", "results": [{"text": "other"}]},
        {"body": "good", "items": [{"sku": 1}], "replies": [{"body": "other"}]},
        {"body": "good", "data": [{"sku": 1}]},
    ],
)
def test_a_lone_record_is_a_row_whatever_it_holds(read, record):
    assert texts(read(json.dumps(record), "a.jsonl", False)) == ["good"]


@pytest.mark.parametrize("layout", ["{}\n{}\n{}\n", "[{}, {}, {}]", '{{"pages": [{}, {}, {}]}}'])
@pytest.mark.parametrize("beside", [{"message": "OK"}, {"page": 1}])
@pytest.mark.parametrize("labelled", [False, True])
def test_pages_give_their_rows(read, layout, beside, labelled):
    for tables in ([], RECORDS[:1], RECORDS[1:]), (RECORDS[0], {"items": RECORDS[1:]}, []):
        content = layout.format(*(json.dumps(beside | {"data": table}) for table in tables))
        assert [(each.line, each.text) for each in read(content, "a.json", labelled)] == [
            (1, "good"),
            (2, "bad"),
        ]


@pytest.mark.parametrize("column", [None, "text"])
def test_pages_of_texts(read, column):
    content = '{"message": "OK", "data": ["good"]}\n{"message": "OK", "data": ["bad"]}'
    assert texts(read(content, "a.jsonl", False, text=column)) == ["good", "bad"]


def test_a_page_without_its_rows_is_refused(read):
    with pytest.raises(InputError, match="line 2: other pages have their rows in 'data'"):
        read(json.dumps({"data": RECORDS}) + '\n{"error": "too many requests"}', "a.jsonl")


@pytest.mark.parametrize(("name", "own"), [("query", ["cards", "loans"]), ("question", ["why"])])
def test_rows_within_a_row_are_named(read, name, own, caplog):
    content = "\n".join(json.dumps({name: text, "hits": RECORDS}) for text in own)
    assert texts(read(content, "a.jsonl", False, text=name)) == own
    assert texts(read(content, "a.jsonl", False, text="text")) == ["good", "bad"] * len(own)
    assert not caplog.text
    assert texts(read(content, "a.jsonl", False)) == own
    assert f"line 1: the texts could be {name!r} or in the rows of 'hits'" in caplog.text


def test_pages_whose_texts_have_no_usual_name_are_not_passed_over_in_silence(read, caplog):
    content = '{"message": "OK", "data": [{"headline": "good"}]}\n' * 2
    assert texts(read(content, "a.jsonl", False, text="headline")) == ["good"] * 2
    assert not caplog.text
    read('{"message": "OK", "data": [["good", "pos"]]}', "a.jsonl", False)
    assert "--text-column" in caplog.text
    caplog.clear()
    read(content, "a.jsonl", False)
    assert (
        "line 1: the texts could be 'message' or in the rows" in caplog.text
        and "--text-column" in caplog.text
    )


def test_what_else_a_row_holds_is_no_page(read, caplog):
    for held in [1, 2], [{"sku": 1}], {"a": [{}], "b": [{}]}, []:
        assert (
            texts(read(f"{json.dumps({'review': 'good', 'data': held})}\n" * 2, "a.jsonl", False))
            == ["good"] * 2
        )
    assert not caplog.text
    with pytest.raises(InputError, match="line 1: no text column among 'headline'"):
        read(f"{json.dumps({'headline': 'a', 'replies': RECORDS})}\n" * 2, "a.jsonl", False)


def test_lists_of_cells_are_checked_as_a_table_is(read, caplog):
    assert rows(read('["good", "pos"]', "a.jsonl", header="text,label")) == TWO[:1]
    assert rows(read(json.dumps([["text", "label"], TWO[0], ["text", "label"], TWO[1]]), "a.json")) == TWO
    assert "record 3: passed over a repeat of the header" in caplog.text
    read('["hello", "question"]\n["bye", "statement"]', "a.jsonl", False)
    assert "line 1: took this for the header" in caplog.text


@pytest.mark.parametrize(
    ("content", "name", "advice"),
    [
        (json.dumps(json.dumps(RECORDS)), "a.json", "encode it only once"),
        (repr(RECORDS[0]), "a.txt", "save it as JSON"),
    ],
)
def test_records_that_are_read_as_texts_are_reported(read, content, name, advice, caplog):
    assert len(read(content, name, False)) == 1
    assert " 1: this " in caplog.text and advice in caplog.text


def test_joined_objects_may_start_with_any_name(read):
    content = "".join(json.dumps({":id": 1} | record, indent=1) for record in RECORDS)
    assert rows(read(content, "a.json")) == TWO


@pytest.mark.parametrize(
    "layout", ["{}\n{}", "{}{}", "{},\n{},\n", "[{}, {},]", "[{}]\n\ufeff[{}]", "{},\n{}\n]"]
)
@pytest.mark.parametrize("indent", ["", "\n"])
def test_json_that_strict_parsers_refuse(read, layout, indent):
    first = f'{{{indent}"text": "a\tb\\ud83d", "label": 1.10, "n": NaN}}'
    found = read(layout.format(first, '{"text": "c", "label": 1e3}'), "a.json")
    assert rows(found) == [("a\tb\ufffd", "1.10"), ("c", "1e3")]


def test_a_gap_in_an_array_of_texts_keeps_its_place(read):
    assert texts(read('["good", null, "bad"]', "a.json", False)) == ["good", "", "bad"]


def test_a_document_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_DOCUMENT", 20)
    with pytest.raises(InputError, match=r"line 1: .* is 20 characters; write one record on each line"):
        read(json.dumps(RECORDS, indent=1), "a.json")


@pytest.mark.parametrize("text", ['}{"a', "},]", "} {", '}\n[{"a": 1},\n]', "{{"])
def test_punctuation_in_a_text_is_kept_and_moves_no_line(read, text):
    record = json.dumps({"text": text, "label": "x", "by": [{"a": {}}, {"b": [[], [{}]]}]}, indent=1)
    record, height = record.replace("\\n", "\n"), record.count("\n") + text.count("\n") + 1
    found = read(f"[{record},\n{record},]\n{record}{record}\n[]", "a.json")
    assert texts(found) == [text] * 4
    assert [each.line for each in found] == [1, 1 + height, 1 + 2 * height, 3 * height]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n{"text": b}\n]', "line 3: this record is not valid JSON .*'b}"),
        ('{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: this record is not valid JSON"),
        ('{"text": "a", "by": [\n{"text": "b"}\n', "line 1: the file ends before"),
    ],
)
def test_broken_json_is_refused_with_its_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, "a.json", False)
