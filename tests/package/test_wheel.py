"""The sdist, the wheel that is built from it, and a fresh environment that holds nothing else."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support.packages import needs
from support.training_runs import TOPICS, small_run, words

import rawkernels as rk

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy with no leftovers: an earlier build's list of files would hide a missing one."""
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "project", ignore=leftovers)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    needs("build")
    out = tmp_path_factory.mktemp("dist")
    run(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", out, source, cwd=out
    )  # by way of the sdist
    return out / f"rawkernels-{rk.__version__}-py3-none-any.whl"


def test_the_wheel_holds_every_source_file_and_the_licence(source, wheel):
    expected = {
        (place / path.relative_to(source / folder)).as_posix()
        for folder, place in (("rawkernels", Path("rawkernels")), ("model", Path("rawkernels/model")))
        for path in (source / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    about = f"rawkernels-{rk.__version__}.dist-info/"
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name for name in names if not name.startswith(about)} == expected
    assert {"rawkernels/py.typed", f"{about}licenses/LICENSE"} <= names


@pytest.mark.skipif(not os.environ.get("CI"), reason="It downloads the dependencies; set CI=true to run it")
def test_the_main_job_runs_from_the_wheel_with_no_compiler(wheel, tmp_path):
    venv.create(tmp_path / "environment", symlinks=True)
    programs = tmp_path / "environment" / "bin"
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile", wheel)

    def rawkernels(*arguments):
        variables = {"PATH": str(programs), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        return run("rawkernels", *arguments, env=variables, cwd=tmp_path)

    rawkernels(*words(small_run(tmp_path, max_steps=80, backend=None)))
    (tmp_path / "new.txt").write_text("".join(" ".join(topic) + "\n" for topic in TOPICS.values()))
    rawkernels("predict", "out", "new.txt", "--out", "labels.jsonl")
    predictions = map(json.loads, (tmp_path / "labels.jsonl").read_text().splitlines())
    assert [prediction["label"] for prediction in predictions] == list(TOPICS)
