"""What a run does around its steps: compiling ahead, evaluating in larger batches, and drawing."""

import errno
import threading
from concurrent.futures import CancelledError, Future
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from support.closeness import assert_close
from support.packages import needs
from support.task_runs import task_file, task_run
from support.training_runs import small_run

from rawkernels import get_backend
from rawkernels.model import train
from rawkernels.model._core.messages import TrainingError
from rawkernels.model._data.files import digest_files
from rawkernels.model._tasks._evaluator import Evaluator, Share
from rawkernels.model._tasks._settings import Settings
from rawkernels.model._tasks._task import Report
from rawkernels.model._training import ahead, canvas, loop
from rawkernels.model._training.job import prepare
from rawkernels.model._training.plots import plot_confusions, plot_training


def test_an_empty_cache_is_filled_for_later_batches_and_for_evaluating(tmp_path, monkeypatch):
    needs("cupy")
    from support.dry_device import DryBackend, DryDevice

    from rawkernels.cuda import compiler, device

    monkeypatch.setattr(DryDevice, "compile_ahead", device.Device.compile_ahead)
    monkeypatch.setattr(compiler, "started", lambda kernels, target: [Future() for _ in kernels])
    monkeypatch.setattr(ahead, "_LOOKING_SECONDS", 60)
    backend = DryBackend(90, monkeypatch)
    monkeypatch.setattr(backend, "warm_up", lambda dtype: None)
    monkeypatch.setattr(backend, "follow", lambda earlier: None)
    job = prepare(Settings(**small_run(tmp_path) | {"dtype": "bf16"}), backend)
    job.reserve(1)
    before = backend.variants
    ahead.compile_ahead(job, Share(), 0)
    assert backend.variants == before and job.bert.passes == 0  # nothing ran

    for step in range(job.steps):
        batch = job.batches.at(step)
        job.bert.forward(batch.ids, None, batch.labels, lengths=batch.lengths)
        job.bert.backward()
    for batch, _ in job.evaluator(Share()).groups(job.held_out.data):
        job.bert.eval().logits(batch.ids, lengths=batch.lengths)
    late = backend.variants - backend._gpu._started.keys()
    assert {each.source for each in late} == {"copy", "cross_entropy", "upload"}


@pytest.mark.parametrize("task", ["rerank", "tag"])
def test_batches_that_run_together_give_the_same_rows(tmp_path, task):
    job = prepare(Settings(**task_run(tmp_path, task)), get_backend("numpy"))
    bert, data = job.bert.eval(), job.batches.data
    together = Evaluator(bert, 3, Share(parts=2), tokens=150)
    sizes = [len(batch.ids) for batch, _ in together.groups(data)]
    assert 100 < max(sizes) <= 150
    expected = Evaluator(bert, 3).outputs(data)
    assert_close("outputs", together.outputs(data), expected, 1e-5)

    others = []
    Evaluator(bert, 3, Share(1, 1, 2, lambda own: others.append(own) or others), 150).outputs(data)
    leader = Evaluator(bert, 3, Share(1, 0, 2, lambda own: [own, *others]), 150)
    assert_close("outputs of two ranks", leader.outputs(data), expected, 1e-5)


@pytest.mark.parametrize("task", ["rerank", "tag", "embed"])
def test_evaluating_takes_larger_batches_in_the_same_workspace(tmp_path, task):
    job = prepare(
        Settings(**task_run(tmp_path, task, eval=task_file(tmp_path, task, 900))), get_backend("numpy")
    )
    job.reserve(1)
    workspace, evaluator = job.bert._runner.workspace, job.evaluator(Share())
    size, (first, _) = workspace.size, next(evaluator.groups(job.held_out.data))
    assert len(first.ids) > job.batches.data.room(job.settings.batch_size).tokens
    job.bert.eval()
    job.task.judge(evaluator, job.held_out)
    assert workspace.size == size


def test_weights_that_are_not_finite_at_the_end_are_not_saved(tmp_path, monkeypatch):
    def spoiling(self):
        self.job.bert.params["embeddings.words"][-1] = np.nan

    monkeypatch.setattr(loop.Loop, "_evaluate", spoiling)
    with pytest.raises(TrainingError, match="the weights are not finite after step 1,"):
        train(**small_run(tmp_path) | {"max_steps": 1})
    assert not list(tmp_path.glob("out/**/*.safetensors"))


def test_ctrl_c_does_not_wait_for_the_weights_to_be_hashed(tmp_path, monkeypatch):
    model, stopped = train(**small_run(tmp_path))["out"], []

    def slow(paths, stop):
        stop.wait(60)
        with pytest.raises(CancelledError):
            digest_files(paths, stop)
        stopped.append(threading.current_thread())

    monkeypatch.setattr("rawkernels.model._training.job.digest_files", slow)
    monkeypatch.setattr("rawkernels.model._training.job._model", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(**small_run(tmp_path) | {"config": None, "model": model, "out": tmp_path / "tuned"})
    assert [thread.is_alive() for thread in stopped] == [False]


def test_a_run_whose_picture_cannot_be_written_is_not_marked_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "plot_confusions", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    with pytest.raises(TrainingError, match=r"cannot write to .* \(No space\)"):
        train(**small_run(tmp_path))
    assert not {"metrics.json", "config.json", ".staging"} & {each.name for each in tmp_path.glob("out/*")}


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(-78, 1643, [0, 500, 1000, 1500]), (0.79, 0.93, [0.8, 0.85, 0.9]), (-3e9, 1e8, [-3e9, -2.5e9, -2e9])],
)
def test_ticks_are_round_numbers(low, high, expected):
    assert canvas.ticks(low, high)[: len(expected)] == pytest.approx(expected)


@pytest.mark.parametrize("losses", [[0.0], [2.5, 2.5], np.linspace(1e30, 1e-30, 1200).tolist()])
def test_any_losses_are_drawn_from_left_to_right(tmp_path, losses):
    steps = list(range(1, len(losses) + 1))
    judged = {steps[-1]: {"eval_loss": losses[-1], "eval_mrr": 0.0}}
    plot_training(tmp_path / "a.png", (steps, losses, [0.0] * len(steps)), judged, "eval_mrr")
    pixels = np.asarray(Image.open(tmp_path / "a.png"))
    assert pixels.shape == (canvas.PANEL[1], 3 * canvas.PANEL[0], 3)
    rows, columns = np.nonzero((pixels[80:, : canvas.PANEL[0]] == (255, 127, 14)).all(axis=2))
    assert abs(columns.mean() - 443) < 2 and abs(80 + rows.mean() - (288 if losses[0] > 3 else 165)) < 2


def test_a_confusion_is_drawn_in_its_labels_row(tmp_path):
    labels = {"a": {"recall": 0.0, "count": 5}, "b\nč": {"recall": 1.0, "count": 7}}
    plot_confusions(tmp_path / "a.png", Report({}, labels, [{"label": "a", "predicted": "b\nč", "count": 5}]))
    rows, columns = np.nonzero((np.asarray(Image.open(tmp_path / "a.png")) == (8, 48, 107)).all(axis=2))
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == (320, 160)
    assert canvas.font(11).getname()[0] == "DejaVu Sans"
