"""What holds for a run of any task. A new one adds its data to support/task_runs.py."""

import json

import numpy as np
import pytest
from support.closeness import assert_close
from support.task_runs import TABLES, crash_after, records, task_run
from support.training_runs import assert_same_run, losses, weights

from rawkernels.model import train
from rawkernels.model._tasks import TASK_NAMES, task_named

each_task = pytest.mark.parametrize("task", TASK_NAMES)


def test_every_task_has_data():
    assert set(TABLES) == set(TASK_NAMES)


@each_task
def test_it_learns_and_reports_its_metrics(backend, tmp_path, task):
    settings = task_run(tmp_path, task, backend=backend, max_steps=60, lr=3e-3, dropout=0.0, held_out=0.2)
    metrics = train(**settings, eval_every=59)
    first, last = np.array_split([loss for _, loss in losses(settings["out"])], 6)[::5]
    assert last.mean() < 0.97 * first.mean()
    names = {f"eval_{name}" for name in ("loss", *task_named(task).metrics)}
    report = json.loads((settings["out"] / "report.json").read_text())
    assert {name: report[name] for name in names} == {name: metrics[name] for name in names}
    assert [set(record) for record in records(settings["out"]) if "eval_loss" in record] == [
        {"step", *names}
    ] * 2


@each_task
def test_a_killed_run_resumes_with_the_same_bits(backend, tmp_path, task):
    settings = task_run(tmp_path, task, backend=backend, save_every=3, max_steps=9)
    train(**settings | {"out": tmp_path / "unbroken"})
    crash_after(5, **settings)
    train(**settings, resume=True)
    assert_same_run(settings["out"], tmp_path / "unbroken")


@each_task
def test_three_parts_give_the_whole_batchs_weights(backend, tmp_path, task):
    settings = task_run(tmp_path, task, backend=backend, dropout=0.0, lr=1e-4, max_steps=4)
    whole, parts = (train(**settings | {"accumulate": n, "out": tmp_path / str(n)}) for n in (1, 3))
    assert_close("weights", weights(tmp_path / "3"), weights(tmp_path / "1"), 1e-5)
    assert_close(
        "losses", np.array(losses(tmp_path / "3"))[:, 1], np.array(losses(tmp_path / "1"))[:, 1], 1e-5
    )
    assert parts["eval_loss"] == pytest.approx(whole["eval_loss"], 1e-4)


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("regress", {"class_weights": "balanced"}, "--class-weights: got one with --task regress, expected"),
        (
            "classify",
            {"threshold": 0.3},
            "--threshold: got one with --task classify, expected --task multilabel",
        ),
        ("regress", {"keep_best": "accuracy"}, "--keep-best: got 'accuracy', expected .*'spearman'"),
        ("embed", {"keep_best": "spearman"}, "--keep-best: got 'spearman', expected .*'mrr'"),
        ("rerank", {"matryoshka": "8"}, "--matryoshka: got one with --task rerank, expected --task embed"),
        ("embed", {"matryoshka": [8, 65]}, "--matryoshka: got 65, expected at most 64"),
        ("embed", {"matryoshka": "half"}, "--matryoshka: got 'half', expected sizes"),
        ("classify", {"patience": 2, "held_out": 0}, "--patience: expected data to evaluate on"),
        ("classify", {"freeze_layers": 3}, "--freeze-layers: got 3, expected at most 2"),
        ("embed", {"freeze_layers": 2}, "--freeze-layers: got 2, expected fewer"),
        ("classify", {"keep_labels": True}, "--keep-labels: expected a --model"),
        ("classify", {"class_weights": "fruit=2,veg=1"}, "--class-weights: got 'veg'"),
        ("classify", {"class_weights": "fruit"}, "expected balanced, NAME=WEIGHT"),
        ("classify", {"class_weights": {"fruit": -1}}, "--class-weights: fruit: got -1"),
        ("classify", {"callback": "print"}, "callback: got"),
    ],
)
def test_settings_that_do_not_suit_are_refused_before_anything_is_written(tmp_path, task, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**task_run(tmp_path, task, **changes))
    assert not (tmp_path / "out").exists()
