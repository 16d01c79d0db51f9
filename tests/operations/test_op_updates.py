import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import TOLERANCES, conform, run

from rawkernels import _records as records
from rawkernels._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from rawkernels._records import TENSOR_ROW, LossScaling, Update

SIZES = [5, 0, 1, 4096, 70003, 33, 0]
UPDATE = Update(lr=0.05, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.1, step=3)
#: grad, param, moments, working copy
TYPES = {
    "fp32": (FLOAT32, FLOAT32, FLOAT32, None),
    "fp16": (FLOAT16, FLOAT16, FLOAT16, None),
    "bf16": (BFLOAT16, BFLOAT16, BFLOAT16, None),
    "bf16 working": (FLOAT32, FLOAT32, FLOAT32, BFLOAT16),
    "fp16 master": (FLOAT16, FLOAT32, FLOAT32, FLOAT16),
    "wide moments": (BFLOAT16, BFLOAT16, FLOAT32, None),
}


def make_table(rig, types, sizes=SIZES, alignment=16, counters=False, amsgrad=False):
    """Tensor i has the i-th of `types`, in turn."""
    rows = np.zeros(len(sizes), TENSOR_ROW)
    for i, (row, size) in enumerate(zip(rows, sizes, strict=True)):
        grad, param, moment, working = TYPES[types[i % len(types)]]
        coarsest = max(TOLERANCES[param], TOLERANCES[moment])

        def output(field, dtype, start, i=i, size=size, coarsest=coarsest):
            tolerance = max(coarsest, TOLERANCES[dtype])
            name = f"{field} {i}"
            return rig.output(
                name, size, dtype=dtype, start=start, alignment=alignment, tolerance=tolerance, floor=0.1
            )

        noise = rig.random.standard_normal((5, size))
        arrays = {
            "grad": rig.given(noise[0], grad, alignment),
            "param": output("param", param, 0.2 * noise[1]),
            "m": output("m", moment, noise[2]),
            "v": output("v", moment, 0.1 + noise[3] ** 2),
        }
        if amsgrad:
            arrays["v_max"] = output("v_max", moment, 0.1 + noise[4] ** 2)
        if working:
            arrays["working"] = output("working", working, 9)
        for field, array in arrays.items():
            row[field] = rig.backend.address(array)
            row[f"{'moment' if field in ('m', 'v', 'v_max') else field}_type"] = FLOATS.index(array.dtype)
        if counters:
            row["step"] = rig.backend.address(float32_bits(rig, f"step {i}", [i]))
        row["size"] = size
    return rig.backend.tensor_table(rows)


def float32_bits(rig, name, values):
    """Values that stay float32 in the reference too, and must match it exactly."""
    start = np.array(values, np.float32).view(np.int32)
    return rig.output(name, len(values), dtype=np.int32, start=start, alignment=4, tolerance=0)


def update_case(kind, update=UPDATE, skip=None, scaled=False, option=True, **table_options):
    def case(rig):
        table = make_table(rig, **table_options)
        arrays = {} if skip is None else {"skip": rig.given([skip], skip.dtype, 1)}
        if scaled:
            arrays |= {"lr_scale": rig.given([0.5], FLOAT32, 4), "grad_scale": rig.given([3], FLOAT32, 4)}
        count = len(table_options.get("sizes", SIZES))
        coarsest = max(TOLERANCES[TYPES[name][2]] for name in table_options["types"])
        coefficients = rig.output("coefficients", count, start=-1, tolerance=coarsest)
        with rig.operations() as ops:
            if kind == "adam":
                ops.adam(table, update._replace(**arrays), option)
            else:
                ops.lamb(table, update._replace(**arrays), option, (0.05, 0.13), coefficients)

    return case


kinds = pytest.mark.parametrize("kind", ["adam", "lamb"])


@kinds
@pytest.mark.parametrize("types", [*([name] for name in TYPES), list(TYPES)], ids=[*TYPES, "mixed"])
@pytest.mark.parametrize("alignment", [16, 1])
def test_types_and_alignments(backend, kind, types, alignment):
    results = conform(backend, FLOAT32, update_case(kind, types=types, alignment=alignment))
    for name, working in results.items():
        if name.startswith("working"):
            assert_same_bits(name, working, results[name.replace("working", "param")].astype(working.dtype))


