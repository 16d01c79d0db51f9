"""Opening a GPU, and making it current without touching any other."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver
from cupy.cuda import runtime

import rawkernels as rk
from rawkernels import cuda as package
from rawkernels.cuda import compiler, context, device

SUCCESS = driver.CUresult.CUDA_SUCCESS


def fail_with(status):
    def fail(*arguments):
        raise runtime.CUDARuntimeError(status)

    return fail


def test_another_gpu_gets_no_context(monkeypatch):
    current = ["the caller's"]
    monkeypatch.setattr(runtime, "getDevice", lambda: 0)
    monkeypatch.setattr(runtime, "setDevice", lambda number: pytest.fail("That would make a context"))
    monkeypatch.setattr(context, "_primary_context", lambda number: f"that of {number}")
    monkeypatch.setattr(driver, "cuCtxGetCurrent", lambda: (SUCCESS, current[-1]))
    monkeypatch.setattr(driver, "cuCtxSetCurrent", lambda one: (current.append(one), (SUCCESS,))[1])
    with pytest.raises(ZeroDivisionError), context.on_device(3):
        raise ZeroDivisionError
    assert current == ["the caller's", "that of 3", "the caller's"]


@pytest.mark.gpu
def test_a_thread_with_no_context_is_left_with_none(cuda, monkeypatch):
    """As on a machine where the thread's current GPU is another."""
    monkeypatch.setattr(runtime, "getDevice", lambda: -1)

    def work():
        values = cuda.to_numpy(cuda.asarray([1.0, 2.0], "float32")).tolist()
        assert cuda.download(cuda.asarray(values, "float32"))().tolist() == values
        cuda.synchronize()
        return values, int(driver.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result(60) == ([1, 2], 0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_why_it_cannot_work(cuda):
    cuda.zeros(1)
    if not (child := os.fork()):
        try:
            cuda.empty(1)
        except RuntimeError as error:
            os._exit(0 if "spawn" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.fixture
def old_driver(monkeypatch):
    """A machine with one GPU, whose driver is for CUDA 11."""
    card = {"name": b"card", "major": 8, "minor": 6, "multiProcessorCount": 1}
    monkeypatch.setattr(package, "_require_libraries", lambda: None)
    monkeypatch.setattr(package, "_open", package._open.__wrapped__)
    answers = {"getDevice": 0, "getDeviceCount": 1, "getDeviceProperties": card, "driverGetVersion": 11080}
    for name, answer in answers.items():
        monkeypatch.setattr(runtime, name, lambda *arguments, answer=answer: answer)


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        (None, 0, r"driver runs CUDA 11, and cannot load the kernels of NVRTC 1\d; run `pip install"),
        ("getDevice", 35, "cudaErrorInsufficientDriver.*; run `pip install"),
        ("getDevice", 100, "cudaErrorNoDevice[^`]*$"),
        ("getDevice", 3, "fork.*'spawn' method$"),
        ("getDeviceCount", 2, "cudaErrorMemoryAllocation.*other programs hold"),
    ],
)
def test_a_gpu_that_cannot_start_says_what_to_do(old_driver, function, status, message, monkeypatch):
    if function:
        monkeypatch.setattr(runtime, function, fail_with(status))
    with pytest.raises(rk.BackendUnavailableError, match=message):
        package.open_backend("")


def test_the_libraries_load_in_a_read_only_home(tmp_path):
    (tmp_path / "home").write_text("a file, so that not even root can write below it")
    code = "from rawkernels import cuda; cuda._driver_version = lambda: 13000; cuda._require_libraries()"
    variables = {name: value for name, value in os.environ.items() if name != "CUPY_CACHE_DIR"}
    variables |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path))
    known, newer = (device.Properties(0, "card", n, 1, n).target for n in (89, 990))
    assert known == "sm_89" and newer.startswith("compute_")
    ptx = compiler.cubin(compiler.variant("take_rows", WORD="u32"), newer).decode()
    assert f".target sm_{newer.removeprefix('compute_')}" in ptx and ".entry take_rows" in ptx
