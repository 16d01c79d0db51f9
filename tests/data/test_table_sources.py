"""Parquet, workbooks, folders of texts and tables in memory give what a CSV file does."""

import datetime
import sys
import zipfile

import numpy as np
import pytest
from support.packages import needs
from support.training_runs import assert_same_run, labelled_rows, small_run

from rawkernels.model import predict, train
from rawkernels.model._core.messages import InputError
from rawkernels.model._data import sources
from rawkernels.model._data.columns import Reading
from rawkernels.model._data.labelled import labelled_examples
from rawkernels.model._data.multilabel import multilabel_examples
from rawkernels.model._data.tables import Table, read_texts
from rawkernels.model._data.tagged import tagged_examples

COLUMNS = {"ID": [7, None], "Text": ["good\nreally", "=1+1"], "label": [1, 0]}
RECORDS = [dict(zip(COLUMNS, values, strict=True)) for values in zip(*COLUMNS.values(), strict=True)]


def parquet(folder):
    needs("pyarrow.parquet").write_table(needs("pyarrow").table(COLUMNS), folder / "a.parquet")
    return folder / "a.parquet"


def workbook(folder, rows=None):
    book = needs("openpyxl").Workbook()
    book.active.append(["What this is about"])
    sheet = book.create_sheet("Tickets")
    for row in rows or [COLUMNS, *map(dict.values, RECORDS)]:
        sheet.append(list(row))
    for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    book.save(folder / "a.XLSX")
    return folder / "a.XLSX"


