"""Kernel families, streams, uploads and edited source."""

import shutil

import cupy
import numpy as np
import pytest
from support.closeness import assert_close
from support.dry_device import DryBackend, DryCublas
from support.layer_reference import TOLERANCES, random_weights, reference

import rawkernels as rk
from rawkernels._dtypes import FLOAT16
from rawkernels._records import dropout_key
from rawkernels.cuda import compiler
from rawkernels.cuda.backend import CudaBackend
from rawkernels.cuda.device import Properties, architecture_for, open_device
from rawkernels.cuda.profile import _DELAY
from rawkernels.model import LayerConfig, TransformerLayer


@pytest.mark.parametrize(
    ("capability", "forced", "family", "shared_kb"),
    [
        (75, "", 75, 64),
        (86, "", 80, 99),
        (90, "", 90, 227),
        (120, "", 80, 99),
        (990, "", 80, 99),
        (90, "80", 80, 163),
        (90, "89", 80, 99),
        (90, "sm_75", 75, 64),
        (90, "90a", 90, 227),
        (89, "80", 80, 99),  # never more than the card has
    ],
)
def test_kernels_and_shared_memory(capability, forced, family, shared_kb):
    properties = Properties(0, "card", capability, 1, architecture_for(capability, forced))
    assert (properties.family, properties.shared_bytes()) == (family, 1024 * shared_kb)


@pytest.mark.parametrize(("capability", "forced"), [(80, "90"), (100, "90"), (90, "70"), (80, "86")])
def test_an_architecture_that_cannot_run_is_refused(capability, forced):
    with pytest.raises(ValueError, match="RAWKERNELS_CUDA_ARCH"):
        architecture_for(capability, forced)


@pytest.mark.parametrize(
    ("capability", "cublas", "forks"),
    [
        (100, 120800, False),
        (103, 130100, False),
        (110, 130201, False),
        (100, 130300, True),
        (90, 130100, True),
        (120, 130100, True),
    ],
)
def test_one_stream_where_cublas_errs_beside_itself(capability, cublas, forks, monkeypatch):
    streams = set()
    monkeypatch.setattr(DryCublas, "version", cublas)
    monkeypatch.setattr(DryCublas, "multiply", lambda self, *arguments: streams.add(arguments[-1]))
    backend = DryBackend(capability, monkeypatch)
    layer, x = TransformerLayer(LayerConfig(64, 2), backend, "float16"), backend.empty((2, 9, 64), "float16")
    layer.backward(layer.forward(x))
    assert len(streams) == 1 + forks


