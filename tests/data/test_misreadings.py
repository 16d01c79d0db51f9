"""Files that could be misread give the clean file's rows, or a message that names the line and the flag."""

import csv

import pytest
from support.examples import TWO, rows, texts

from rawkernels.model._core.messages import InputError
from rawkernels.model._data import files
from rawkernels.model._data.columns import Reading
from rawkernels.model._data.labelled import read_labelled
from rawkernels.model._data.split import HeldOut
from rawkernels.model._data.tables import Table, read_texts


@pytest.mark.parametrize("separator", ",\t;")
def test_a_label_is_not_taken_for_the_name_of_the_texts(read, separator, caplog):
    content = "where is it,question\nit is late,statement\nwho came,question".replace(",", separator)
    with pytest.raises(InputError, match=r"line 1: .*'question' recurs as a value on line 3.*--header"):
        read(content, labelled=False)
    assert texts(read(content, labelled=False, header="text,label")) == [
        "where is it",
        "it is late",
        "who came",
    ]
    assert texts(read("id,text\n1,text\n2,more\n", labelled=False)) == ["text", "more"]
    assert not caplog.text
    with pytest.raises(InputError, match="'question' recurs"):
        read(content.replace("statement", "a statement of some fact"), labelled=False)
    read(content.rpartition("\n")[0], labelled=False)
    assert "line 1: took this for the header" in caplog.text and "--header" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "1,good day,text\n2,bad day,image\n3,so so,video",
        "hello,message\nit is so,call\nyes,call",
        "great,review\nbuy it,paid ad\nbuy more,paid ad",
        "hello,question\nbye,statement",
        "hello,text\nbye now,image",
        "review\ngood",
        "message,ham\nwin 100,spam\nsee you,ham",
    ],
)
def test_nor_is_one_that_does_not_recur(read, content, caplog):
    read("id,text\n1,yes\n2,yes", labelled=False)
    read("Created at,text\n1 May,yes\n2 May,no", labelled=False)
    read("text\nyes\nno", labelled=False)
    read("text,source\n今天天气很好,web\n谢谢,mail", labelled=False)
    assert not caplog.text
    read(content, labelled=False)
    assert "line 1: took this for the header" in caplog.text and "--header" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "text,label\n----,-----\ngood,pos\nbad,neg\n\n(2 rows affected)\n",
        " text | label\n------+------\n good | pos\n bad  | neg\n(2 rows)\n",
        "| text | label |\n|:---|---:|\n| good | pos |\n| bad | neg |\n",
    ],
)
def test_what_sql_clients_and_markdown_draw_is_no_row(read, content, caplog):
    assert texts(read("text\n---\n(2 rows)", labelled=False)) == ["---", "(2 rows)"]
    assert texts(read("text,label\n-,pos\n---,--")) == ["-", "---"] and not caplog.text
    assert rows(read(content)) == TWO
    assert texts(read(content, labelled=False)) == ["good", "bad"]
    assert "line 2: passed over" in caplog.text
    assert len(read(content, labelled=False, first_rules=True)) > 2


@pytest.mark.parametrize(
    ("content", "name"), [("id,text;;\n1,good;;", "text;;"), ("'id','text'\n'1','good'", "'text'")]
)
def test_marks_of_another_dialect_are_reported(read, content, name, caplog):
    read(content, labelled=False)
    assert f"line 1: the cells of {name!r} keep the marks" in caplog.text


def test_a_stray_quote_in_a_single_column_is_reported(read, caplog):
    read('text\n"Dear Sir,\nit broke"\n"See\norder 123456"\n"size 13"', labelled=False)
    assert not caplog.text
    read('text\n"good start\nfine\nscreen is 13"\nawful', labelled=False)
    assert "line 2: a quoted cell starts here whose lines look like rows" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"good start,pos\nfine,pos\nawful,neg\nscreen is 13",neg',
        'text, label\n"good start, pos\nscreen is 13", neg',
        'id;label;text\n1;pos;"good start\n2;pos;fine\n3;neg;screen is 13"',
        'id,text,label\n1,"good start,1\n2,fine,1\n3,screen is 13",0',
        'text,label\n"good for 5,1\nfine at 3,0\nscreen is 13",0',
        'text,label\n"good start,a\nfine at 3,1\nawful,b\nscreen is 13",c',
        'text,label\n"good start, pos\nfine, pos\nscreen is 13", neg',
        'text,label,note\n"good start,pos,\nscreen is 13",neg,',
    ],
)
def test_rows_that_a_stray_quote_joins_are_reported(read, content, caplog):
    assert len(read(content)) == 1
    assert "line 2: a quoted cell starts here whose lines look like rows" in caplog.text


