"""From kernel source to a cubin with NVRTC, through a cache on disk. Needs no GPU."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from .._cache import cache_root
from .._includes import folder_in_use, source_and_headers
from .._kernel_cache import cached
from .._threads import Pool, done

SOURCES = Path(__file__).parent.parent / "cuda_src"

_CONSTANTS = re.compile(r"^// Constants\n((?://     .*\n)+)", re.MULTILINE)
_CONSTANT = re.compile(r"^//     (\w+)", re.MULTILINE)


class CompileError(RuntimeError):
    """A source does not fit its launcher, or NVRTC refused it. The message then has its log."""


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
    return folder_in_use(SOURCES, "RAWKERNELS_CUDA_SOURCE", "*/*.cu")


def cache_folder() -> Path:
    return cache_root() / "cuda"


def source_path(source: str) -> str:
    """Such as "rows/embed.cu". No two sources share a name, so launchers need not give the role."""
    folder = source_folder()
    places = (f"{role}/{source}.cu" for role in sorted(os.listdir(folder)))
    paths = [place for place in places if os.path.exists(os.path.join(folder, place))]
    if len(paths) != 1:
        raise CompileError(f"{folder}: got {paths}, expected one {source}.cu in its sub-folders")
    return paths[0]


def read_sources(source: str) -> dict[str, str]:
    """The text of a source file, and then of every header that it may include, by path."""
    return source_and_headers(source_folder(), source_path(source))


@functools.lru_cache(256)
def _constants_in(text: str) -> tuple[str, ...]:
    return tuple(name for lines in _CONSTANTS.findall(text) for name in _CONSTANT.findall(lines))


def declared_constants(texts: dict[str, str]) -> set[str]:
    """The names that a source and its headers list under "// Constants"."""
    return {name for text in texts.values() for name in _constants_in(text)}


def check_constants(kernel: Variant, texts: dict[str, str]) -> None:
    """The compiler would ignore a stray constant, and `#if` would take a missing one for 0."""
    declared, defined = declared_constants(texts), {name for name, _ in kernel.constants}
    faults = [f"declares {name}, which its launcher does not define" for name in sorted(declared - defined)]
    faults += [f"does not declare {name}, which its launcher defines" for name in sorted(defined - declared)]
    if faults:
        path = source_folder() / source_path(kernel.source)
        raise CompileError(f'{path} {", and ".join(faults)}. See "// Constants" in it and in its headers.')


def _call(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return list(results)


def nvrtc_major() -> int:
    return int(_call(nvrtc.nvrtcVersion)[0])


@functools.cache
def nvrtc_version() -> str:
    """NVRTC does not tell its patch level, which may mend a miscompilation, so its size stands in."""
    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    return "{}.{}, {} bytes".format(*_call(nvrtc.nvrtcVersion), os.path.getsize(path) if path else "unknown")


def target_for(capability: int) -> str:
    """Such as "sm_86". A GPU that is newer than NVRTC gets PTX, such as "compute_121", for its driver."""
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    if capability in known:
        return f"sm_{capability}"
    return f"compute_{max(older for older in known if older < capability)}"


def _fetch(get_size: Any, get: Any, program: Any) -> bytes:
    contents = bytearray(*_call(get_size, program))
    _call(get, program, contents)
    return bytes(contents)


def compile_sources(texts: dict[str, str], options: list[str]) -> tuple[bytes, str]:
    """The cubin of the first text (its PTX if the target has no cubin), and the compiler's log."""
    (name, *header_names), (text, *headers) = ([s.encode() for s in part] for part in (texts, texts.values()))
    (program,) = _call(nvrtc.nvrtcCreateProgram, text, name, len(headers), headers, header_names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{status.name} in {name.decode()} {' '.join(options)}\n{report}")
        if any(option.startswith("-arch=compute_") for option in options):
            return _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program).rstrip(b"\0"), report
        return _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def options_for(kernel: Variant, target: str) -> list[str]:
    """`target` is such as "sm_90a". RAWKERNELS_NVRTC_OPTIONS adds more, such as -lineinfo for profilers."""
    more = os.environ.get("RAWKERNELS_NVRTC_OPTIONS", "").split()
    return [f"-arch={target}", "-std=c++17", "-default-device", *more, *kernel.definitions()]


def _job(kernel: Variant, target: str) -> tuple[Path, Callable[[], bytes]]:
    """Its place in the cache, whose name covers all that shapes it, and the call that gives the cubin."""
    texts, options = read_sources(kernel.source), options_for(kernel, target)
    check_constants(kernel, texts)
    key = hashlib.sha256(repr((texts, options, nvrtc_version())).encode()).hexdigest()[:32]
    path = cache_folder() / f"{kernel.source}-{key}.bin"
    return path, functools.partial(cached, path, lambda: compile_sources(texts, options)[0])


def cubin(kernel: Variant, target: str) -> bytes:
    return _job(kernel, target)[1]()


def started(kernels: Iterable[Variant], target: str) -> list[Future[bytes]]:
    """Their cubins. Those that the cache lacks compile side by side, and nobody waits for them here."""
    pool, jobs = Pool(os.cpu_count(), "rawkernels-nvrtc"), (_job(kernel, target) for kernel in kernels)
    futures = [done(fetch()) if os.path.exists(path) else pool.submit(fetch) for path, fetch in jobs]
    pool.shutdown(wait=False)
    return futures
