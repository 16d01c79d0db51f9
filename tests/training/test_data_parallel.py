"""Several ranks under mpiexec, and NCCL with one."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.packages import needs
from support.task_runs import task_file, task_run
from support.training_runs import (
    assert_same_run,
    finish,
    losses,
    small_run,
    start,
    steps_logged,
    wait_for,
    weights,
)

from rawkernels.model import train
from rawkernels.model._training.run_folder import CHECKPOINT, RunFolder
from rawkernels.model._training.team import Team, _gpu, nccl_sum


def ranks(count):
    needs("mpi4py")
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if not launcher:
        pytest.skip("This environment has no mpiexec of its own: pip install mpich")
    return launcher, "-n", str(count)


def workers(process):
    return [child for child in psutil.Process(process.pid).children(recursive=True) if not child.children()]


def assert_matches(out, expected, rtol=0):
    np.testing.assert_allclose(losses(out), losses(expected), rtol=0, atol=1e-5)
    np.testing.assert_allclose(weights(out), weights(expected), rtol=rtol, atol=1e-5)
    found, wanted = (json.loads((folder / "metrics.json").read_text()) for folder in (out, expected))
    for name in {"tokens", "eval_loss", "eval_accuracy", "eval_macro_f1"} & wanted.keys():
        assert found[name] == pytest.approx(wanted[name], abs=1e-5)


def assert_ranks_match_one(tmp_path, count, task, backend, accumulate=1):
    # 45 texts in batches of 11: the shares are uneven, and the last batch leaves ranks with nothing.
    settings = small_run(tmp_path, task, backend=backend, dropout=0, batch_size=11, lr=5e-4)
    finish(start(settings | {"accumulate": accumulate}, ranks(count)))
    train(**settings | {"out": tmp_path / "one"})
    assert json.loads((settings["out"] / "metrics.json").read_text())["ranks"] == count
    assert_matches(settings["out"], tmp_path / "one")


def test_two_ranks_match_one(backend, tmp_path):
    if backend.name == "cuda":
        pytest.skip("NCCL needs a GPU for each rank")
    assert_ranks_match_one(tmp_path, 2, "classify", backend.spec)


def test_three_ranks_that_accumulate_match_one(tmp_path):
    assert_ranks_match_one(tmp_path, 3, "mlm", "numpy", accumulate=2)


# One start of the ranks serves every task.
EACH_RUN = """
import json, sys
from rawkernels.model import train

for settings in json.loads(sys.argv[-1]):
    train(**settings)
"""


def test_three_ranks_match_one_for_each_task_and_newer_family(tmp_path):
    common = {"dropout": 0, "batch_size": 11, "lr": 1e-4, "max_steps": 6}
    runs = [
        task_run(tmp_path, task, **common) for task in ("multilabel", "regress", "tag", "rerank", "embed")
    ]
    runs.append(runs[-1] | {"accumulate": 2, "matryoshka": "16"})
    runs.append(runs[-1] | {"data": task_file(tmp_path, "rerank")})  # scored pairs
    for model_type in "modernbert", "deberta-v2", "eurobert", "qwen3":
        (folder := tmp_path / model_type).mkdir()
        runs.append(small_run(folder, "classify", model_type, **common))
    runs = [settings | {"out": tmp_path / f"three-{number}"} for number, settings in enumerate(runs)]
    finish(start({"data": json.dumps(runs, default=str)}, ranks(3), ("-c", EACH_RUN)))
    for number, settings in enumerate(runs):
        train(**settings | {"accumulate": 1, "out": tmp_path / f"one-{number}"})
        assert json.loads((settings["out"] / "metrics.json").read_text())["ranks"] == 3
        # The last layer of regress is saved in the targets' units, where 1e-5 is less than a bit.
        assert_matches(settings["out"], tmp_path / f"one-{number}", 1e-6 * (settings["task"] == "regress"))


def test_a_dead_rank_ends_the_job_which_resumes_on_other_ranks(tmp_path):
    settings = small_run(tmp_path, dropout=0, max_steps=60, lr=1e-4, save_every=2, resume=True)
    process, out = start(settings, ranks(3), stdout=subprocess.PIPE), settings["out"]
    wait_for((out / CHECKPOINT).exists, process)
    started = workers(process)
    assert len(started) == 3
    started[1].kill()
    process.communicate(timeout=60)
    assert process.returncode and not (out / "metrics.json").exists()
    assert all(each.status() == "zombie" for each in psutil.wait_procs(started, timeout=3)[1])

    finish(start(settings | {"save_every": None}, ranks(2)))
    train(**settings | {"out": tmp_path / "one", "save_every": None})
    assert_matches(out, tmp_path / "one")


def test_a_signal_to_one_rank_saves_and_stops_them_all(tmp_path):
    settings = small_run(tmp_path, max_steps=100_000)
    process, out = start(settings, ranks(2)), settings["out"]
    wait_for(lambda: steps_logged(out), process)
    workers(process)[1].send_signal(signal.SIGTERM)
    assert "Stopped after step" in finish(process, 128 + signal.SIGTERM)
    assert RunFolder(out).load_checkpoint()[1]["step"] == steps_logged(out)


# The second rank reads another file, and whoever called `train` would go on after its error.
WITH_OTHER_DATA = """
import os, sys, time
from rawkernels.model import _cli