@pytest.mark.parametrize(
    "text", ["Hello, you\nbye", "Dear Sir,\nit broke\nJo", "Hi,\nit broke", "I paid 1,000\nwhy", "\nwhy"]
)
def test_real_texts_of_several_lines_are_not(read, text, caplog):
    assert texts(read(f'text,label\n"{text}",pos\n')) == [text.strip()]
    assert not caplog.text


def test_a_spreadsheets_tsv_cell_may_hold_tabs_and_line_breaks(read):
    content = 'text\tlabel\n"one\ttwo\nthree"\tpos\n'
    assert rows(read(content, "a.tsv")) == [("one\ttwo\nthree", "pos")]
    assert texts(read('label\ttext\npos\t"one\ntwo\tthree"\n', "a.tsv")) == ["one\ntwo\tthree"]
    assert texts(read('id\ttext\n1\t"Stop\n2\tnow"\n', "a.tsv", False)) == ['"Stop', 'now"']
    assert texts(read('text\tlabel\n"a ""b""\tx\nc"\tx\n', "a.tsv")) == ['a "b"\tx\nc']
    assert len(read(content, "a.tsv", first_rules=True)) == 2
    assert texts(read('text\tid\tlabel\tnote\na\t1\tx\t\n"b\tc1"\t2\tx\t\n', "a.tsv")) == ["a", "b\tc1"]


@pytest.mark.parametrize("first_rules", [False, True])
def test_a_quote_in_a_title_does_not_take_in_the_header(read, first_rules):
    content = '"Export of tickets\n\n"label","text"\n"pos","good"\n"neg","bad"\n'
    assert rows(read(content, first_rules=first_rules)) == TWO


@pytest.mark.parametrize(
    "second", ["label,text\nneg,bad", "\ufeffLabel,Text\nneg,bad", "id,label,text\n1,neg,bad"]
)
def test_a_second_export_is_read_by_its_own_header(read, second, caplog):
    assert rows(read(f"text,label\ngood,pos\n{second}")) == TWO
    assert "line 3: this is a second header" in caplog.text


@pytest.mark.parametrize("second", ["sentence,category\nbad,neg", "id,sentence\n2,bad", "text;id\nbad;2"])
def test_a_second_header_of_other_names_or_separators_is_reported(read, second, caplog):
    read(f"text,id\ngood,1\n{second}", labelled=False)
    assert "line 3: this looks like a second header" in caplog.text


@pytest.mark.parametrize(
    ("content", "line"),
    [("Ticket ID;Text;Label\n1;good;pos", 1), ("Export\nTicket ID,Text\n1,good", 2), ("Text\ngood", 1)],
)
def test_a_table_in_a_text_file_says_how_to_get_its_texts(read, content, line, caplog):
    read(content, "a.txt", False)
    assert f"line {line}: this looks like part of a table" in caplog.text
    assert "--text-column 'Text'" in caplog.text
    assert texts(read(content, "a.txt", False, text="Text")) == ["good"]


@pytest.mark.parametrize(
    "content",
    [
        "ID;Nachricht\n1;gut so",
        "id,feedback\n1,good day\n2,bad\n",
        "a\tb\nc\td",
        "Review\ngood",
    ],
)
def test_so_does_a_table_of_any_names(read, content, caplog):
    read("Hello, you\nWell, then\n", "a.txt", False), read("It cost 1,5\nIt cost 2,5\n", "a.txt", False)
    assert not caplog.text
    read(content, "a.txt", False)
    assert "line 1: " in caplog.text and "--text-column" in caplog.text


@pytest.mark.parametrize("content", ['["a", "b"]', '[\n "a",\n "b"\n]'])
def test_an_array_in_a_text_file_says_how_to_get_its_texts(read, content, caplog):
    read(content, "a.txt", False)
    assert "line 1: " in caplog.text and "name the file .json" in caplog.text


def test_text_files_that_were_joined_lose_their_byte_order_marks(read):
    assert texts(read("\ufeffgood\n\ufeffbad\n", "a.txt", False)) == ["good", "bad"]


