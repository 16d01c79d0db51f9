"""Every way to multiply on a CPU, whichever this one would choose."""

import itertools
import math

import numpy as np
import pytest
from support.closeness import assert_close, assert_same_bits
from support.conformance import conform
from support.sycl_devices import open_sycl
from support.training_runs import labelled_rows, small_run

from rawkernels import get_backend
from rawkernels._dtypes import BFLOAT16, as_dtype
from rawkernels.model import LayerConfig, Pipeline, TransformerLayer, train


@pytest.fixture
def cpu(monkeypatch):
    def choose(**changes):
        backend, changes = open_sycl("cpu"), {"bfloat16_products": False} | changes
        monkeypatch.setattr(backend.stream, "shapes", backend.stream.shapes._replace(**changes))
        return backend

    return choose


@pytest.mark.parametrize("kind", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "size", [(1, 3, 5), (13, 1603, 71), (13, 71, 1603), (803, 40, 48), (20, 800, 352)], ids=str
)
@pytest.mark.parametrize(
    "changes",
    [
        {"own_products": False},
        {"bfloat16_products": True},
        {"own_products": True},
        {"own_products": True, "local_bytes": 2**15, "resident_teams": 64},
    ],
    ids=["onemkl", "onemkl in bfloat16", "own", "own in small pieces"],
)
def test_several_slabs_bands_and_runs_with_ragged_ends(cpu, changes, size, kind):
    rows, inputs, outputs = size

    def case(rig):
        x, weight = rig.normal(rows, inputs), rig.normal(outputs, inputs, scale=max(size[1:]) ** -0.5)
        bias, dy = rig.normal(outputs), rig.normal(rows, outputs)
        plain, before, after = (rig.output(name, rows, outputs) for name in ("plain", "before", "after"))
        dx = rig.output("dx", rows, inputs)
        with rig.row_operations(*size) as ops:
            ops.linear(x, weight, None, plain)
            ops.linear_activation(x, weight, bias, "gelu_erf", before, after)
            ops.linear_grad_input(dy, weight, dx, x)

    conform(cpu(**changes), as_dtype(kind), case)


@pytest.fixture
def types(cpu, monkeypatch):
    """Of the operands of each product that goes to oneMKL."""
    cpu()
    from rawkernels.sycl import linear, onemkl

    def noting(stream, a, *others):
        noted.append(a.dtype.name)
        onemkl.multiply(stream, a, *others)

    noted = []
    monkeypatch.setattr(linear, "multiply", noting)
    return noted


@pytest.mark.parametrize("chosen", [False, True])
def test_a_layer_is_right_with_the_product_that_was_chosen(cpu, types, chosen):
    backend = cpu(bfloat16_products=chosen)

    def results(backend):
        layer = TransformerLayer(LayerConfig(hidden_size=64, num_heads=2), backend=backend, dtype="bf16")
        x, dy = np.random.default_rng(0).standard_normal((2, 3, 19, 64), np.float32).astype(BFLOAT16)
        arrays = {"y": layer.train().forward(x), "dx": layer.backward(dy), **layer.grads}
        return {name: backend.to_numpy(array) for name, array in arrays.items()}

    found = results(backend)
    for name, expected in results(get_backend("numpy")).items():
        assert_close(name, found[name], expected, 1e-2)
    assert types == ["bfloat16"] * 12 if chosen else set(types) == {"float32"}


def test_a_pipeline_embeds_and_replays_with_bfloat16_products(cpu, types, tmp_path):
    folder, texts = train(**small_run(tmp_path))["out"], [text for text, _ in labelled_rows(30, seed=3)]
    pipeline = Pipeline(folder, cpu(bfloat16_products=True), "bfloat16")
    for order in texts, texts[::-1]:  # the second has the first's shape
        assert_close("vectors", pipeline.embed(order), Pipeline(folder, "numpy").embed(order), 1e-2)
    assert set(types) == {"bfloat16"}


AVX512 = "Intel(R) Advanced Vector Extensions 512 (Intel(R) AVX-512)"
BOOST = "with support of Intel(R) Deep Learning Boost (Intel(R) DL Boost)"


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("Intel(R) Architecture processors", False),  # any of AMD's
        ("Intel(R) Advanced Vector Extensions 2 (Intel(R) AVX2) enabled processors", False),
        (f"{AVX512} {BOOST}", False),
        (f"{AVX512} {BOOST} and bfloat16", True),
        (
            f"{AVX512} with support for INT8, BF16, FP16 (limited) instructions, and "
            "Intel(R) Advanced Matrix Extensions (Intel(R) AMX) with INT8 and BF16",
            True,
        ),
    ],
    ids=["amd", "avx2", "cascade lake", "cooper lake", "sapphire rapids"],
)
def test_bfloat16_is_kept_only_where_onemkl_has_instructions_for_it(cpu, monkeypatch, name, chosen):
    device = cpu().stream.queue.sycl_device
    from rawkernels.sycl import backend, onemkl

    assert onemkl.instruction_set().startswith("Intel(R) A")
    monkeypatch.setattr(onemkl, "instruction_set", lambda: name)
    assert backend.SyclBackend(device, "sycl:cpu", as_gpu=False).stream.shapes.bfloat16_products == chosen
    assert not backend.SyclBackend(device, "sycl:0", as_gpu=True).stream.shapes.bfloat16_products


@pytest.mark.parametrize("columns", [70, 64])
@pytest.mark.parametrize("activation", [None, "gelu_erf"])
def test_a_rows_bits_do_not_depend_on_its_batch(cpu, activation, columns):
    backend, random = cpu(own_products=True), np.random.default_rng(0)
    x, weight = (random.standard_normal((rows, 1000), np.float32) / 5 for rows in (900, columns))
    x[-2], bias = np.nan, random.standard_normal(columns, np.float32)
    together, alone = np.empty((900, columns), np.float32), np.empty((1, columns), np.float32)
    with backend.operations() as ops:
        ops.linear_activation(x, weight, bias, activation, None, together)
        ops.linear_activation(x[-1:], weight, bias, activation, None, alone)
    assert np.isfinite(alone).all()
    assert_same_bits("the last row", together[-1:], alone)


@pytest.mark.parametrize("own", [False, True])
def test_gelu_has_float32s_accuracy_at_any_size(cpu, own):
    far = np.geomspace(10, 3e38, 600)
    x = np.concatenate([np.linspace(-10, 10, 96_000), far, -far]).astype(np.float32).reshape(-1, 16)
    out = np.empty_like(x)
    with cpu(own_products=own).operations() as ops:
        ops.linear_activation(x, np.eye(16, dtype=np.float32), None, "gelu_erf", None, out)
    gate = np.vectorize(math.erfc)(x.astype(np.float64) / -math.sqrt(2)) / 2
    assert abs(out / x - gate).max() < 2e-7
    assert not out[x < -15].any()


def test_a_teams_panels_fit_its_memory(cpu):
    shapes, sizes = cpu().stream.shapes, (1, 17, 384, 769, 3072, 250_002)
    from rawkernels.sycl.product import pieces

    for local, teams, *size in itertools.product((2**15, 2**18), (2, 6, 256), sizes, sizes, sizes):
        _, band, slab = pieces(shapes._replace(local_bytes=local, resident_teams=teams), *size)
        assert 4 * (6 * 16 + band * (slab + 1)) <= local and band % 16 == slab % 16 == 0
