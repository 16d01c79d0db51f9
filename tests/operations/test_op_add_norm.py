import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import conform, run

from rawkernels._dtypes import FLOAT16
from rawkernels._records import Dropout, dropout_key
from rawkernels.numpy.dropout import keep_rows

LIGHT = [(1, 4), (5, 7), (19, 20), (67, 36), (130, 384), (33, 768), (9, 1600)]
HEAVY = [(3, 8192), (2, 8203), (4099, 768), (1500, 1024), (70000, 16), (300, 2048), (40, 20000)]
sizes = pytest.mark.parametrize(
    ("rows", "columns"), LIGHT + [pytest.param(*size, marks=pytest.mark.gpu) for size in HEAVY]
)


def forward_case(rows, columns, parts):
    def case(rig):
        x = rig.normal(rows, columns, mean=0.5)
        makers = {
            "bias": lambda: rig.normal(columns),
            "dropout": lambda: rig.dropout(0.1),
            "residual": lambda: rig.normal(rows, columns),
            "total": lambda: rig.output("total", rows, columns),
            "norm": lambda: rig.norm(columns),
            "out": lambda: rig.output("out", rows, columns),
            "stats": lambda: rig.output("stats", rows, 2, dtype=rig.wide),
        }
        arguments = {name: makers[name]() for name in parts.split()}
        with rig.row_operations(rows, columns) as ops:
            ops.add_norm(x, **arguments)

    return case


def backward_case(rows, columns, parts):
    names = parts.split()
    accumulate, narrow = "accumulate" in names, "narrow" in names

    def case(rig):
        def gradient(name):
            return rig.gradient(name, columns, accumulate=accumulate, narrow=narrow, size=rows**0.5)

        dout, arguments = rig.normal(rows, columns), {}
        if "norm" in names:
            total = (0.5 + 2 * rig.random.standard_normal((rows, columns))).astype(rig.dtype).astype(float)
            stats = np.stack([total.mean(axis=1), (total.var(axis=1) + 1e-5) ** -0.5], axis=1)
            arguments = {
                "norm": rig.norm(columns),
                "total": rig.given(total),
                "stats": rig.given(stats, rig.wide),
            }
            arguments |= {"dgain": gradient("dgain"), "dshift": gradient("dshift")}
        makers = {
            "dskip": lambda: rig.normal(rows, columns),
            "dropout": lambda: rig.dropout(0.1),
            "dtotal": lambda: rig.output("dtotal", rows, columns),
            "dx": lambda: rig.output("dx", rows, columns),
            "dbias": lambda: gradient("dbias"),
            "rebuilt": lambda: rig.output("rebuilt", rows, columns),
        }
        arguments |= {name: make() for name, make in makers.items() if name in names}
        with rig.row_operations(rows, columns) as ops:
            ops.add_norm_backward(
                dout, accumulate=accumulate, dropout_last="dropout_last" in names, **arguments
            )

    return case


@sizes
def test_forward(backend, dtype, rows, columns):
    conform(backend, dtype, forward_case(rows, columns, "bias dropout residual total norm out stats"))


@sizes
def test_backward(backend, dtype, rows, columns):
    conform(backend, dtype, backward_case(rows, columns, "norm dskip dropout dtotal dx dbias"))


def test_a_very_wide_row(backend):
    conform(backend, FLOAT16, forward_case(2, 8203, "bias dropout residual total norm out stats"))
    conform(backend, FLOAT16, backward_case(2, 8203, "norm dskip dropout dtotal dx dbias"))


@pytest.mark.parametrize("columns", [36, 384])
@pytest.mark.parametrize(
    "parts",
    ["norm out", "norm out stats", "dropout total", "bias dropout residual total", "bias residual norm out"],
)
def test_forward_with_parts_absent(backend, dtype, columns, parts):
    conform(backend, dtype, forward_case(41, columns, parts))


@pytest.mark.parametrize("columns", [36, 384])
@pytest.mark.parametrize(
    "parts",
    [
        "dx dbias",
        "dropout dx",
        "dropout dx dbias accumulate",
        "norm dtotal",
        "norm dropout dropout_last dtotal",
        "norm dskip dtotal narrow",
        "norm dskip dtotal rebuilt",
        "norm dtotal dx dbias accumulate",
        "norm dropout dtotal dx dbias accumulate narrow",
    ],
)
def test_backward_with_parts_absent(backend, dtype, columns, parts):
    conform(backend, dtype, backward_case(41, columns, parts))


@pytest.mark.parametrize("columns", [20, 768])
def test_output_can_be_rebuilt_from_the_total(backend, dtype, columns):
    def case(rig):
        x, residual, norm = rig.normal(9, columns), rig.normal(9, columns), rig.norm(columns)
        total, out, again = (rig.output(name, 9, columns) for name in ("total", "out", "again"))
        with rig.row_operations(9, columns) as ops:
            ops.add_norm(x, residual=residual, total=total, norm=norm, out=out)
            ops.add_norm(total, norm=norm, out=again)

    results = run(backend, dtype, case)
    assert_same_bits("again", results["again"], results["out"])


def test_variance_survives_a_large_mean_and_may_be_zero(backend):
    def case(rig):
        values = 1000 + rig.random.standard_normal((6, 256))
        values[0] = 0
        x, norm, out = rig.given(values), rig.norm(256, eps=1e-12), rig.output("out", 6, 256, tolerance=1e-3)
        with rig.row_operations(6, 256) as ops:
            ops.add_norm(x, norm=norm, out=out)

    conform(backend, np.dtype("float32"), case)


@pytest.mark.parametrize("probability", [1e-3, 0.1, 0.5, 0.75, 0.999])
def test_dropout_draws_exactly_the_reference_bits(backend, probability):
    def case(rig):
        ones, dropout = rig.given(np.ones((200, 520))), rig.dropout(probability, site=35)
        with rig.row_operations(200, 520) as ops:
            ops.add_norm(ones, dropout=dropout, total=rig.output("total", 200, 520))

    kept = run(backend, np.dtype("float32"), case)["total"] != 0
    assert_same_bits("kept", kept, keep_rows(Dropout(probability, dropout_key(3, 7), 35), 200, 520))
