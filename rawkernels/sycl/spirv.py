"""The SPIR-V of each source: shipped, or else compiled on the spot and cached.

A module's file name holds a digest of its source, headers and options, so a stale one is never found.
"""

import hashlib
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._cache import cache_root
from .._includes import folder_in_use, source_and_headers
from .._kernel_cache import cached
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

# From the SPIR-V specification.
_HEADER_WORDS, _ENTRY_POINT, _EXECUTION_MODE, _VECTOR_HINT, _FLOAT8 = 5, 15, 16, 30, 8 << 16 | 5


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
        texts = source_and_headers(self.source.parent, self.source.name)
        digest = hashlib.sha256(repr((self.options, texts)).encode()).hexdigest()
        return self.source.parent / "spirv" / f"{self.source.stem}.{self.target}.{digest[:16]}.spv"

    def load(self) -> bytes:
        shipped = self.shipped
        path = next(filter(Path.exists, (shipped, SOURCES / "spirv" / shipped.name)), None)
        binary = path.read_bytes() if path else cached(cache_folder() / f"{shipped.stem}.bin", self.compile)
        return _marked_as_vectorised(binary) if self.target == "cpu" else binary

    def compile(self) -> bytes:
        problem = f"{self.source} or one of its headers was edited, and must be compiled"
        library = installed_library("intel-sycl-rt", "libsycl-jit.so")
        if library is None:
            raise CompileError(f"{problem}, but the SYCL runtime's compiler is missing. {_ADVICE}")
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "module.spv")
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
            return draft.read_bytes()


def instructions(binary: bytes) -> Iterator[tuple[int, int, Sequence[int]]]:
    """The opcode of each instruction, the byte at which it ends, and its operands."""
    words, start = memoryview(binary).cast("I"), _HEADER_WORDS
    while start < len(words):
        end = start + max(words[start] >> 16, 1)
        yield words[start] & 0xFFFF, 4 * end, words[start + 1 : end]
        start = end


def _marked_as_vectorised(binary: bytes) -> bytes:
    """Give each kernel OpenCL's `vec_type_hint(float8)`, which the compiler drops from free functions.

    Without it the CPU driver spends half of its time on a version that runs work-items side by side,
    which a team of one never uses.
    """
    hints, place = b"", 0
    for opcode, end, operands in instructions(binary):
        if opcode == _ENTRY_POINT:
            hints += struct.pack("4I", 4 << 16 | _EXECUTION_MODE, operands[1], _VECTOR_HINT, _FLOAT8)
            place = end
        elif hints:
            break
    return binary[:place] + hints + binary[place:]


def cache_folder() -> Path:
    return cache_root() / "sycl"


def source_folder() -> Path:
    """The package's own sources, or the copy of them in RAWKERNELS_SYCL_SOURCE."""
    return folder_in_use(SOURCES, "RAWKERNELS_SYCL_SOURCE", "*.cpp")


def all_modules(sources: Path = SOURCES) -> list[Module]:
    return [Module(source, target) for source in sorted(sources.glob("*.cpp")) for target in TARGETS]


def stale(sources: Path = SOURCES) -> tuple[list[Module], list[Path]]:
    """The modules that have no shipped SPIR-V, and the shipped files that belong to no module."""
    wanted = {module.shipped: module for module in all_modules(sources)}
    present = set(sources.glob("spirv/*.spv"))
    return [module for path, module in wanted.items() if path not in present], sorted(present - set(wanted))
