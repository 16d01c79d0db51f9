"""Runs that are stopped, killed or starved of disk, and resumed."""

import json
import random
import resource
import signal
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.training_runs import assert_same_run, finish, losses, small_run, start, steps_logged, wait_for

from rawkernels.model import train
from rawkernels.model._core.messages import InputError, TrainingError
from rawkernels.model._training.run_folder import CHECKPOINT, RunFolder

DIE_IN_SECOND_SAVE = """
import os, signal, sys
from rawkernels.model import _cli
from rawkernels.model._training import checkpoint

def half_save(arrays, path, about, save=checkpoint.save_file, calls=[]):
    save(arrays, path, about)
    if calls:
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    calls.append(path)

checkpoint.save_file = half_save
sys.exit(_cli.main())
"""


@pytest.fixture
def stop(monkeypatch):
    """Runs until the first checkpoint that it writes, and is stopped there by SIGTERM."""

    def stop(settings):
        def save_and_signal(*arguments, save=RunFolder.save_checkpoint):
            save(*arguments)
            signal.raise_signal(signal.SIGTERM)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="--resume"):
            patch.setattr(RunFolder, "save_checkpoint", save_and_signal)
            train(**settings | {"save_every": 2})

    return stop


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_sigkill_at_any_moment_changes_no_bit(backend, tmp_path):
    # Processes are slow to start, and slower on a device. Saving is the same on all back ends.
    task, kills = ("classify", 2) if backend.name == "numpy" else ("mlm", 1)
    settings = small_run(tmp_path, task, backend=backend.spec, max_steps=90, resume=True)
    train(**settings | {"out": tmp_path / "unbroken", "cache_dir": tmp_path / "other cache"})
    settings["save_every"], out = 2, settings["out"]

    if backend.name == "numpy":
        finish(start(settings, program=("-c", DIE_IN_SECOND_SAVE)), -signal.SIGKILL)
        assert (out / ".staging" / CHECKPOINT).exists()
    moments = random.Random(task)
    for step in sorted(moments.sample(range(5, 45), kills)):
        process = start(settings)
        wait_for(lambda step=step: steps_logged(out) >= step, process)
        time.sleep(moments.uniform(0, 0.01))
        process.kill()
        finish(process, -signal.SIGKILL)
    assert (out / CHECKPOINT).exists() and not (out / "metrics.json").exists()
    train(**settings | {"save_every": None})
    assert_same_run(out, tmp_path / "unbroken")