@kinds
@pytest.mark.parametrize(
    "options",
    [
        {"option": False},
        {"counters": True},
        {"scaled": True, "skip": np.int32(0)},
        {"update": UPDATE._replace(bias_correction=False, weight_decay=0.0)},
        {"update": UPDATE._replace(grad_factor=-1.0), "option": False},
        {"update": UPDATE._replace(beta1=0.9, beta2=0.999, step=1)},
        {"update": UPDATE._replace(beta1=0.0, beta2=0.9999, step=20000)},
        {"sizes": []},
        {"sizes": [0]},
        {"sizes": [n % 23 for n in range(150)], "counters": True},
    ],
    ids=[
        "other-mode",
        "counters",
        "scaled",
        "plain",
        "maximize",
        "first-step",
        "late-step",
        "no-rows",
        "only-empty",
        "many",
    ],
)
def test_options(backend, kind, options):
    conform(backend, FLOAT32, update_case(kind, types=["fp32"], **options))


@pytest.mark.gpu
@kinds
def test_large_tensors(backend, kind):
    conform(backend, FLOAT32, update_case(kind, types=["bf16 working"], sizes=[3_000_001, 7], counters=True))


def test_amsgrad(backend):
    conform(backend, FLOAT32, update_case("adam", types=list(TYPES), amsgrad=True))


@kinds
@pytest.mark.parametrize("skip", [np.float32(1), np.int32(256), np.int64(2**40), np.True_], ids=repr)
def test_a_skipped_update_changes_nothing(backend, kind, skip):
    options = {"types": ["bf16 working"], "counters": True}
    before = run(backend, FLOAT32, lambda rig: make_table(rig, **options))
    after = run(backend, FLOAT32, update_case(kind, skip=skip, **options))
    for name, values in before.items():
        assert_same_bits(name, after[name], values)


def gradient_table(rig, gradients, alignment=16):
    rows = np.zeros(len(gradients), TENSOR_ROW)
    for row, values in zip(rows, gradients, strict=True):
        row["grad"] = rig.backend.address(rig.given(values, values.dtype, alignment))
        row["size"], row["grad_type"] = values.size, FLOATS.index(values.dtype)
    return rig.backend.tensor_table(rows)


def checked_state(backend, steps, max_norm=0.0, scaling=None, scale=1.0, alignment=16):
    """The state after `check_gradients` on each list of gradients in `steps`."""

    def case(rig):
        start = np.zeros(records.GRADIENT_STATE_SIZE)
        start[records.LOSS_SCALE] = scale
        state = rig.output("state", len(start), start=start)
        rig.tables = [gradient_table(rig, gradients, alignment) for gradients in steps]
        for table in rig.tables:
            with rig.operations() as ops:
                ops.check_gradients(table, state, max_norm, scaling)

    return run(backend, FLOAT32, case)["state"]


@pytest.mark.parametrize("max_norm", [0.0, 1.0, 1e6])
@pytest.mark.parametrize(("sizes", "alignment"), [(SIZES, 16), ([*SIZES, 1_000_001], 1), ([], 16)])
def test_gradient_norm_and_clipping(backend, max_norm, sizes, alignment):
    random = np.random.default_rng(0)
    gradients = [(300 * random.standard_normal(size)).astype(FLOATS[i % 3]) for i, size in enumerate(sizes)]
    norm = np.sqrt(sum((values.astype(float) ** 2).sum() for values in gradients)) / 8
    state = checked_state(backend, [gradients] * 2, max_norm, scale=8, alignment=alignment)
    assert state[records.GRAD_NORM] == pytest.approx(norm, rel=1e-5)
    assert state[records.GRAD_SCALE] == pytest.approx(8 * max(1, norm / (max_norm or np.inf)), rel=1e-5)
    assert state[[records.SKIP, records.SKIPPED_STEPS, records.LOSS_SCALE]].tolist() == [0, 0, 8]


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_one_value_that_is_not_finite_skips_the_step(backend, dtype, bad):
    values = np.ones(70003, dtype)
    values[-1] = bad
    state = checked_state(backend, [[np.ones(5, dtype), values]], max_norm=1.0)
    assert state[[records.SKIP, records.SKIPPED_STEPS, records.LOSS_SCALE]].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("history", "scale"),
    [("x", 8), ("xx", 4), ("x.x", 4), ("xxxxx", 2), ("..", 8), ("...", 16), ("..x..", 8), ("x...x", 16)],
)
def test_dynamic_loss_scale(backend, history, scale):
    steps = [[np.array([1, np.inf if mark == "x" else 1], np.float32)] for mark in history]
    state = checked_state(backend, steps, scaling=LossScaling(window=3, hysteresis=2, minimum=2), scale=8)
    assert state[records.LOSS_SCALE] == scale
    assert state[records.SKIPPED_STEPS] == history.count("x")
    assert state[records.SKIP] == history.endswith("x")
    if history.endswith("."):
        assert state[records.GRAD_SCALE] == 8  # the scale that these gradients were made with
