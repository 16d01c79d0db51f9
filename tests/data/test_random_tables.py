"""Random tables, written in random dialects, are read back as the same rows."""

import csv
import gzip
import io
import json
import random

import pytest

PIECES = [
    "card",
    "late",
    "Why",
    "13",
    "1,5",
    "é",
    "東京",
    "😀",
    "text",
    "label",
    *" ,;|\t\n\"'\\=#[{",
    ", ",
    "  ",
]
LABELS = ["pos", "neg", "007", "NA", "1.10", "a b", "x,y", "é"]


def random_rows(chance):
    def text():
        return f"a{''.join(chance.choices(PIECES, k=chance.randrange(8)))}{chance.choice('z?!')}"

    return [(text(), chance.choice(LABELS)) for _ in range(chance.randrange(1, 40))]


def random_records(chance, rows):
    text = chance.choice(["text", "Text", "Sentence", "REVIEW TEXT"])
    label = chance.choice(["label", "Category", "intent"])
    names = [text, label, *chance.sample(["id", "Created at", "note"], chance.randrange(4))]
    chance.shuffle(names)
    cells = (
        {text: a, label: b, "id": str(n), "note": chance.choice(["", "ok"])} for n, (a, b) in enumerate(rows)
    )
    return [{name: each.get(name, "2024-03-01") for name in names} for each in cells]


def delimited(chance, records):
    separator, file = chance.choice(",;|\t"), io.StringIO()
    file.write(chance.choice(["", "", "\n", "Export of tickets\n\n", f"sep={separator}\n"]))
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator="\n")
    padding = [""] * chance.choice([0, 0, 2])
    for cells in [records[0], *(record.values() for record in records)]:
        writer.writerow([*cells, *padding])
        file.write(chance.choices(["", "\n", f"{separator}\n"], [20, 1, 1])[0])
    return file.getvalue(), chance.choice([".csv", ".CSV", ".tsv" if separator == "\t" else ".csv"])


def in_json(chance, records):
    escapes = chance.random() < 0.5
    if chance.random() < 0.4:
        return "".join(json.dumps(record, ensure_ascii=escapes) + "\n" for record in records), ".jsonl"
    columns = {name: {str(i): record[name] for i, record in enumerate(records)} for name in records[0]}
    whole = chance.choice([records, {"data": records}, columns])
    return json.dumps(whole, ensure_ascii=escapes, indent=chance.choice([None, 1])), ".json"


def random_file(seed, write):
    """The rows, and the bytes and the name of a file that holds them."""
    chance = random.Random(seed)
    rows = random_rows(chance)
    text, suffix = write(chance, random_records(chance, rows))
    encoding = chance.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
    content = text.replace("\n", chance.choice(["\n", "\r\n", "\r"])).encode(encoding)
    return (
        (rows, gzip.compress(content), f"a{suffix}.gz")
        if chance.random() < 0.1
        else (rows, content, f"a{suffix}")
    )


@pytest.mark.parametrize("write", [delimited, in_json])
def test_random_tables_come_back(read, write):
    for seed in range(200):
        rows, content, name = random_file(seed, write)
        assert [(each.text, each.label) for each in read(content, name)] == rows, seed
        assert [each.text for each in read(content, name, labelled=False)] == [text for text, _ in rows], seed
