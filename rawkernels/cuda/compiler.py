"""From kernel source to a cubin with NVRTC, through a cache on disk. Needs no GPU."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from .._cache import cache_root

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_DIGEST_SIZE = hashlib.sha256().digest_size


class CompileError(RuntimeError):
    """NVRTC refused a source. The message is its log."""


class Variant(NamedTuple):
    """One source file with its compile-time constants."""

    source: str  # without ".cu"
    constants: tuple[tuple[str, object], ...]

    def __str__(self) -> str:
        return " ".join([f"{self.source}.cu", *self.definitions()])

    def definitions(self) -> list[str]:
        return [
            f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in self.constants
        ]


def variant(source: str, **constants: object) -> Variant:
    return Variant(source, tuple(constants.items()))


def source_folder() -> Path:
    return Path(os.environ.get("RAWKERNELS_CUDA_SOURCE") or Path(__file__).parent.parent / "cuda_src")


def cache_folder() -> Path:
    return cache_root() / "cuda"


def read_sources(source: str) -> dict[str, str]:
    """The text of a source file, and then of every header that it may include, by name."""
    texts: dict[str, str] = {}
    names = [f"{source}.cu"]
    for name in names:
        if name not in texts:
            texts[name] = (source_folder() / name).read_text(encoding="utf-8")
            names += _INCLUDE.findall(texts[name])
    return texts


def _call(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return list(results)


@functools.cache
def nvrtc_version() -> str:
    """NVRTC does not tell its patch level, which may mend a miscompilation, so its size stands in."""
    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    return "{}.{}, {} bytes".format(*_call(nvrtc.nvrtcVersion), os.path.getsize(path) if path else "unknown")


def compile_sources(texts: dict[str, str], options: list[str]) -> tuple[bytes, str]:
    """The cubin of the first text, and the compiler's log."""
    (name, *header_names), (text, *headers) = ([s.encode() for s in part] for part in (texts, texts.values()))
    (program,) = _call(nvrtc.nvrtcCreateProgram, text, name, len(headers), headers, header_names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytes(*_call(nvrtc.nvrtcGetProgramLogSize, program))
        _call(nvrtc.nvrtcGetProgramLog, program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{name.decode()} {' '.join(options)}\n{report}")
        cubin = bytes(*_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin, report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def options_for(kernel: Variant, target: str) -> list[str]:
    """`target` is such as "sm_90a". RAWKERNELS_NVRTC_OPTIONS adds more, such as -lineinfo for profilers."""
    extra = os.environ.get("RAWKERNELS_NVRTC_OPTIONS", "").split()
    return [f"-arch={target}", "-std=c++17", "-default-device", *extra, *kernel.definitions()]


def write_atomically(path: Path, contents: bytes) -> None:
    """Readers see the old file or the new one, whoever else writes or is killed meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(contents)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def cubin(kernel: Variant, target: str) -> bytes:
    """From the cache, where its name covers all that shaped it and a digest shows it to be whole."""
    texts, options = read_sources(kernel.source), options_for(kernel, target)
    key = hashlib.sha256(repr((texts, options, nvrtc_version())).encode()).hexdigest()[:32]
    path = cache_folder() / f"{kernel.source}-{key}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_SIZE] == hashlib.sha256(entry[_DIGEST_SIZE:]).digest():
            return entry[_DIGEST_SIZE:]
    binary, _ = compile_sources(texts, options)
    with contextlib.suppress(OSError):  # without a cache, the next process only compiles again
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
    return binary
