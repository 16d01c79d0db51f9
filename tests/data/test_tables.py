"""Labelled files as people save them."""

import bz2
import gzip
import json
import lzma
import tarfile

import pytest
from support.training_runs import labelled_rows, write_csv

from rawkernels.model._core.messages import InputError
from rawkernels.model._data.columns import Reading
from rawkernels.model._data.labelled import read_labelled
from rawkernels.model._data.split import HeldOut

EXPECTED = [("Café, 5 €", "007"), ('She said "no"\nand left', "NA"), ("plain; a|b", "1.10")]
PLAIN = 'text,label\n"Café, 5 €",007\n"She said ""no""\nand left",NA\n"plain; a|b",1.10\n'
RECORDS = [{"id": 1, "Text": text, "LABEL": label} for text, label in EXPECTED]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def separated(separator):
    return PLAIN.replace('",', f'"{separator}').replace("text,", f"text{separator}")


SAVED = {
    "plain.csv": PLAIN,
    "semicolons.csv": separated(";"),
    "pipes.csv": separated("|"),
    "tabs.tsv": separated("\t"),
    "excel-unicode.txt": separated("\t").replace("\n", "\r\n").encode("utf-16"),
    "hint.csv": "sep=;\n" + separated(";"),
    "mark.csv": PLAIN.encode("utf-8-sig"),
    "utf-16-without-mark.csv": PLAIN.encode("utf-16-be"),
    "utf-32.csv": PLAIN.encode("utf-32"),
    "windows.csv": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": PLAIN.replace("\n", "\r"),
    "blank-rows.csv": "\n,\n" + PLAIN.replace("007\n", "007\n\n,\n  \n") + "\n\n",
    "title.csv": "Support tickets, March 2024\n\n" + PLAIN,
    "title-like-a-column.csv": "Review,\n" + PLAIN,
    "two-titles.csv": "Support tickets,\nExported on Monday\n" + PLAIN,
    "case-and-spaces.csv": PLAIN.replace("text,label", " TEXT , Label").replace('",', '", '),
    "other-names.csv": PLAIN.replace("text,label", "Sentence,Category"),
    "trailing-separators.csv": PLAIN.replace("label", "label,,").replace("007", "007,,"),
    "break-in-a-name.csv": PLAIN.replace("label", 'label,"Checked\nby"'),
    "joined.csv": PLAIN.replace("007\n", "007\n\ufefftext,label\n"),
    "no-last-newline.csv": PLAIN.rstrip(),
    "ZIPPED.CSV.GZ": gzip.compress(PLAIN.encode()),
    "lines.jsonl": LINES,
    "numbers.jsonl": LINES.replace('"1.10"', "1.10"),
    "other-case.jsonl": LINES.replace("Text", "text", 1),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "array.json": json.dumps(RECORDS, indent=2),
    "no-suffix": LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_examples(read, name):
    assert [(each.text, each.label) for each in read(SAVED[name], name)] == EXPECTED


def test_examples_know_their_lines(read):
    assert [each.line for each in read("A title\n\n" + PLAIN)] == [4, 5, 7]
    assert read('id,"a\nb",text,label\n1,2,a,x\n')[0][:4] == (3, "a", None, "x")
    assert [each.line for each in read(json.dumps(RECORDS, indent=2), "a.json")] == [2, 7, 12]


def test_json_records_cross_the_reading_buffer(read):
    texts = [f"é{'x' * (i * 37 % 501)}" for i in range(2000)] + ["y" * 300_000, "z"]
    found = read("".join(json.dumps({"text": text, "label": True}) + "\n" for text in texts), "a.jsonl")
    assert [(e.line, e.text, e.label) for e in found] == [(i, t, "true") for i, t in enumerate(texts, 1)]


def test_half_an_emoji_in_json_is_replaced(read):
    assert read('{"text": "cut \\ud83d", "label": 1}', "a.jsonl")[0].text == "cut \ufffd"


@pytest.mark.parametrize("texts", [['"Stop', 'now"'], ['"Stop," he said', 'a 5" disk']])
def test_stray_quotes_in_tsv_are_text(read, texts):
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert [each.text for each in read(content, "a.tsv")] == texts


def test_pairs_and_flags(read):
    assert read("Sentence 1,Sentence 2,label\na,b,x\n")[0][1:4] == ("a", "b", "x")
    assert read("p,q,y,text\na,b,x,c\n", text="P", pair="q", label="y")[0][1:4] == ("a", "b", "x")
    assert read("x;a, b\ny;c\n", header="label,text")[0][:4] == (1, "a, b", None, "x")
    assert read("text,label\nПривет,x\n".encode("cp1251"), encoding="cp1251")[0].text == "Привет"


def test_unlabelled_files_keep_their_commas(read, caplog):
    assert [each.text for each in read('text\na, b\n"c\nd"\n', labelled=False)] == ["a, b", "c\nd"]
    assert [each[:2] for each in read("text\n\na, b\n", "a.txt", False)] == [(1, "text"), (3, "a, b")]
    assert "1 blank line" in caplog.text


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_texts_to_predict(read, name):
    assert [each.text for each in read(SAVED[name], name, labelled=False)] == [text for text, _ in EXPECTED]


def test_a_single_column_loses_no_row(read, caplog):
    found = read('text\na\n""\nText\nquestion, comment\n\n', labelled=False)
    assert [each.text for each in found] == ["a", "", "Text", "question, comment"]
    assert not caplog.text
    assert len(read("text\na\n\nb\n", labelled=False)) == 2 and "1 blank row" in caplog.text


def test_a_list_of_words_loses_none_to_one_that_names_a_column(read):
    with pytest.raises(InputError, match="line 1: this could be a row of data"):
        read("apple\npear\nquestion\nplum\n", labelled=False)
    assert len(read("apple\npear\nquestion\nplum\n", labelled=False, header="text")) == 4


def test_a_title_or_a_sentence_is_no_header(read):
    assert [each.text for each in read("Review\nid,text\n1,a\n", labelled=False)] == ["a"]
    assert [each.text for each in read("Question, anyone?\n", "a.txt", False)] == ["Question, anyone?"]


REFUSED = [
    (gzip.compress(tarfile.TarInfo("a.csv").tobuf()), "is application/x-tar"),
    (bz2.compress(PLAIN.encode()), "is application/x-bzip2"),
    (lzma.compress(PLAIN.encode()), "is application/x-xz"),
    (bytes(range(256)), "line 3: this is not valid cp1252.*--encoding"),
    ("text,label\na,x\nb, c,y\n", "line 3: 3 cells under a header of 2"),
    ("text,label\na,x\nb\n", "line 3: the row ends before its 'label'"),
    ("text,label\na,x\nb,\n", "line 3: the label is empty"),
    ('text,label\na,x\n"b,y\nc,z\n', "line 3: a quoted cell does not end"),
    ('text,label\n"a,x\n"b, c",y\n', "line 2: a quoted cell does not end"),
    ("review,comment,label\na,b,x\n", "line 1: the text could be 'review' or 'comment'"),
    ("text,topic,intent\na,b,x\n", "line 1: the label could be 'topic' or 'intent'"),
    ("text,label,Label\na,b,x\n", "line 1: the label could be 'label' or 'Label'"),
    ("text,y\na,x\n", "line 1: no label column among 'text', 'y'; name it with --label-column"),
    ("hello,x\nhow,question\n", "line 1: no text column.*--header"),
    ("a,x\nb,y\ntext,label\nz,x\n", "line 1: this could be a row of data, but line 3 reads as the header"),
    ("Tickets, 2024\n\na,x\n\ntext,label\nz,x\n", "line 3: this could be a row of data"),
    ("hello,greeting\nquestion,topic\nbye,greeting\n", "line 1: this could be a row of data"),
    ("\n\n", "is empty"),
    (("text,label\n" + "é,x\n" * 70_000).encode("utf-16") + b"\0", "line 70002: this is not valid utf-16"),
    (b"PK\x03\x04", "zip; save it as CSV"),
    (gzip.compress(PLAIN.encode())[:-9], "gzip data is damaged"),
]
REFUSED_JSON = [
    ("[" + LINES.replace("\n", ",\n"), "line 4: the file ends before its array"),
    (LINES + '{"text": "a", "text_pair": "b", "label": 1}', "line 4: this record holds a pair"),
    (LINES + '{"text": "a", "label": }\n', "line 4: this record is not valid JSON"),
    (LINES + '{"text": "a', "line 4: this record is not valid JSON"),
    (LINES + '{"text": "a"}\n', "line 4: no column is called 'LABEL'"),
    (LINES + '{"text": "a", "label": null}\n', "line 4: the label is empty"),
    ('{"text": "a", "label": ["x", "y"]}\n', "line 1: 'label' holds several values"),
    (LINES + '{"text": ' + "[" * 200_000, "line 4: this record is nested too deeply"),
    (LINES + '"a"\n', "line 4: expected an object"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.csv", *case) for case in REFUSED] + [("a.jsonl", *case) for case in REFUSED_JSON],
    ids=range(len(REFUSED + REFUSED_JSON)),
)
def test_what_is_ambiguous_names_the_file_line_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_the_split_is_stratified_and_loses_nothing(tmp_path):
    rows = [*sorted(labelled_rows(90), key=lambda row: row[1]), ("only one", "rare")]
    path = write_csv(tmp_path / "a.csv", ["text", "label"], rows)
    split = read_labelled(path, Reading(), HeldOut())
    train, held_out, names = split.train, split.held_out, split.names
    assert names == ["NA", "fruit", "rare", "007"]
    assert sorted(each.line for each in train + held_out) == list(range(2, 93))
    counts = [sum(each.label == name for each in held_out) for name in ("007", "NA", "fruit")]
    assert min(counts) == 3 and sum(counts) in (9, 10)
    assert "rare" in {each.label for each in train}
    assert held_out != read_labelled(path, Reading(), HeldOut(seed=1)).held_out


def test_doubtful_labels_and_empty_texts_are_reported(tmp_path, caplog):
    rows = [("a", "Spam"), ("", "ham"), ("c", "spam"), ("d", "Spam")]
    data = read_labelled(write_csv(tmp_path / "a.csv", ["text", "label"], rows), Reading(), HeldOut(share=0))
    assert len(data.train) == 4
    assert "line 3: kept 2 labels with only one example, starting with 'ham'" in caplog.text
    assert "line 3: kept 1 row with an empty text" in caplog.text
    assert "line 4: the label 'spam' counts apart from 'Spam' on line 2" in caplog.text


def test_labels_that_cannot_be_learnt_are_refused(tmp_path):
    path = write_csv(tmp_path / "a.csv", ["text", "label"], [("a", "x"), ("b", "y")])
    other = write_csv(tmp_path / "b.csv", ["text", "label"], [("a", "z"), ("b", "z")])
    with pytest.raises(InputError, match=r"b\.csv, line 2: the label 'z' is not in"):
        read_labelled(path, Reading(), HeldOut(other))
    with pytest.raises(InputError, match="every label is 'z'"):
        read_labelled(other, Reading(), HeldOut())
