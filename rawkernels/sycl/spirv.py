"""The SPIR-V of each source: shipped, or else compiled on the spot and cached.

A module's file name holds a digest of its source, headers and options, so a stale one is never found.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

from . import compiler
from .runtime import installed_library

SOURCES = Path(__file__).parent.parent / "sycl_src"
TARGETS = ("cpu", "gpu")

_OPTIONS = (
    "-fsycl-device-code-split=off",
    "-fno-sycl-dead-args-optimization",  # launchers pass every argument
    "-fno-sycl-id-queries-fit-in-int",
    "-fno-sycl-instrument-device-code",
    "-ffp-model=precise",  # masks and overflow checks rely on infinities and NaN
    "-ffp-contract=on",
)
_ADVICE = (
    'Install the compiler that is known to work, with pip install "intel-sycl-rt==2026.2.*", and the C++'
    " headers (the package g++). Or undo the edit: the shipped kernels need no compiler."
)


class CompileError(RuntimeError):
    """Edited kernel source could not be compiled."""


class Module(NamedTuple):
    """One source, built for one kind of device."""

    source: Path
    target: str

    @property
    def options(self) -> tuple[str, ...]:
        return *_OPTIONS, f"-DFOR_GPU={int(self.target == 'gpu')}"

    @property
    def shipped(self) -> Path:
        """Where the SPIR-V of the source as it now stands would be shipped."""
        digest = hashlib.sha256(repr((self.options, _texts(self.source, {}))).encode()).hexdigest()
        return self.source.parent / "spirv" / f"{self.source.stem}.{self.target}.{digest[:16]}.spv"

    def load(self) -> bytes:
        path = self.shipped
        if not path.exists():
            path = cache_folder() / path.name
            if not path.exists():
                self.compile(path)
        return path.read_bytes()

    def compile(self, output: Path) -> None:
        problem = f"{self.source} or one of its headers was edited, and must be compiled"
        library = installed_library("intel-sycl-rt", "libsycl-jit.so")
        if library is None:
            raise CompileError(f"{problem}, but the SYCL runtime's compiler is missing. {_ADVICE}")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            draft = Path(folder, output.name)
            command = [sys.executable, "-I", compiler.__file__, library, self.source, draft, *self.options]
            run = subprocess.run(
                [*map(str, command), f"-I{self.source.parent}"], capture_output=True, text=True
            )
            if run.returncode == compiler.SOURCE_ERROR:
                advice = _ADVICE if "file not found" in run.stderr else ""
                raise CompileError(f"{problem}, which failed:\n{run.stderr}{advice}")
            if run.returncode:
                reason = run.stderr.strip().rpartition("\n")[2] or f"exit status {run.returncode}"
                raise CompileError(
                    f"{problem}, but the SYCL runtime's compiler has changed ({reason}). {_ADVICE}"
                )
            draft.replace(output)  # whole or not at all, whoever else is compiling or is killed


def _texts(path: Path, found: dict[str, str]) -> dict[str, str]:
    """The text of `path` and of every header beside it that it reaches, by name."""
    found[path.name] = path.read_text(encoding="utf-8")
    for name in re.findall(r'^\s*#\s*include\s*"(.+?)"', found[path.name], re.MULTILINE):
        if name not in found and (path.parent / name).exists():
            _texts(path.parent / name, found)
    return found


def cache_folder() -> Path:
    return Path(os.environ.get("RAWKERNELS_CACHE_DIR") or platformdirs.user_cache_dir("rawkernels"), "sycl")


def all_modules(sources: Path = SOURCES) -> list[Module]:
    return [Module(source, target) for source in sorted(sources.glob("*.cpp")) for target in TARGETS]


def stale(sources: Path = SOURCES) -> tuple[list[Module], list[Path]]:
    """The modules that have no shipped SPIR-V, and the shipped files that belong to no module."""
    wanted = {module.shipped: module for module in all_modules(sources)}
    present = set(sources.glob("spirv/*.spv"))
    return [module for path, module in wanted.items() if path not in present], sorted(present - set(wanted))
