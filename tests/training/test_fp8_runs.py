"""`--fp8`: its scales are part of a checkpoint, for each rank."""

import json

import pytest
from support.fp8 import needs_fp8
from support.task_runs import crash_after, task_run
from support.training_runs import assert_same_run, losses, small_run

from rawkernels import BackendUnavailableError, get_backend
from rawkernels.model import _cli, train
from rawkernels.model._core.messages import InputError
from rawkernels.model._training.checkpoint import read_checkpoint
from rawkernels.model._training.run_folder import CHECKPOINT


@pytest.mark.parametrize("task", ["mlm", "embed"])
def test_a_killed_run_resumes_with_the_same_bits(backend, tmp_path, task):
    needs_fp8(backend)
    settings = task_run(tmp_path, task, backend=backend.spec, dtype="bf16", fp8=True, accumulate=2)
    train(**settings | {"out": tmp_path / "unbroken"})
    crash_after(5, **settings, save_every=2, eval_every=3)
    groups, _ = read_checkpoint(settings["out"] / CHECKPOINT)
    assert (groups["optimizer"]["fp8_scales"][..., 0] > 0).all()
    with pytest.raises(InputError, match="--fp8 was True and is now not set"):
        train(**settings | {"fp8": False}, resume=True)
    train(**settings, resume=True)
    assert_same_run(settings["out"], tmp_path / "unbroken")


def test_the_flag_changes_the_numbers_a_little_and_not_the_saved_model(tmp_path):
    settings = small_run(tmp_path)
    train(**settings, fp8=True)
    train(**settings | {"out": tmp_path / "plain"})
    fp8, plain = ([loss for _, loss in losses(tmp_path / name)] for name in ("out", "plain"))
    assert fp8 != plain and fp8 == pytest.approx(plain, abs=0.02)
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("out", "plain")]
    assert configs[0] == configs[1]


def test_a_device_without_fp8_is_refused_before_the_data_is_read(tmp_path, monkeypatch):
    settings = small_run(tmp_path)
    settings["data"].write_text("")
    monkeypatch.setattr(type(get_backend("numpy")), "fp8_dtypes", ())
    with pytest.raises(BackendUnavailableError, match="has no FP8 products"):
        train(**settings, fp8=True)


def test_profile_takes_the_flag(tmp_path, capsys):
    small_run(tmp_path)["config"].rename(tmp_path / "config.json")
    assert not _cli.main(
        ["profile", "--fp8", "--backend", "numpy", "--model", str(tmp_path), "--seq-length", "8"]
    )
    assert "with FP8" in capsys.readouterr().out