if os.environ["PMI_RANK"] == "1":
    sys.argv[2] += ".old"
_cli.main()
time.sleep(1000)
"""


def test_ranks_that_see_other_data_end_the_job_at_once(tmp_path):
    settings = small_run(tmp_path)
    (tmp_path / "data.csv.old").write_text(settings["data"].read_text() + "one more,fruit\n")
    process = start(settings, ranks(2), ("-c", WITH_OTHER_DATA))
    assert "all ranks need the same data and settings, but 0 and 1 differ in DATA" in finish(process, 1)
    assert not settings["out"].exists()


def test_an_error_on_the_leader_ends_the_job(tmp_path):
    said = finish(start(small_run(tmp_path, out=tmp_path), ranks(2)), 1)
    assert "rawkernels, rank 0: error: --out" in said and "Traceback" not in said


@pytest.mark.gpu
def test_nccl_with_one_rank_changes_no_bit(backend, tmp_path, monkeypatch):
    if not needs("cupy.cuda.nccl").available:
        pytest.skip("NCCL is not installed")
    from rawkernels.cuda.collective import NcclSum

    settings = small_run(tmp_path, "mlm", backend=backend, accumulate=2)
    train(**settings | {"out": tmp_path / "alone"})
    assert _gpu(backend).pci_bus_id  # which tells ranks that share a GPU
    sizes, reduce = [], NcclSum.reduce
    monkeypatch.setattr(NcclSum, "reduce", lambda self, x: sizes.append(x.size) or reduce(self, x))
    monkeypatch.setattr(Team, "gradient_sum", nccl_sum)
    train(**settings)
    assert_same_run(settings["out"], tmp_path / "alone")
    assert len(sizes) > 2 * 8 and sum(sizes) >= 8 * weights(settings["out"]).size


@pytest.mark.gpu
def test_nccl_waits_for_the_gradients_and_the_update_for_nccl(backend):
    if not needs("cupy.cuda.nccl").available:
        pytest.skip("NCCL is not installed")
    import cupy

    delay = cupy.RawKernel(
        'extern "C" __global__ void delay() { for (long long t = clock64(); clock64() - t < 100000000;); }',
        "delay",
    )
    summing, values = nccl_sum(Team(), backend), cupy.zeros(1024, "float32")

    def queue():
        delay((1,), (1,), ())
        values.fill(1)
        summing.reduce(values)
        with summing._stream:  # one rank's sum changes nothing, so do what a second rank would
            cupy.multiply(values, 2, out=values)
            delay((1,), (1,), ())
            cupy.add(values, 1, out=values)
        summing.wait()
        return values.copy()

    for _ in range(2):  # the first time, compiling hides a missing order
        values.fill(0)
        assert (queue().get() == 3).all()
        cupy.cuda.Device().synchronize()


# The run keeps a copy of itself after step 4, as a kill would leave it, and another goes on from that.
RESUMED_IN_FP8 = """
import json, shutil, sys
from rawkernels.model import train
from rawkernels.model._training.loop import Loop

settings, copy = json.loads(sys.argv[-1])
saved = []

def keep(record):
    if record["step"] == 5:
        shutil.copytree(settings["out"], copy)

def save(loop, save=Loop._save):
    loop.job.bert.params.fp8_scales *= 1 + loop.team.rank  # such alike shares would choose the same
    loop.job.bert.params.fp8_stale = True
    saved.append(loop.job.bert.params.fp8_scales.tobytes())
    save(loop)

def run(loop, run=Loop.run):
    assert not saved or loop.job.bert.params.fp8_scales.tobytes() == saved[0]
    return run(loop)

Loop._save, Loop.run = save, run
train(**settings, callback=keep)
train(**settings | {"out": copy}, resume=True)
"""


def test_each_rank_resumes_with_its_own_fp8_scales(tmp_path):
    settings, copy = small_run(tmp_path, "mlm", fp8=True, save_every=4, batch_size=4), tmp_path / "copy"
    finish(start({"data": json.dumps([settings, copy], default=str)}, ranks(2), ("-c", RESUMED_IN_FP8)))
    assert_same_run(copy, settings["out"])
