"""Following a run: the best evaluation, patience, the callback, TensorBoard and the pictures."""

import json
import struct

import pytest
from support.packages import needs
from support.task_runs import crash_after, records, task_run
from support.training_runs import assert_same_run, labelled_rows, write_csv

from rawkernels.model import train


def overfitting(folder, **changes):
    """The held-out labels are partly wrong, so their loss falls and then rises."""
    rows = list(labelled_rows(30, seed=5))
    held_out = [(text, rows[i - (i % 4 == 0)][1]) for i, (text, _) in enumerate(rows)]
    data = write_csv(folder / "held-out.csv", ["text", "label"], held_out)
    return task_run(folder, "classify", eval=data, max_steps=96, lr=3e-3, decay="constant", **changes)


def held_out_losses(out):
    return {record["step"]: record["eval_loss"] for record in records(out) if "eval_loss" in record}


def test_the_best_weights_are_saved_and_patience_stops_and_both_survive_a_kill(tmp_path):
    settings = overfitting(tmp_path, keep_best="loss", patience=3, save_every=4)
    metrics = train(**settings | {"out": tmp_path / "unbroken"})
    seen = held_out_losses(tmp_path / "unbroken")
    best = min(seen, key=seen.get)
    assert list(seen) == list(range(8, best + 3 * 8 + 1, 8))  # after each epoch
    assert (metrics["best_step"], metrics["steps"], metrics["eval_loss"]) == (best, best + 24, seen[best])
    assert best + 24 < 96

    until_best = overfitting(tmp_path, out=tmp_path / "short", warmup=0.1 * 96 / best) | {"max_steps": best}
    train(**until_best)
    assert (tmp_path / "short/model.safetensors").read_bytes() == (
        tmp_path / "unbroken/model.safetensors"
    ).read_bytes()

    for step in best + 1, best + 13:
        crash_after(step, **settings, resume=True)
    assert train(**settings, resume=True)["best_step"] == best
    assert_same_run(settings["out"], tmp_path / "unbroken")
    assert held_out_losses(settings["out"]) == seen


def test_a_higher_accuracy_is_better_and_the_first_of_equals_wins(tmp_path):
    metrics = train(**overfitting(tmp_path, keep_best="eval_accuracy", eval_every=12))
    seen = {r["step"]: r["eval_accuracy"] for r in records(tmp_path / "out") if "eval_loss" in r}
    assert (metrics["best_step"], metrics["eval_accuracy"]) == (max(seen, key=seen.get), max(seen.values()))
    assert metrics["steps"] == 96


def test_the_callback_gets_each_record(tmp_path):
    got = []
    train(**task_run(tmp_path, "regress", eval_every=3), callback=got.append)
    assert got == records(tmp_path / "out")


def scalars(folder):
    event = needs("tensorboardX.proto.event_pb2").Event
    for path in folder.glob("events.out.tfevents.*"):
        data, start = path.read_bytes(), 0
        while start < len(data):  # a length and its checksum, the record and its checksum
            (size,) = struct.unpack_from("<Q", data, start)
            record, start = event.FromString(data[start + 12 : start + 12 + size]), start + 16 + size
            yield from ((record.step, value.tag, value.simple_value) for value in record.summary.value)


def test_tensorboard_gets_them_too_and_an_overwriting_run_replaces_its_files(tmp_path):
    needs("tensorboardX")
    settings = task_run(tmp_path, "classify", tensorboard=True)
    for more in {"max_steps": 3}, {"max_steps": 2, "overwrite": True}:
        metrics = train(**settings | more)
        found = {(step, tag): value for step, tag, value in scalars(tmp_path / "out")}
        assert sorted(step for step, tag in found if tag == "train/loss") == list(
            range(1, metrics["steps"] + 1)
        )
        assert found[metrics["steps"], "eval/macro_f1"] == pytest.approx(metrics["eval_macro_f1"])
    train(**settings | {"tensorboard": False, "overwrite": True})
    assert not list(scalars(tmp_path / "out"))


def test_a_classifier_draws_its_confusions_whatever_its_labels_are_called(tmp_path, plots):
    names = {"007": r"$\frac{$", "NA": "日本語", "fruit": "x" * 500}
    data = write_csv(tmp_path / "odd.csv", ["text", "label"], [(t, names[n]) for t, n in labelled_rows(30)])
    train(**task_run(tmp_path, "classify", data=data))
    for name in "training.png", "confusions.png":
        assert (tmp_path / "out" / name).read_bytes().startswith(b"\x89PNG")
    assert set(json.loads((tmp_path / "out/report.json").read_text())["labels"]) == set(names.values())
