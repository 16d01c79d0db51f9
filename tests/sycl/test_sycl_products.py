"""Both ways to multiply on a CPU, whichever this one would choose."""

import itertools

import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import conform
from support.sycl_devices import open_sycl

from rawkernels._dtypes import as_dtype


@pytest.fixture
def cpu(monkeypatch):
    def choose(**changes):
        backend = open_sycl("cpu")
        monkeypatch.setattr(backend.stream, "shapes", backend.stream.shapes._replace(**changes))
        return backend

    return choose


@pytest.mark.parametrize("kind", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("size", [(1, 3, 5), (13, 1603, 71), (13, 71, 1603), (803, 40, 48)], ids=str)
@pytest.mark.parametrize(
    "changes",
    [
        {"own_products": False},
        {"own_products": True},
        {"own_products": True, "local_bytes": 2**15, "resident_teams": 64},
    ],
    ids=["onemkl", "own", "own in small pieces"],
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


def test_a_rows_bits_do_not_depend_on_its_batch(cpu):
    backend, random = cpu(own_products=True), np.random.default_rng(0)
    x, weight = (random.standard_normal((rows, 1000), np.float32) for rows in (900, 70))
    x[-2] = np.nan
    together, alone = np.empty((900, 70), np.float32), np.empty((1, 70), np.float32)
    with backend.operations() as ops:
        ops.linear(x, weight, None, together)
        ops.linear(x[-1:], weight, None, alone)
    assert np.isfinite(alone).all()
    assert_same_bits("the last row", together[-1:], alone)


def test_a_teams_panels_fit_its_memory(cpu):
    shapes, sizes = cpu().stream.shapes, (1, 17, 384, 769, 3072, 250_002)
    from rawkernels.sycl.product import pieces

    for local, teams, *size in itertools.product((2**15, 2**18), (2, 6, 256), sizes, sizes, sizes):
        _, band, slab = pieces(shapes._replace(local_bytes=local, resident_teams=teams), *size)
        assert 4 * (6 * 16 + band * slab) <= local and band % 16 == slab % 8 == 0