@pytest.mark.gpu
def test_a_forced_architecture_has_its_own_shared_memory(cuda, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_CUDA_ARCH", "75")
    with pytest.raises(RuntimeError, match="65,537 bytes of shared memory, of 65,536"):
        open_device(cuda._index).kernel(_DELAY._replace(shared=65537))


@pytest.mark.gpu
@pytest.mark.parametrize("family", [75, 80])
@pytest.mark.parametrize("head", [32, 64, 128])
def test_older_kernels(cuda, family, head, monkeypatch):
    if cuda._gpu.properties.capability < family:
        pytest.skip("This GPU is older than those kernels")
    monkeypatch.setenv("RAWKERNELS_CUDA_ARCH", str(family))
    backend, random = CudaBackend(open_device(cuda._index)), np.random.default_rng(0)
    config, lengths = LayerConfig(2 * head, 2), [300, 1, 0, 129]
    weights = random_weights(config, FLOAT16, random, [""])
    x, dy = random.standard_normal((2, sum(lengths), 2 * head)).astype(FLOAT16)
    layer = TransformerLayer(config, backend, FLOAT16, seed=5)
    layer.load_state_dict(weights)
    actual = {"y": layer.forward(x, lengths=lengths), "dx": layer.backward(dy), **layer.grads}
    for name, expected in reference(config, weights, x, dy, None, lengths, dropout_key(5, 0), [""]).items():
        assert_close(name, backend.to_numpy(actual[name]), expected, TOLERANCES[FLOAT16])
    used = {entry.variant for entry in backend._gpu._kernels}
    assert not any(variant.source.endswith("_hopper") for variant in used)
    multipliers = {dict(v.constants)["MULTIPLIER"] for v in used if v.source == "attention"}
    assert multipliers == {"MMA_K16" if family == 80 else "MMA_K8"}


@pytest.mark.gpu
def test_a_missing_device_is_named(cuda):
    with pytest.raises(rk.BackendUnavailableError, match="cuda:99"):
        rk.get_backend("cuda:99")


@pytest.mark.gpu
def test_uploads_leave_the_host_array_free(cuda):
    """The sizes take each of the three ways, and go around the pinned ring several times."""
    sizes = [3, 256, 257, 300_001, 1_000_000, 1_100_000] * 6
    host, outs = np.empty(max(sizes), np.int32), [cuda.empty(size, np.int32) for size in sizes]
    for i, out in enumerate(outs):
        host[:] = np.arange(host.size) + i
        cuda.upload(host[: out.size], out)
    for i, out in enumerate(outs):
        np.testing.assert_array_equal(cuda.to_numpy(out), np.arange(out.size) + i)


@pytest.mark.gpu
def test_the_callers_stream_stays_current(cuda):
    out, mine, other = cuda.empty(4), cupy.cuda.Stream(), cupy.cuda.Stream()

    def work():
        with cuda.operations() as ops:
            ops.zero(out)

    mine.use()
    try:
        cuda.record(work)()
        for handle in (other.ptr, 0):
            with cuda.on_stream(handle):
                assert cupy.cuda.get_current_stream().ptr == handle
        assert cupy.cuda.get_current_stream().ptr == mine.ptr
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.gpu
def test_the_driver_compiles_ptx(cuda, monkeypatch):
    """As for a GPU that is newer than NVRTC."""
    monkeypatch.setenv("RAWKERNELS_CUDA_ARCH", "75")
    monkeypatch.setattr(compiler, "target_for", lambda capability: "compute_75")
    backend = CudaBackend(open_device(cuda._index))
    assert backend.to_numpy(backend.asarray([1.0, 2.0])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("kind", "offset", "error"), [("complex64", 0, TypeError), ("float32", 2, ValueError)]
)
def test_arrays_that_no_kernel_can_load_are_refused(kind, offset, error, monkeypatch):
    backend = DryBackend(80, monkeypatch)
    with pytest.raises(error, match="array: got"):
        backend.asarray(backend.wrap(4096 + offset, (4,), np.dtype(kind), None))


def test_one_profile_or_tuning_at_a_time(monkeypatch):
    backend = DryBackend(80, monkeypatch)
    with pytest.raises(RuntimeError, match="profiled or tuned already"):
        backend.tune(lambda: backend.tune(lambda: None))
    assert backend.tune(lambda: None) == {}


@pytest.mark.gpu
def test_edited_source_reaches_recorded_work(cuda, tmp_path, monkeypatch):
    backend = CudaBackend(open_device(cuda._index))
    x, index, out = (
        backend.asarray([[1.0], [2.0]]),
        backend.asarray([1, 0], np.int32),
        backend.empty((2, 1), float),
    )

    def work():
        with backend.operations() as ops:
            ops.take_rows(x, index, out)

    replay = backend.record(work)
    replay()
    assert backend.to_numpy(out).tolist() == [[2], [1]]
    source = shutil.copytree(compiler.source_folder(), tmp_path / "source") / "rows/take_rows.cu"
    source.write_text(source.read_text().replace("index[row]", "row"))
    monkeypatch.setenv("RAWKERNELS_CUDA_SOURCE", str(tmp_path / "source"))
    backend.reload_kernels()
    replay()
    assert backend.to_numpy(out).tolist() == [[1], [2]]
