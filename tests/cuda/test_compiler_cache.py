"""The cache of compiled kernels."""

import shutil
import subprocess
import sys

import pytest

from rawkernels.cuda import compiler

KERNEL = compiler.variant("take_rows", WORD="u32")
# It is done by a thread that outlives the main one.
COMPILE = """
import threading
from rawkernels.cuda.compiler import started, variant
def work():
    threading.main_thread().join()
    print(len(started([variant("take_rows", WORD="u32")] * 2, "sm_80")[0].result()))
threading.Thread(target=work).start()
"""


@pytest.fixture(autouse=True)
def compilations(tmp_path, monkeypatch):
    """A list that grows each time NVRTC runs, on a cache and sources of this test's own."""
    shutil.copytree(compiler.source_folder(), tmp_path / "source")
    monkeypatch.setenv("RAWKERNELS_CUDA_SOURCE", str(tmp_path / "source"))
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    calls, real = [], compiler.compile_sources
    monkeypatch.setattr(compiler, "compile_sources", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def append(name, text):
    path = compiler.source_folder() / name
    path.write_text(path.read_text("utf-8") + text, "utf-8")


def test_a_second_use_compiles_nothing(compilations):
    assert compiler.cubin(KERNEL, "sm_80") == compiler.cubin(KERNEL, "sm_80")
    assert len(compilations) == 1


def test_kernels_that_compile_side_by_side_keep_their_order():
    kernels = [KERNEL, compiler.variant("take_rows", WORD="u8")]
    compiled = [each.result() for each in compiler.started(kernels, "sm_80")]
    assert all(each.done() for each in compiler.started(kernels, "sm_80"))
    assert compiled == [compiler.cubin(kernel, "sm_80") for kernel in kernels]


def test_a_header_of_a_header_recompiles_it(compilations):
    append("common/common.cuh", '# include "inner.cuh"\n')
    for text in "// one", "// another":
        (compiler.source_folder() / "inner.cuh").write_text(text)
        compiler.cubin(KERNEL, "sm_80")
    assert len(compilations) == 2


def test_what_shapes_a_kernel_recompiles_it(compilations, monkeypatch):
    compiler.cubin(KERNEL, "sm_80")
    append("common/dropout.cuh", "// not included\n")
    compiler.cubin(KERNEL, "sm_80")
    assert len(compilations) == 1
    append("common/common.cuh", "// included\n")
    compiler.cubin(KERNEL, "sm_80")
    compiler.cubin(KERNEL, "sm_90a")
    compiler.cubin(compiler.variant("take_rows", WORD="u8"), "sm_80")
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "99.0")
    compiler.cubin(KERNEL, "sm_80")
    monkeypatch.setenv("RAWKERNELS_NVRTC_OPTIONS", "-lineinfo")
    compiler.cubin(KERNEL, "sm_80")
    assert len(compilations) == 6


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:200] + b"oops" + b[204:]])
def test_a_damaged_entry_is_replaced(compilations, damage):
    good = compiler.cubin(KERNEL, "sm_80")
    (entry,) = compiler.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.cubin(KERNEL, "sm_80") == good == compiler.cubin(KERNEL, "sm_80")
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file, so that not even root can write below it")
    assert compiler.cubin(KERNEL, "sm_80").startswith(b"\x7fELF")


def test_two_writers_after_one_was_killed(compilations):
    killed = f"import os; os.replace = lambda *paths: os.kill(os.getpid(), 9){COMPILE}"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -9
    writers = [subprocess.Popen([sys.executable, "-c", COMPILE], stdout=subprocess.PIPE) for _ in range(2)]
    sizes = [int(writer.communicate()[0]) for writer in writers]
    assert sizes == [len(compiler.cubin(KERNEL, "sm_80"))] * 2
    assert not compilations


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({}, "declares WORD, which its launcher does not"),
        ({"WORD": "u8", "WIDE": 1}, "does not declare WIDE"),
    ],
)
def test_a_missing_or_stray_constant_is_refused(compilations, constants, message):
    with pytest.raises(compiler.CompileError, match=rf"take_rows\.cu {message}"):
        compiler.cubin(compiler.variant("take_rows", **constants), "sm_80")
    assert not compilations


def test_an_older_flat_copy_says_what_to_do():
    folder = compiler.source_folder()
    for path in list(folder.glob("*/*")):
        path.rename(folder / path.name)
    with pytest.raises(FileNotFoundError, match=r"RAWKERNELS_CUDA_SOURCE.*older version.*afresh.*unset"):
        compiler.cubin(KERNEL, "sm_80")


def test_an_error_names_its_line():
    append("rows/take_rows.cu", "nonsense here\n")
    with pytest.raises(compiler.CompileError, match=r"take_rows\.cu\(\d+\): error"):
        compiler.cubin(KERNEL, "sm_80")
