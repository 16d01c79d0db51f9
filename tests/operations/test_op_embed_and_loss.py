import numpy as np
import pytest
from support.conformance import TOLERANCES, conform

from rawkernels._dtypes import FLOAT32

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 4), (23, 20), (131, 384), (7, 1601), pytest.param(3000, 768, marks=gpu)]
)
@pytest.mark.parametrize("training", [False, True])
def test_embed(backend, dtype, rows, columns, training):
    def case(rig):
        sizes = 97, 30, 2
        ids = rig.indices([rig.random.integers(size, size=rows) for size in sizes])
        tables = tuple(rig.normal(size, columns) for size in sizes)
        norm, out = rig.norm(columns), rig.output("out", rows, columns)
        total = rig.output("total", rows, columns) if training else None
        stats = rig.output("stats", rows, 2, dtype=rig.wide) if training else None
        dropout = rig.dropout(0.1 * training)
        with rig.row_operations(rows, columns) as ops:
            ops.embed(ids, tables, norm, dropout, total, out, stats)

    conform(backend, dtype, case)


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 4), (50, 21), (700, 128), pytest.param(9000, 768, marks=gpu)]
)
@pytest.mark.parametrize(
    "patterns", [("spread", "skewed", "one id"), ("one id", "none", "spread"), ("skewed",)], ids=str
)
def test_embed_grad_tables(backend, dtype, rows, columns, patterns):
    def case(rig):
        choices = {
            "spread": rig.random.integers(-1, 300, rows),
            "skewed": np.minimum(rig.random.zipf(1.5, rows), 301) - 2,
            "one id": np.full(rows, 299),
            "none": np.full(rows, -1),
        }
        ids = np.stack([choices[pattern] for pattern in patterns])
        order, dtotal = rig.indices(np.argsort(ids, kind="stable")), rig.normal(rows, columns)
        dtables = tuple(
            rig.gradient(pattern, 300, columns, accumulate=True, tolerance=TOLERANCES[FLOAT32])
            for pattern in patterns
        )
        with rig.row_operations(rows, columns) as ops:
            ops.embed_grad_tables(dtotal, rig.indices(ids), order, dtables)

    conform(backend, dtype, case)


@pytest.mark.parametrize(
    ("rows", "classes", "columns"),
    [
        (1, 2, 2),
        (33, 3, 8),
        (32, 77, 77),
        (1100, 77, 80),
        (5, 30522, 30528),
        (3, 5003, 5003),
        pytest.param(300, 30522, 30592, marks=gpu),
        pytest.param(6, 250002, 250048, marks=gpu),
    ],
)
def test_cross_entropy(backend, dtype, rows, classes, columns):
    def case(rig):
        values = 3 * rig.random.standard_normal((rows, columns)) + 100 * (np.arange(rows)[:, None] % 3 - 1)
        values[:, classes:] = 500
        labels = rig.random.integers(classes, size=rows)
        labels[0], labels[2::4] = classes - 1, -100
        logits, labels = rig.given(values), rig.indices(labels)
        weight, scale = rig.given([1 / rows], rig.wide, 4), rig.given([1024], FLOAT32, 4)
        losses = [
            rig.output(name, 1, dtype=rig.wide, alignment=4, tolerance=TOLERANCES[FLOAT32], floor=1)
            for name in ("loss", "loss alone", "loss in place")
        ]
        dlogits, both = (
            rig.output("dlogits", rows, columns),
            rig.output("scaled in place", rows, columns, start=values),
        )
        with rig.row_operations(rows, 8, columns) as ops:
            ops.cross_entropy(logits, labels, classes, weight, losses[0], dlogits)
            ops.cross_entropy(logits, labels, classes, weight, losses[1])
            ops.cross_entropy(both, labels, classes, weight, losses[2], both, scale)

    results = conform(backend, dtype, case)
    for name in ("dlogits", "scaled in place"):
        assert not results[name][:, classes:].any() and not results[name][2::4].any()


def test_cross_entropy_with_no_scored_row(backend, dtype):
    def case(rig):
        logits, labels, weight = rig.normal(4, 8), rig.indices([-100] * 4), rig.given([1], rig.wide)
        loss, dlogits = rig.output("loss", 1, dtype=rig.wide), rig.output("dlogits", 4, 8)
        with rig.row_operations(4, 8) as ops:
            ops.cross_entropy(logits, labels, 5, weight, loss, dlogits)

    assert not any(result.any() for result in conform(backend, dtype, case).values())