def test_a_tab_too_many_does_not_make_commas_the_separator(read):
    with pytest.raises(InputError, match="line 2: 3 cells under a header of 2"):
        read("pos\tgood, really\nneg\tbad\ttoo, really\n", header="label,text")


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("separator", "\t;|")
def test_a_file_without_a_header_is_not_split_at_its_sentences_commas(read, name, separator, caplog):
    found = read(f"pos{separator}good, really\nneg{separator}bad, really", name, header="label,text")
    assert rows(found) == [("good, really", "pos"), ("bad, really", "neg")]
    assert texts(read("pos,good; really\nneg,bad; really", name, header="label,text"))[0] == "good; really"
    assert not caplog.text
    read("pos;good,really", name, header="label,text")
    assert "line 1: split at ','" in caplog.text and "sep=;" in caplog.text


def test_an_empty_last_cell_hides_no_extra_one(read):
    for content in (
        "text,label,note\ngood,pos,\nbad, really,neg,",
        "text,label,note\ngood,pos,x\nbad, really,neg,",
        "text,label,a,b\ngood,pos,,\nbad, really,neg,,",
    ):
        with pytest.raises(InputError, match=r"line 3: \d cells under a header of"):
            read(content)
    assert rows(read("text,label,note\ngood,pos,a,\nbad,neg,b,")) == TWO
    assert rows(read("text,label,note\ngood,pos,a\nbad,neg,,")) == TWO
    assert texts(read("text,label,note\ngood,pos,a\nbad,neg,,", labelled=False)) == ["good", "bad"]
    with pytest.raises(InputError, match="line 3: 3 cells"):
        read("text,label\ngood,\nbad, really,", labelled=False)


@pytest.mark.parametrize(
    ("content", "reading"),
    [
        ("text,label,note\ngood,pos,x\nbad, really,neg", {}),
        ("Title\ntext;label;note\nbad; really;neg\ngood;pos", {}),
        ("id,text,note\n1,good\n2,bad, really", {"labelled": False}),
        ("Title\ntext,label,note\nbad, really,neg,\ngood, really,pos,", {}),
        ("label,text,text_pair,note\npos,a,b\nneg,a,bad, really", {}),
        ("good,pos\nfine,pos\nbad, really,neg", {"header": "text,label,note"}),
    ],
)
def test_a_missing_last_cell_hides_no_comma_of_a_sentence(read, content, reading, caplog):
    read(content, **reading)
    assert "line 3: a text ends at a" in caplog.text and "put the text in quotes" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "text, label, note\ngood, pos, x\nbad, neg",
        "text,label,note\ngood, pos, x\nbad, neg, y",
        "text,label\ngood,pos\nbad, neg",
        "id,text,label,note\n1, good,pos,\n2,bad,neg, y",
        'text,label,note\ngood, pos,x\nbad,neg,"a, b"',
    ],
)
def test_other_spaces_after_commas_get_no_note(read, content, caplog):
    assert rows(read(content)) == TWO and not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", " indented \r\n", " indented "),
        ("a.jsonl", '{"text": " indented\\n"}', " indented\n"),
        ("a.csv", 'id, text\n1, " indented\n"\n , \n', " indented\n"),
    ],
)
def test_a_text_to_embed_keeps_its_spaces(saved, name, content, expected):
    table = Table(saved(content, name), Reading())
    assert texts(read_texts(table, as_vectors=True)) == [expected]
    assert texts(read_texts(table)) == ["indented"]  # as a classifier saw it in training


def test_the_one_column_that_r_writes(read, caplog):
    content = '"x"\n"1" "good"\n"2" "bad"\n'
    assert texts(read(content, "a.txt", False, text="x")) == ["good", "bad"]
    read(content, "a.txt", False)
    assert "this looks like part of a table" in caplog.text and "--text-column" in caplog.text


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("separator", " \t,")
def test_tables_that_r_writes(read, name, separator):
    lines = [['"text"', '"label"'], ['"7"', r'"a \"good\" one"', '"pos"'], ['"b"', '"bad"', "0"]]
    content = "".join(separator.join(cells) + "\n" for cells in lines)
    assert rows(read(content, name)) == [('a "good" one', "pos"), ("bad", "0")]
    assert texts(read(content, name, False)) == ['a "good" one', "bad"]
    assert rows(read("text\tlabel\n1\tgood\tpos\n2\tbad\tneg\n", name)) == TWO


