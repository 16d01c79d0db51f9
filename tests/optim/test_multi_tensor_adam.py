import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.closeness import assert_close, assert_same_bits
from support.conformance import TOLERANCES, Rig
from support.hardships import LAYOUTS, laid_out, seeded, together
from support.packages import needs

import rawkernels as rk
from rawkernels._adam import _owners
from rawkernels._dtypes import FLOAT32, FLOATS

GOLDEN = np.load(Path(__file__).parents[1] / "golden" / "optimizers.npz")
SETTINGS = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "step": 1, "mode": 1}
SETTINGS |= {"bias_correction": 1, "weight_decay": 0.0, "chunk_size": 65536, "noop_flag": None}


@pytest.fixture(autouse=True)
def select(backend, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_BACKEND", backend.spec)


def adam(lists, **changes):
    rk.multi_tensor_adam(tensor_lists=lists, **SETTINGS | changes)


def unit_lists(backend, shapes, dtypes=None):
    """p = g = 1, so that each step takes lr off p."""
    pairs = list(zip(shapes, dtypes or ["float32"] * len(shapes), strict=True))
    lists = [[backend.zeros(shape, dtype) for shape, dtype in pairs] for _ in range(4)]
    for array in lists[0] + lists[1]:
        backend.upload(np.ones(array.shape, array.dtype), array)
    return lists


def assert_all(backend, array, value):
    np.testing.assert_allclose(backend.to_numpy(array).astype(np.float64), value, rtol=1e-5)


@pytest.mark.parametrize("correction", [0, 1])
@pytest.mark.parametrize("mode", [0, 1])
def test_matches_deepspeed(backend, mode, correction):
    def cut(flat):
        return [backend.asarray(part.copy()) for part in np.split(flat, np.cumsum(GOLDEN["sizes"])[:-1])]

    params, m, v = cut(GOLDEN["start"]), cut(0 * GOLDEN["start"]), cut(0 * GOLDEN["start"])
    flag = backend.zeros(1, "int32")
    for step, grad in enumerate(GOLDEN["grads"], 1):
        grads = cut(grad)
        rk.multi_tensor_adam(
            step, flag, [grads, params, m, v], 0.01, 0.9, 0.999, 1e-8, step, mode, correction, 0.1
        )
        assert_same_bits("gradients", np.concatenate([backend.to_numpy(g) for g in grads]), grad)
    result = np.concatenate([backend.to_numpy(p) for p in params])
    assert_close("params", result, GOLDEN[f"adam_mode{mode}_correction{correction}"], 1e-5)


def test_empty_and_scalar_tensors_and_numpy_scalars(backend):
    lists = unit_lists(backend, [(0, 3), 4, (), 0])
    adam(lists, lr=np.float32(0.1), step=np.int64(1), mode=True, weight_decay=0)
    assert_all(backend, lists[1][1], 0.9)
    assert_all(backend, lists[1][2], 0.9)
    adam([[], [], [], []])


def test_mixed_types(backend):
    lists = unit_lists(backend, [5, 5, 5], ["float16", "float32", "bfloat16"])
    adam(lists)
    for param, expected in zip(lists[1], [np.float16(0.9), 0.9, 0.8984375], strict=True):
        assert_all(backend, param, expected)


def test_noop_flag_skips_even_when_the_table_is_known(backend):
    lists = unit_lists(backend, [7])
    adam(lists, noop_flag=backend.zeros(1, "int32"))
    for flag in backend.asarray(np.array([256], np.int64)), 1:
        adam(lists, noop_flag=flag, step=2)
    assert_all(backend, lists[1][0], 0.9)
    assert_all(backend, lists[2][0], 0.1)


def test_any_strides(backend):
    grad = np.random.default_rng(0).standard_normal((4, 6), np.float32)
    block = backend.zeros((6, 4, 4))  # p, m and v are interleaved in it
    for step in 1, 2:
        adam([[backend.asarray(grad).T], *([block[::-1, :, k]] for k in range(3))], step=step)
    result = backend.to_numpy(block)[::-1]
    assert_close("p", result[..., 0], -0.2 * np.sign(grad.T), 1e-4)
    assert_close("m", result[..., 1], 0.19 * grad.T, 1e-5)
    assert not result[..., 3].any()


def test_any_tensors_between_guards(backend):
    sizes = st.sampled_from([0, 1, 3, 64, 67])
    tensors = st.tuples(
        sizes, sizes, st.tuples(*[st.sampled_from(FLOATS[:3])] * 3), st.tuples(*[LAYOUTS] * 4)
    )

    @seeded(6 if backend.name == "cuda" else 15)
    @given(st.lists(tensors, min_size=1, max_size=3), st.booleans(), st.integers(1, 1000))
    def check(specs, decoupled, step):
        rig, lists, expected = Rig(backend, FLOAT32), [], []

        def read(values, alignment):
            return rig.given(values, values.dtype, alignment)

        def written(values, alignment):
            return rig.output(
                "a tensor", *values.shape, dtype=values.dtype, start=values, alignment=alignment
            )

        for *shape, types, layouts in specs:
            noise = rig.random.standard_normal((4, *shape))
            starts = [
                a.astype(t) for a, t in zip([*noise[:3], 1 + noise[3] ** 2], [*types, types[2]], strict=True)
            ]
            lists.append(list(map(laid_out, [read, *[written] * 3], starts, layouts)))
            g, p, m, v = (start.astype(float) for start in starts)
            g = g + 0.1 * p * (not decoupled)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            direction = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
            expected.append((p - 0.1 * (direction + 0.1 * p * decoupled), m, v))
        adam(list(zip(*lists, strict=True)), step=step, mode=decoupled, weight_decay=0.1)
        rig.results()
        for arrays, references in zip(lists, expected, strict=True):
            for name, array, reference in zip("pmv", arrays[1:], references, strict=True):
                assert_close(name, backend.to_numpy(array), reference, TOLERANCES[array.dtype], floor=0.1)

    check()


def test_threads_with_their_own_tensors(backend):
    def run(size):
        for _ in range(4):  # tables come and go while the other threads look for theirs
            lists = unit_lists(backend, [size, 5])
            for step in 1, 2, 3:
                adam(lists, step=step)
            assert_all(backend, lists[1][0], 0.7)

    together(backend, *(lambda size=size: run(size) for size in (1, 70, 5000)))


def test_a_changed_list_is_noticed_and_no_tensor_is_kept_alive(backend):
    lists = unit_lists(backend, [3, 3, 3])
    adam(lists)
    adam(lists, step=2)
    old, watcher = lists[1][1], weakref.ref(_owners(lists)[5])
    lists[1][1] = unit_lists(backend, [3])[1][0]
    adam(lists, step=3)
    assert_all(backend, old, 0.8)
    assert_all(backend, lists[1][1], 0.9)
    del lists
    gc.collect()
    assert watcher() is None


def test_new_tensors_at_the_addresses_of_dead_ones(backend):
    for size in range(1, 30):
        lists = unit_lists(backend, [size])
        adam(lists)
        assert_all(backend, lists[1][0], 0.9)
        del lists


def test_torch_tensors_whose_storage_is_swapped(backend):
    device = "cuda" if backend.name == "cuda" else "cpu"
    lists = [[torch.full((4,), value, device=device)] for value in (1.0, 1.0, 0.0, 0.0)]
    param = lists[1][0] = torch.nn.Parameter(lists[1][0])
    adam(lists)
    adam(lists, step=2)
    old, param.data = param.data, torch.full((4,), 5.0, device=device)
    adam(lists, step=3)
    assert old.tolist() == pytest.approx([0.8] * 4, rel=1e-5)
    assert param.tolist() == pytest.approx([4.9] * 4, rel=1e-5)


def replaced(lists, k, value):
    return [[column[0], value] if i == k else column for i, column in enumerate(lists)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b, t: t[:3], "expected four lists"),
        (lambda b, t: [*t[:3], t[3][:1]], r"lengths \[2, 2, 2, 1\]"),
        (lambda b, t: replaced(t, 2, b.zeros(5)), r"tensor_lists\[2\]\[1\]: got shape \[5\], expected \[4\]"),
        (lambda b, t: replaced(t, 0, b.zeros(4, "int32")), r"\[0\]\[1\]: got dtype int32"),
        (lambda b, t: replaced(t, 3, b.zeros(4, "float16")), r"\[3\]\[1\]: got dtype float16"),
        (lambda b, t: replaced(t, 0, None), r"\[0\]\[1\]: got a NoneType"),
        (lambda b, t: replaced(t, 1, t[1][0]), "overlaps"),
        (lambda b, t: replaced(t, 0, t[3][0][::-1]), "overlaps"),
    ],
)
def test_bad_tensors_change_nothing(backend, spoil, message):
    lists = unit_lists(backend, [4, 4])
    with pytest.raises((TypeError, ValueError), match=message):
        adam(spoil(backend, lists))
    assert_all(backend, lists[1][0], 1)