@pytest.mark.parametrize(("rows", "classes", "columns"), [(33, 3, 8), (9, 77, 77)])
def test_cross_entropy_with_class_weights(backend, dtype, rows, classes, columns):
    def case(rig):
        labels = rig.random.integers(classes, size=rows)
        labels[2::4] = -100
        logits, labels = rig.normal(rows, columns, scale=3), rig.indices(labels)
        class_weights = rig.given(3 * rig.random.random(classes), rig.wide)
        weight, scale = rig.given([1 / rows], rig.wide), rig.given([64], FLOAT32)
        loss = rig.output("loss", 1, dtype=rig.wide, tolerance=TOLERANCES[FLOAT32])
        dlogits = rig.output("dlogits", rows, columns)
        with rig.row_operations(rows, 8, columns) as ops:
            ops.cross_entropy(logits, labels, classes, weight, loss, dlogits, scale, class_weights)

    assert not conform(backend, dtype, case)["dlogits"][2::4].any()


@pytest.mark.parametrize(
    ("rows", "classes", "columns"), [(1, 1, 1), (131, 1, 8), (33, 28, 32), (6, 301, 301)]
)
@pytest.mark.parametrize("kind", ["binary_cross_entropy", "squared_error"])
def test_cell_loss(backend, dtype, rows, classes, columns, kind):
    def case(rig):
        values = 3 * rig.random.standard_normal((rows, columns))
        values[1::8], values[3::8] = 200, -200
        targets = rig.random.choice([0, 0, 1, 0.3], (rows, classes))
        values[:, classes:] = values[2::4] = targets[2::4] = targets[1:, 5::7] = np.nan
        logits, targets = rig.given(values), rig.given(targets, rig.wide)
        weight, scale = rig.given([1 / rows], rig.wide, 4), rig.given([64], FLOAT32, 4)
        positive_weights = rig.given(0.5 + 3 * rig.random.random(classes), rig.wide)
        losses = [
            rig.output(name, 1, dtype=rig.wide, alignment=4, tolerance=TOLERANCES[FLOAT32])
            for name in ("loss", "loss alone", "weighted loss")
        ]
        dlogits, both = (
            rig.output("dlogits", rows, columns),
            rig.output("in place", rows, columns, start=values),
        )
        with rig.row_operations(rows, 8, columns) as ops:
            ops.cell_loss(logits, targets, kind, weight, losses[0], dlogits)
            ops.cell_loss(logits, targets, kind, weight, losses[1])
            ops.cell_loss(both, targets, kind, weight, losses[2], both, scale, positive_weights)

    results = conform(backend, dtype, case)
    for name in ("dlogits", "in place"):
        assert not results[name][:, classes:].any() and not results[name][2::4].any()


@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 4), (7, 21), (300, 64), pytest.param(8192, 768, marks=gpu)]
)
def test_cosent(backend, rows, columns):
    def case(rig):
        vectors = rig.random.standard_normal((2, rows, columns))
        vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
        targets = rig.random.integers(6, size=rows) / 5
        vectors[:, 2::4] = targets[2::4] = np.nan
        first, second, targets = (
            rig.given(each, alignment=4) for each in (20 * vectors[0], vectors[1], targets)
        )
        weight, scale = rig.given([0.5], alignment=4), rig.given([64], FLOAT32, 4)
        loss, alone = (rig.output(name, 1, alignment=4) for name in ("loss", "loss alone"))
        gradients = [rig.output(name, rows, columns, alignment=4) for name in ("dfirst", "dsecond")]
        with rig.row_operations(rows, columns) as ops:
            ops.cosent(first, second, targets, weight, loss, *gradients, scale)
        with rig.row_operations(rows, columns) as ops:
            ops.cosent(first, second, targets, weight, alone)

    results = conform(backend, FLOAT32, case)
    assert not results["dfirst"][2::4].any() and not results["dsecond"][2::4].any()


@pytest.mark.parametrize(("pairs", "columns"), [(13, 20), pytest.param(2048, 768, marks=gpu)])
def test_in_batch_negatives_leave_out_filler(backend, pairs, columns):
    """A filler anchor has a negative label, and a filler candidate a bias of -inf."""
    is_real = np.arange(pairs) % 4 != 2

    def case(rig):
        anchors, candidates = rig.normal(pairs, columns), rig.normal(pairs, columns)
        labels, bias = (
            rig.indices(np.where(is_real, np.arange(pairs), -1)),
            rig.given(np.where(is_real, 0, -np.inf)),
        )
        weight, loss, logits = (
            rig.given([1 / is_real.sum()]),
            rig.output("loss", 1),
            rig.output("dlogits", pairs, pairs),
        )
        queries, keys, dqueries, dkeys = (
            rig.output(name, pairs, columns) for name in ("queries", "keys", "dqueries", "dkeys")
        )
        with rig.row_operations(pairs, columns, pairs) as ops:
            ops.l2_normalize(anchors, queries, 20)
            ops.l2_normalize(candidates, keys)
            ops.linear(queries, keys, bias, logits)
            ops.cross_entropy(logits, labels, pairs, weight, loss, logits)
            ops.linear_grad_input(logits, keys, dqueries)
            ops.linear_grad_weight(logits, queries, dkeys, False)

    results = conform(backend, FLOAT32, case)
    assert not results["dqueries"][~is_real].any() and not results["dkeys"][~is_real].any()