def test_a_text_that_r_writes_may_have_line_breaks(read):
    content = '"text" "label"\n"1" "very\ngood" "pos"\n"2" "bad" "neg"\n'
    assert rows(read(content)) == [("very\ngood", "pos"), ("bad", "neg")]
    assert texts(read(content, labelled=False)) == ["very\ngood", "bad"]


@pytest.fixture
def notes(saved, caplog):
    def notes(labels):
        content = "".join(f"text {row}\t{label}\n" for row, label in enumerate(labels * 2))
        read_labelled(saved("text\tlabel\n" + content), Reading(), HeldOut(share=0))
        return caplog.text

    return notes


@pytest.mark.parametrize("labels", ["0 1 -1", "pos neg -", "pos neg -1", "a b ?", "a b N/A", "0.0 1.0 -1.0"])
def test_a_mark_for_unlabelled_rows_is_named(notes, labels):
    assert f"line 4: {labels.split()[2]!r} is read as a label, on 2 rows" in notes(labels.split())


@pytest.mark.parametrize("labels", ["-1 1", "-2 -1 0 1 2", "+ - 0", "1 2 3 4 5", "none joy fear"])
def test_ordinary_labels_get_no_note(notes, labels):
    assert not notes(labels.split())


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["3.8", "4.25", "1"], "regress"),
        (["3,8", "4,25", "1"], "regress"),
        ([str(1000 * price) for price in range(30)], "regress"),
        (["a;b", "c"], "multilabel"),
        (["a, b", "a", "b"], "multilabel"),
        (["['a']", "['b']"], "multilabel"),
        (["1,2", "1", "2"], "multilabel"),
    ],
)
def test_labels_of_another_task_name_it(notes, labels, task):
    assert f"pass --task {task}" in notes(labels)


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("a.csv", "sentence1,sentence2,score\na,b,1", "regress"),
        ("a.csv", "anchor,positive\na,b", "embed"),
        ("a.csv", "text,tags\na,b", "multilabel"),
        ("a.jsonl", '{"tokens": ["a"], "ner_tags": ["O"]}', "tag"),
        ("a.conll", "Rome\tB-LOC\nis\tO\n", "tag"),
    ],
)
def test_columns_of_another_task_name_it(read, name, content, task):
    with pytest.raises(InputError, match=f"--task {task}"):
        read(content, name)


def test_queries_and_passages_name_the_reranker(read, caplog):
    read("query,passage,label\na,b,1\na,c,0")
    assert "--task rerank" in caplog.text


def test_a_text_column_that_is_left_out_or_joined_is_named(read, saved, caplog):
    content = "question,answer,label\nwhy,because,x\n"
    (
        read(content, text="question"),
        read(content, text="question", pair="answer"),
        read("id,text,label\n1,a,x"),
    )
    pairs = saved("sentence1,sentence2\na,b\n", "pairs.csv")
    list(read_texts(Table(pairs, Reading())))
    assert not caplog.text
    read(content)
    assert "'answer' is not read" in caplog.text and "--pair-column" in caplog.text
    read("Text 2,text,label\na,b,x\n")
    assert "'Text 2' is not read" in caplog.text
    list(read_texts(Table(pairs, Reading()), as_vectors=True))
    assert "'sentence1' and 'sentence2' are joined into one vector" in caplog.text
    read("text\na\n", labelled=False, trained=("subject",))
    assert "trained on the column 'subject'" in caplog.text


def test_limits_are_refused_with_their_line(read, monkeypatch):
    with pytest.raises(InputError, match="line 2: 70,001 cells, but the limit for a row is 65,536"):
        read("text,label\n" + "," * 70_000 + "a\n")
    monkeypatch.setattr(files, "MAX_CHARACTERS", 100)
    assert len(read("a\n" + "b" * 100 + "\n", "a.txt", False)) == 2
    with pytest.raises(InputError, match=r"line 2: more than .* characters, the limit"):
        read("a\n" + "b" * 101, "a.txt", False)
    assert csv.field_size_limit() >= 2**26


def test_a_long_quoted_cell_is_read(read):
    text = 'a "b", c\n' * 100_000 + "d"
    assert texts(read('text,label\n"' + text.replace('"', '""') + '",x\n')) == [text]