@pytest.mark.parametrize(
    "change",
    [
        {"lr": -1},
        {"lr": "0.1"},
        {"beta1": 1},
        {"epsilon": np.nan},
        {"step": 0},
        {"step": 2**63},
        {"mode": 2},
        {"noop_flag": [0, 0]},
    ],
)
def test_bad_settings_are_named(backend, change):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))}: got"):
        adam(unit_lists(backend, [4]), **change)


def test_host_arrays(backend):
    lists = unit_lists(rk.get_backend("numpy"), [4, 4])
    lists[0][1] = lists[0][0] = np.broadcast_to(np.float32(1), 4)  # gradients are only read
    adam(lists)
    np.testing.assert_allclose(lists[1], 0.9, rtol=1e-5)
    lists[1][1].flags.writeable = False
    with pytest.raises(ValueError, match=r"tensor_lists\[1\]\[1\]: got a read-only"):
        adam(lists)


@pytest.mark.gpu
def test_mixed_devices(backend):
    with pytest.raises(ValueError, match=r"\[2\]\[1\]: got an array on the host, expected one on cuda"):
        adam(replaced(unit_lists(backend, [4, 4]), 2, np.zeros(4, np.float32)))


@pytest.mark.gpu
def test_more_values_than_32_bits_count(backend):
    cupy = needs("cupy")
    lists = [[cupy.full(2**31 + 8, value, np.float16)] for value in (1, 1, 0, 0)]
    adam(lists)
    ends = [float(lists[1][0][i]) for i in (0, 2**31 - 1, 2**31, -1)]
    del lists
    cupy.get_default_memory_pool().free_all_blocks()
    assert ends == [float(np.float16(0.9))] * 4