SOURCES = {
    "parquet": parquet,
    "workbook": workbook,
    "dictionaries": lambda _: RECORDS,
    "pandas": lambda _: needs("pandas").DataFrame(COLUMNS, index=[5, 3]),
    "pandas with NA": lambda _: needs("pandas").DataFrame(COLUMNS).convert_dtypes(),
    "polars": lambda _: needs("polars").DataFrame(COLUMNS),
    "datasets": lambda _: needs("datasets").Dataset.from_dict(COLUMNS).with_format("numpy"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_examples(tmp_path, name):
    found = labelled_examples(Table(SOURCES[name](tmp_path), Reading(keep=("id",))))
    assert [(each.text, each.label, each.kept) for each in found] == [
        ("good\nreally", "1", {"id": "7"}),
        ("=1+1", "0", {"id": ""}),
    ]


def test_a_workbook_is_read_as_people_lay_it_out(tmp_path, caplog):
    rows = [
        ["Tickets of March"],
        [],
        [None, "Text", "Label", "Day"],
        [None, 1.5, True, datetime.date(2024, 3, 1)],
    ]
    table = Table(workbook(tmp_path, [*rows, [], [None, "b", "x"]]), Reading(keep=("Day",)))
    assert [(each.line, each.text, each.label, each.kept["Day"]) for each in labelled_examples(table)] == [
        (4, "1.5", "true", "2024-03-01"),
        (6, "b", "x", ""),
    ]
    assert "read the sheet 'Tickets', and passed over 'Sheet'" in caplog.text
    with pytest.raises(InputError, match="row 5: the label is empty"):
        labelled_examples(Table(workbook(tmp_path, [*rows, [None, "b"]]), Reading()))


def test_a_data_sets_classes_have_their_names(tmp_path):
    datasets = needs("datasets", "4")
    names = datasets.ClassLabel(names=["O", "B-LOC"])
    columns = {"text": ["a"], "label": [1], "tokens": [["in", "Rome"]], "ner_tags": [[0, 1]]}
    data = (
        datasets.Dataset.from_dict(columns)
        .cast_column("label", names)
        .cast_column("ner_tags", datasets.List(names))
    )
    data.to_parquet(tmp_path / "a.parquet")
    for source in data, tmp_path / "a.parquet":
        assert labelled_examples(Table(source, Reading()))[0].label == "B-LOC"
        assert tagged_examples(Table(source, Reading()))[0].tags == ["O", "B-LOC"]


def test_a_frames_cells_may_be_arrays_or_narrow_numbers():
    frame = needs("pandas").DataFrame({"text": ["a", None], "tags": [np.array(["x", "y"]), []]})
    assert [(e.text, e.labels) for e in multilabel_examples(Table(frame, Reading()))] == [
        ("a", ("x", "y")),
        ("", ()),
    ]


def test_a_folder_for_each_label(tmp_path, caplog):
    for name, text in {
        "pos/a.txt": "good\n\nreally\n",
        "neg/more/b": "bad",
        "neg/.c": "",
        "README.md": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    table = Table(tmp_path, Reading(keep=("file",)))
    found = [(each.text, each.label, each.kept["file"]) for each in labelled_examples(table)]
    assert found == [("bad", "neg", "neg/more/b"), ("good\n\nreally", "pos", "pos/a.txt")]
    assert "passed over 1 file" in caplog.text
    (tmp_path / "pos/a.txt").write_text("")
    changed = Table(tmp_path, Reading())
    labelled_examples(changed)
    assert changed.digest != table.digest and "a.txt: kept 1 row with an empty text" in caplog.text
    with pytest.raises(InputError, match=r"no sub-folder.*--task mlm"):
        Table(tmp_path / "pos", Reading())


@pytest.mark.parametrize(("suffix", "module"), [("parquet", "pyarrow.parquet"), ("xlsx", "openpyxl")])
def test_a_damaged_file_or_a_missing_library_is_named(saved, monkeypatch, suffix, module):
    needs(module)
    table = Table(saved("text\na\n", f"a.{suffix}"), Reading())
    with pytest.raises(InputError, match=f"a.{suffix} cannot be read as"):
        list(read_texts(table))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"rawkernels\[{suffix}\]"):
        list(read_texts(table))


@pytest.mark.parametrize(("source", "step"), [(parquet, "_mappings"), (workbook, "find_header")])
def test_a_fault_of_ours_is_not_blamed_on_the_file(tmp_path, monkeypatch, source, step):
    table = Table(source(tmp_path), Reading())
    monkeypatch.setattr(sources, step, None)
    with pytest.raises(TypeError, match="not callable"):
        list(read_texts(table))


def test_a_workbook_that_breaks_off_within_a_sheet_is_damaged(tmp_path):
    with zipfile.ZipFile(workbook(tmp_path)) as whole, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name).partition(b"</sheetData>")[0])
    with pytest.raises(InputError, match=r"cut\.xlsx cannot be read as xlsx"):
        list(read_texts(Table(tmp_path / "cut.xlsx", Reading())))


def test_kept_columns_are_named_and_stay_as_they_are(read):
    assert read('{"text": "a", "n": 1.10, "m": [true]}\n{"text": "b"}', "a.jsonl", False, keep=("n", "m"))[
        0
    ].kept == {
        "n": "1.10",
        "m": "[true]",
    }
    with pytest.raises(InputError, match="line 2: no column is called 'day'"):
        read("id,text\n007,a\n", labelled=False, keep=("id", "day"))


@pytest.mark.parametrize("task", ["classify", "mlm"])
def test_a_frame_trains_and_resumes_as_its_file_does(tmp_path, task):
    settings = small_run(tmp_path, task, max_steps=2, resume=True)
    settings["eval"] = settings["data"]
    frame = needs("pandas").DataFrame(labelled_rows(50), columns=["text", "label"])
    train(**settings)
    in_memory = settings | {"data": frame, "eval": frame, "out": tmp_path / "frame"}
    metrics = train(**in_memory)
    assert_same_run(tmp_path / "frame", tmp_path / "out")
    assert train(**in_memory | {"data": frame.to_dict("records")}) == metrics
    with pytest.raises(ValueError, match="DATA has changed"):
        train(**in_memory | {"data": frame[1:]})
    if task == "classify":
        assert [each.text for each in predict(metrics["out"], frame, backend="numpy")] == list(frame["text"])
