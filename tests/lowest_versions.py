"""Runs tests on the lowest versions that pyproject.toml allows, in an environment of its own.

    python tests/lowest_versions.py [--extras transformers,jax] [pytest arguments]

The requirements of the package and of those extras are held at their lower bounds. The tests' own tools
take whatever versions fit beside them. On Linux, PyTorch alone is a download of 3 GB.
"""

import argparse
import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = SETTINGS["project"]
# The lowest PyTorch brings CUDA 12, which cannot share a process with CUDA 13.
EXTRAS = "transformers,jax,cuda12,sycl,parquet,sentencepiece,xlsx,tensorboard"


def requirements(*extras):
    """What these extras need, with the extras that they name."""
    found = []
    for requirement in (each for extra in extras for each in PROJECT["optional-dependencies"][extra]):
        own = re.fullmatch(r"rawkernels\[(.*)\]", requirement)
        found += requirements(*own[1].split(",")) if own else [requirement]
    return found


def lowest(requirement):
    return requirement.replace(">=", "==")


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--extras", default=EXTRAS)
    parser.add_argument("--environment", type=Path, default=ROOT / "build" / "lowest")
    options, pytest_arguments = parser.parse_known_args()
    extras = options.extras.split(",") if options.extras else []
    needed = SETTINGS["build-system"]["requires"] + PROJECT["dependencies"] + requirements(*extras)
    pins = [lowest(each) for each in needed]
    if "cuda12" in extras:  # that file counts registers as NVRTC 13 uses them, and on cards that 12.4 lacks
        pytest_arguments.append("--ignore=tests/cuda/test_compile.py")
    tools = [re.split("[<>=]", each)[0] for each in requirements("test")]

    programs = options.environment.absolute() / "bin"
    if not programs.exists():
        venv.create(options.environment, symlinks=True, with_pip=True)
    install = ["install", "--quiet", "--no-compile", "--editable", ROOT, *pins, *tools]
    print("Installing", *pins, flush=True)
    subprocess.run([programs / "python", "-m", "pip", *install], check=True)
    variables = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles PyTorch
    variables.setdefault("OMP_NUM_THREADS", "1")  # as `./rk test` has it
    variables["PYTHONUTF8"] = "1"  # some tests call NVRTC 12.4 on the main thread, which leaves it in ASCII
    return subprocess.call([programs / "python", "-m", "pytest", *pytest_arguments], cwd=ROOT, env=variables)


if __name__ == "__main__":
    sys.exit(main())
