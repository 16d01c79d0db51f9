"""The held-out part."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.training_runs import labelled_rows, small_run, write_csv

from rawkernels import get_backend
from rawkernels.model import train
from rawkernels.model._data.columns import Reading
from rawkernels.model._data.labelled import read_labelled
from rawkernels.model._data.split import HeldOut
from rawkernels.model._tasks._settings import Settings
from rawkernels.model._training.job import prepare

FIRST = [2, 4, 10, 24, 25, 35, 50, 73]  # the lines that the first release held out of `repeated`


def repeated(path):
    random = np.random.default_rng(0)
    spellings = ("text {}", "text {}", "Text {}", "text  {}")
    rows = [(each.format(i), random.choice(["a", "b"])) for each in spellings for i in range(20)]
    return write_csv(path, ["text", "label"], rows)


@pytest.mark.parametrize("seed", range(3))
def test_no_held_out_text_is_trained_on(tmp_path, seed, caplog):
    split = read_labelled(repeated(tmp_path / "a.csv"), Reading(), HeldOut(seed=seed))
    trained, held = ({each.text.split()[1] for each in part} for part in (split.train, split.held_out))
    assert not trained & held
    assert len(split.train) + len(split.held_out) == 80 and 8 <= len(split.held_out) <= 12
    assert "line 22: kept 60 rows whose text came before, as this one's did on line 2" in caplog.text


def test_the_first_rules_hold_out_the_rows_that_they_did(tmp_path):
    split = read_labelled(repeated(tmp_path / "a.csv"), Reading(first_rules=True), HeldOut())
    assert [each.line for each in split.held_out] == FIRST


def test_without_repeats_the_rules_agree(tmp_path):
    path = write_csv(tmp_path / "a.csv", ["text", "label"], [(i, i % 7 % 3) for i in range(200)])
    first, second = (read_labelled(path, Reading(first_rules=old), HeldOut()) for old in (True, False))
    assert first.held_out == second.held_out


def test_a_run_keeps_the_rules_that_it_began_with(tmp_path):
    settings = small_run(tmp_path, max_steps=1, resume=True, held_out=0.125)
    repeated(settings["data"])
    record = Path(train(**settings)["out"], "run.json")
    content = json.loads(record.read_text())

    def evaluated():
        job = prepare(Settings(**settings), get_backend("numpy"))
        return job.identity["DATA"]["rules"], len(job.held_out.data)

    assert content["settings"]["DATA"].pop("rules") == 2
    assert evaluated() == (2, 12)  # three texts with all their rows
    record.write_text(json.dumps(content))
    assert evaluated() == (1, 10)


def test_overlap_with_the_evaluation_data_is_counted(tmp_path, caplog):
    rows = list(labelled_rows(30))
    data = write_csv(tmp_path / "a.csv", ["text", "label"], rows[:20])
    other = write_csv(tmp_path / "b.csv", ["text", "label"], rows[:16:-1])
    assert len(read_labelled(data, Reading(), HeldOut(other)).held_out) == 13
    assert "b.csv, line 12: " in caplog.text and "3 of the 13 rows to evaluate on" in caplog.text


def test_a_text_with_very_many_rows_stays_in_training(tmp_path):
    rows = [("same" if i % 2 else f"text {i}", "ab"[i % 4 // 2]) for i in range(100)]
    split = read_labelled(write_csv(tmp_path / "a.csv", ["text", "label"], rows), Reading(), HeldOut())
    assert len(split.held_out) == 10
