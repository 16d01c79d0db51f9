"""The shipped SPIR-V, and compiling source that has been edited."""

import shutil
import time
import tomllib
from pathlib import Path

import pytest
from support.packages import needs
from support.sycl_devices import open_sycl, printed, start_python

from rawkernels.sycl import spirv
from rawkernels.sycl.__main__ import rebuild

CAPABILITY = 17
#: Addresses, Linkage, Kernel, Vector16, Float16Buffer, Int64, Groups, Int16, GenericPointer, Int8 and
#: ExpectAssumeKHR. Float64, atomics and everything about sub-groups are absent.
PORTABLE = {4, 5, 6, 7, 8, 11, 18, 22, 38, 39, 5629}

#: Masks a key and prints what that adds to its score.
MASK_A_KEY = """
import numpy as np, rawkernels as rk
backend, out = rk.get_backend("sycl:cpu"), np.empty((1, 1, 1, 128), np.float32)
with backend.operations() as ops:
    ops.prepare_mask(np.array([[[[True, False]]]]), False, out)
print(out[0, 0, 0, 1])
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(spirv.SOURCES, tmp_path / "sources")


def edit(path, old="#include", new="// edited\n#include"):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    return spirv.Module(path, "cpu")


def test_the_shipped_spirv_is_that_of_the_source():
    assert spirv.all_modules()
    assert spirv.stale() == ([], []), "run: python -m rawkernels.sycl"


def test_an_edited_header_makes_exactly_its_users_stale(sources):
    edit(sources / "update.hpp")
    missing, left_over = spirv.stale(sources)
    expected = [(name, target) for name in ("adam", "lamb") for target in spirv.TARGETS]
    assert [(module.source.stem, module.target) for module in missing] == expected
    assert [tuple(path.name.split(".")[:2]) for path in left_over] == expected


def test_every_source_and_module_is_package_data():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["rawkernels"]
    packaged = {path for pattern in patterns for path in spirv.SOURCES.parent.glob(pattern)}
    assert {path for path in spirv.SOURCES.rglob("*") if path.is_file()} <= packaged


def test_kernels_ask_for_nothing_that_an_intel_gpu_may_lack():
    for module in spirv.all_modules():
        asked = {operands[0] for code, _, operands in spirv.instructions(module.load()) if code == CAPABILITY}
        assert asked and asked <= PORTABLE, module


def test_edited_source_survives_a_killed_compiler_and_two_at_once_and_is_cached(sources, monkeypatch, capsys):
    psutil = needs("psutil")
    backend = open_sycl("cpu")
    edit(sources / "prepare_mask.cpp", "? 0.0f : -INFINITE", "? 0.0f : -123.0f")
    (scratch := sources.with_name("scratch")).mkdir()
    victim = start_python(MASK_A_KEY, RAWKERNELS_SYCL_SOURCE=str(sources), TMPDIR=str(scratch))
    while not (any(scratch.iterdir()) and (compilers := psutil.Process(victim.pid).children())):
        assert victim.poll() is None, victim.communicate()
        time.sleep(0.01)
    for process in victim, *compilers:
        process.kill()
    victim.communicate()
    assert not any(spirv.cache_folder().glob("*"))

    pair = [start_python(MASK_A_KEY, RAWKERNELS_SYCL_SOURCE=str(sources)) for _ in range(2)]
    assert [printed(process) for process in pair] == ["-123.0", "-123.0"]
    monkeypatch.setattr(spirv, "installed_library", lambda *_: None)
    for folder, expected in (sources, "-123.0\n"), (spirv.SOURCES, "-inf\n"):
        monkeypatch.setenv("RAWKERNELS_SYCL_SOURCE", str(folder))
        backend.reload_kernels()
        exec(MASK_A_KEY, {})
        assert capsys.readouterr().out == expected


def test_a_damaged_entry_or_a_cache_that_cannot_be_written_only_costs_a_compilation(sources, monkeypatch):
    module, built = spirv.Module(edit(sources / "adam.cpp").source, "gpu"), []
    monkeypatch.setattr(spirv.Module, "compile", lambda _: built.append(1) or b"module")
    assert [module.load(), module.load(), len(built)] == [b"module", b"module", 1]
    (entry,) = spirv.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [module.load(), module.load(), len(built)] == [b"module", b"module", 2]
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(entry))  # a file, under which nothing can be made
    assert module.load() == b"module"


def test_the_rebuild_command_replaces_what_is_stale(sources, capsys):
    open_sycl("cpu")
    module = spirv.Module(sources / "prepare_mask.cpp", "gpu")
    module.shipped.rename(module.shipped.with_name("prepare_mask.gpu.0123.spv"))
    rebuild(sources)
    assert capsys.readouterr().out == f"built {module.shipped.name}\n"
    assert spirv.stale(sources) == ([], [])


def test_a_mistake_is_reported_with_its_place(sources):
    open_sycl("cpu")
    (sources / "new.cpp").write_text("\nint broken = undeclared;\n")
    with pytest.raises(spirv.CompileError, match=r"new.cpp:2:.*undeclared"):
        spirv.Module(sources / "new.cpp", "cpu").load()


@pytest.mark.parametrize(("library", "said"), [(None, "is missing"), ("libm.so.6", "has changed")])
def test_without_a_usable_compiler_only_edited_source_fails(sources, monkeypatch, library, said):
    monkeypatch.setattr(spirv, "installed_library", lambda *_: library)
    assert spirv.Module(sources / "adam.cpp", "cpu").load()
    with pytest.raises(spirv.CompileError, match=rf"adam.cpp.*compiler {said}.*pip install.*undo the edit"):
        edit(sources / "adam.cpp").load()


def test_an_older_copy_says_what_to_do(sources, monkeypatch):
    (sources / "pool.cpp").unlink()
    monkeypatch.setenv("RAWKERNELS_SYCL_SOURCE", str(sources))
    with pytest.raises(
        FileNotFoundError, match=r"RAWKERNELS_SYCL_SOURCE.*no pool\.cpp.*older version.*afresh"
    ):
        spirv.source_folder()
