"""The set-up script, on a copy of it whose environment only records what it is asked to do."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def rk(tmp_path):
    root, tools = tmp_path / "a project", tmp_path / "tools"
    script(root / ".venv/bin/rawkernels", 'printf "<%s>" "$@"')
    script(
        root / ".venv/bin/python",
        'case "$*" in *find_spec*) exit 1 ;; -m*) echo "$* $RAWKERNELS_TEST_BACKENDS"; exit $STATUS ;; esac',
    )
    script(tools / "nvidia-smi", 'printf "$DRIVERS"')
    script(tools / "uname", 'echo "$SYSTEM"')
    shutil.copy(Path(__file__).parents[2] / "rk", root)
    (root / "pyproject.toml").write_text("first")

    def rk(*words, **variables):
        defaults = {"PATH": f"{tools}:{os.environ['PATH']}", "SYSTEM": "Linux x86_64", "STATUS": "0"}
        return subprocess.run([root / "rk", *words], env=defaults | variables, capture_output=True, text=True)

    rk.root = root
    return rk


@pytest.mark.parametrize(
    ("machine", "extras"),
    [
        ({"DRIVERS": "580.65.06\n"}, "[cuda13]"),
        ({"DRIVERS": "550.1\n550.1\n"}, "[cuda12,mpi,nccl12]"),
        ({"DRIVERS": "470.1\n"}, "[sycl]"),
        ({"DRIVERS": "NVIDIA-SMI has failed."}, "[sycl]"),
        ({"SYSTEM": "Darwin arm64"}, ""),
        ({"DRIVERS": "580.1\n", "RAWKERNELS_BACKEND": "numpy"}, ""),
    ],
)
def test_it_installs_what_suits_the_machine(rk, machine, extras):
    result = rk("train", "my data.csv", **machine)
    assert (result.returncode, result.stdout) == (0, "<train><my data.csv>")
    assert f"-e {rk.root}{extras} \n" in result.stderr
    assert ("GB" in result.stderr) == (extras == "[sycl]")


@pytest.mark.parametrize(
    ("file", "text", "extras"),
    [
        ("torch/version.py", "cuda: Optional[str] = '12.8'", "[cuda12]"),
        ("torch/version.py", "cuda: Optional[str] = '13.0'", "[cuda13]"),
        ("torch/version.py", "cuda: Optional[str] = None", "[cuda13]"),
        ("cupy_cuda12x-14.0.1.dist-info/METADATA", "", "[cuda12]"),
    ],
)
def test_a_new_driver_keeps_the_cuda_that_is_installed(rk, file, text, extras):
    script(rk.root / ".venv/lib/python3.12/site-packages" / file, text)
    assert f"-e {rk.root}{extras} \n" in rk("info", DRIVERS="580.1\n").stderr


def test_it_sets_itself_up_on_a_python_without_ensurepip(rk, tmp_path):
    """This Python's pip leaves the stand-in environment in the real one's place."""
    shutil.move(rk.root / ".venv/bin", tmp_path / "bin")
    script(
        tmp_path / "python",
        f"""case "$*" in
        "-m pip install "*"--target {rk.root}/.venv/lib/"*" pip")
            rm -r "{rk.root}/.venv/bin"; mv "{tmp_path}/bin" "{rk.root}/.venv" ;;
        "-m venv --without-pip "* | -c*) exec "{sys.executable}" "$@" ;;
        *) exit 1 ;;
        esac""",
    )
    result = rk("info", PYTHON=str(tmp_path / "python"))
    assert (result.returncode, result.stdout) == (0, "<info>")


def test_it_installs_again_only_when_something_has_changed(rk):
    def installs(*words, **variables):
        return "pip install" in rk(*words, **variables).stderr

    assert rk("info", STATUS="1").returncode == 1
    assert [installs(word) for word in ("info", "train", "test", "test", "info")] == [1, 0, 1, 0, 0]
    (rk.root / "pyproject.toml").write_text("second")
    assert [installs("info"), installs("info")] == [1, 0]


def test_the_tests_require_the_back_ends_that_were_installed(rk):
    assert re.fullmatch(r"-m pytest -n logical .* -k adam numpy,sycl\n", rk("test", "-k", "adam").stdout)
    assert rk("test", DRIVERS="580.1\n").stdout == "-m pytest numpy,cuda\n"
    assert rk("test", STATUS="3").returncode == 3


def test_the_tests_get_frameworks_that_suit_the_driver(rk):
    old = rk("test", DRIVERS="550.1\n")
    assert old.returncode == 1 and "CUDA 12 or CPU build" in old.stderr and "pip install" not in old.stderr
    assert " jax[cuda13] " in rk("test", DRIVERS="580.1\n").stderr