def test_ctrl_c_saves_and_stops(tmp_path):
    settings = small_run(tmp_path, max_steps=100_000)
    process, out = start(settings), settings["out"]
    wait_for(lambda: steps_logged(out), process)
    process.send_signal(signal.SIGINT)
    said = finish(process, 130)
    _, position = RunFolder(out).load_checkpoint()
    assert position["step"] == steps_logged(out)
    assert f"Stopped after step {position['step']}." in said and "Traceback" not in said
    assert (out / "training.png").exists()


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_resuming_restores_everything_in_each_type(backend, dtype, tmp_path, stop, optimizer):
    settings = small_run(
        tmp_path, backend=backend, dtype=dtype, optimizer=optimizer, accumulate=2, resume=True
    )
    expected = train(**settings | {"out": tmp_path / "unbroken"})
    stop(settings)
    with (settings["out"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    metrics = train(**settings)
    assert_same_run(settings["out"], tmp_path / "unbroken")
    for name in "steps", "tokens", "train_loss", "eval_loss", "skipped_steps":
        assert metrics[name] == expected[name]


def test_changed_settings_and_data_are_refused_by_name(tmp_path, stop):
    settings = small_run(tmp_path, resume=True)
    stop(settings)
    before = contents(settings["out"])
    with pytest.raises(InputError, match=r"--batch-size was 8 and is now 4; --lr was 0\.002 and is now 0\.1"):
        train(**settings | {"lr": 0.1, "batch_size": 4})
    moved = settings["data"].rename(tmp_path / "moved.csv")
    settings["data"].write_text(moved.read_text().replace("fruit", "NA", 1))
    with pytest.raises(InputError, match="DATA has changed"):
        train(**settings)
    assert contents(settings["out"]) == before
    assert train(**settings | {"data": moved})["steps"] == 8


def test_an_existing_folder_is_kept_unless_asked(tmp_path):
    settings = small_run(tmp_path, max_steps=2)
    metrics, out = train(**settings), settings["out"]
    before = contents(out)
    with pytest.raises(InputError, match="holds a run; pass --resume or --overwrite"):
        train(**settings)
    with pytest.raises(InputError, match="--max-steps was 2 and is now 3"):
        train(**settings | {"resume": True, "max_steps": 3})
    with pytest.raises(InputError, match="is what this run starts from"):
        train(**settings | {"overwrite": True, "model": out, "config": None})
    with pytest.raises(InputError, match="holds no run"):
        train(**settings | {"resume": True, "out": tmp_path})
    with RunFolder(out).locked(), pytest.raises(InputError, match="another run is writing"):
        train(**settings | {"overwrite": True})
    assert train(**settings | {"resume": True}) == metrics
    assert contents(out) == before

    (out / "metrics.json").unlink()  # the model is still there to be lost
    with pytest.raises(InputError, match="--max-steps was 2 and is now 3"):
        train(**settings | {"resume": True, "max_steps": 3})

    (out / "notes.txt").write_text("mine")
    (out / "vocab.txt").write_text("mine too")
    assert train(**settings | {"overwrite": True, "max_steps": 3})["steps"] == len(losses(out)) == 3
    assert (out / "notes.txt").exists() and (out / "vocab.txt").read_text() == "mine too"


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, stop):
    settings = small_run(tmp_path, resume=True, save_every=2)
    stop(settings)
    path = settings["out"] / CHECKPOINT
    before = path.read_bytes()
    limit = (len(before) // 2,) * 2
    said = finish(start(settings, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)), 1)
    assert "the last checkpoint is whole" in said and "Traceback" not in said
    assert path.read_bytes() == before and not (settings["out"] / ".staging").exists()
    assert train(**settings)["steps"] == 8


def test_a_checkpoint_that_cannot_be_read_is_not_ignored(tmp_path, stop):
    settings = small_run(tmp_path, resume=True)
    stop(settings)
    path = settings["out"] / CHECKPOINT
    save_file({"a": np.zeros(1)}, path, {"format_version": "2"})
    with pytest.raises(InputError, match="format version 2"):
        train(**settings)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="is damaged"):
        train(**settings)


def test_one_changed_byte_in_a_checkpoint_is_refused(tmp_path, stop):
    settings = small_run(tmp_path, resume=True)
    stop(settings)
    path = settings["out"] / CHECKPOINT
    whole = path.read_bytes()
    tensors = 8 + int.from_bytes(whole[:8], "little")
    passes = whole.index(b",", whole.index(b"passes")) - 1
    for place in passes, tensors, len(whole) - 1, *random.Random(0).sample(range(tensors, len(whole)), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match=r"is damaged \(its checksum"):
            train(**settings)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("save_every", [1, None])
def test_a_loss_that_is_not_finite_stops_the_run(backend, tmp_path, save_every):
    settings = small_run(tmp_path, backend=backend, lr=1e30, save_every=save_every, warmup=0.25)
    with pytest.raises(TrainingError, match=r"the loss became (nan|inf) at step \d.*lower --lr"):
        train(**settings)
    out = settings["out"]
    assert not (out / "model.safetensors").exists() and not (out / "metrics.json").exists()
    assert np.isfinite(losses(out)).all()
    if save_every:
        saved = load_file(out / CHECKPOINT)
        assert all(np.isfinite(array).all() for name, array in saved.items() if name.startswith("model/"))
    assert json.loads((out / "run.json").read_text())["format_version"] == 1
