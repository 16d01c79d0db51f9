import functools

import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import TOLERANCES, Rig, conform

import rawkernels as rk
from rawkernels._dtypes import FLOAT16
from rawkernels._records import MASK_PADDING, Attention, Extent

gpu = pytest.mark.gpu
UNEVEN = [5, 0, 1, 67, 16, 0, 130, 33, 0]
LONG = [700, 0, 129, 512, 1, 255, 384, 64]


def attention_case(
    lengths, heads, head_size, *, causal=False, dropout=0.0, mask=None, max_length=None, **options
):
    """Forward, forward for inference, and backward. `mask` is a user's; `options` are below."""
    tokens, hidden, longest = sum(lengths), heads * head_size, max_length or max(lengths)
    spread, accumulate = options.get("spread", 1.0), options.get("accumulate", False)

    def forward(rig):
        extent = Extent(tokens, len(lengths), longest, hidden, heads, 1, rig.dtype)
        qkv, dout = rig.normal(tokens, 3 * hidden, scale=spread), rig.normal(tokens, hidden)
        prepared = None
        if mask is not None:
            rows = longest if causal and mask.dtype != bool else mask.shape[2]
            padded = -(-longest // MASK_PADDING) * MASK_PADDING
            prepared = rig.opaque("mask", *mask.shape[:2], rows, padded, dtype=rig.wide)
            with rig.operations() as ops:
                ops.prepare_mask(rig.given(mask, mask.dtype), causal and rows > 1, prepared)
        offsets, site = rig.indices(np.cumsum([0, *lengths])), rig.dropout(dropout)
        spec = Attention(offsets, longest, heads, causal, prepared, site)

        size = rig.backend.attention_bits_size(extent) if dropout else 0
        bits = rig.opaque("bits", size, dtype=np.uint8) if size else None
        lse, unused = (rig.opaque(name, heads, tokens, dtype=rig.wide) for name in ("lse", "second lse"))
        tolerance = TOLERANCES[rig.dtype] * spread  # rounding a score costs in proportion to its size
        out = rig.output("out", tokens, hidden, tolerance=tolerance)
        with rig.operations(extent) as ops:
            ops.attention(qkv, spec, out, lse, bits)
        with rig.operations(extent) as ops:
            ops.attention(
                qkv, spec, rig.output("out without bits", tokens, hidden, tolerance=tolerance), unused, None
            )
        return extent, qkv, dout, spec, lse, bits, tolerance

    @functools.cache
    def exact_out(dtype):
        rig = Rig(rk.get_backend("numpy"), dtype, reference=True)
        forward(rig)
        return rig.results()["out"]

    def case(rig):
        extent, qkv, dout, spec, lse, bits, tolerance = forward(rig)
        out = rig.given(exact_out(rig.dtype))  # an input of backward, so both sides get the same rounding
        dqkv = rig.output("dqkv", tokens, 3 * hidden, tolerance=tolerance)
        dbias = rig.gradient(
            "dbias",
            3 * hidden,
            accumulate=accumulate,
            narrow=accumulate,
            size=tokens**0.5,
            tolerance=tolerance,
        )
        with rig.operations(extent) as ops:
            if bits is not None and options.get("draw_again"):
                bits = rig.opaque("bits again", bits.size, dtype=np.uint8)
                ops.attention_bits(spec, tokens, bits)
            ops.attention_backward(dout, qkv, out, lse, bits, spec, dqkv, dbias, accumulate)

    return case


@pytest.mark.parametrize("head_size", [8, 12, 20, 32, 64, 80, 128])
@pytest.mark.parametrize(("causal", "dropout"), [(False, 0.0), (False, 0.1), (True, 0.3)])
def test_uneven_sequences(backend, dtype, head_size, causal, dropout):
    conform(backend, dtype, attention_case(UNEVEN, 3, head_size, causal=causal, dropout=dropout))


@gpu
@pytest.mark.parametrize("head_size", [32, 64, 80, 128])
@pytest.mark.parametrize(("causal", "dropout"), [(False, 0.0), (False, 0.1), (True, 0.0), (True, 0.1)])
def test_long_uneven_sequences(backend, dtype, head_size, causal, dropout):
    conform(backend, dtype, attention_case(LONG, 2, head_size, causal=causal, dropout=dropout))


@pytest.mark.parametrize(
    ("lengths", "heads", "head_size"),
    [
        pytest.param([1], 1, 4, id="one token"),
        pytest.param([3, 2], 3, 1, id="head 1"),
        pytest.param([17, 50], 2, 800, id="head 800"),
        pytest.param([128, 128], 2, 64, id="whole tiles"),
        pytest.param([300], 2, 32, id="300"),
        pytest.param([512, 512, 512], 4, 64, id="3x512", marks=gpu),
        pytest.param([512, 65, 449, 256, 300], 3, 64, id="up to 512", marks=gpu),
        pytest.param([2100], 1, 64, id="2100", marks=gpu),
        pytest.param([n * 7 % 41 for n in range(90)], 12, 32, id="many short", marks=gpu),
    ],
)
def test_shapes(backend, dtype, lengths, heads, head_size):
    conform(backend, dtype, attention_case(lengths, heads, head_size, dropout=0.1, accumulate=True))


@pytest.mark.parametrize("max_length", [128, 512, 640])
def test_max_length_need_not_be_reached(backend, dtype, max_length):
    conform(backend, dtype, attention_case([9, 70, 0, 0], 2, 32, dropout=0.1, max_length=max_length))


@pytest.mark.parametrize("lengths", [UNEVEN, pytest.param(LONG, marks=gpu)], ids=["short", "long"])
@pytest.mark.parametrize("causal", [False, True])
def test_bits_drawn_again(backend, dtype, lengths, causal):
    options = {"dropout": 0.2, "causal": causal}
    again = conform(backend, dtype, attention_case(lengths, 2, 64, draw_again=True, **options))
    kept = conform(backend, dtype, attention_case(lengths, 2, 64, **options), repeats=False)
    assert_same_bits("dqkv", again["dqkv"], kept["dqkv"])


@pytest.mark.parametrize(
    ("lengths", "head_size"),
    [
        ([70, 9, 30], 32),
        pytest.param([600, 150, 77], 64, marks=gpu),
        pytest.param([200, 150, 77], 128, marks=gpu),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_own_sequence(backend, dtype, lengths, head_size):
    assert_nan_stays(backend, dtype, lengths, head_size)


def assert_nan_stays(backend, dtype, lengths, head_size):
    offsets, tokens, hidden = np.cumsum([0, *lengths]), sum(lengths), 2 * head_size
    middle = slice(*offsets[1:3])

    def results(fill):
        rig, extent = Rig(backend, dtype), Extent(tokens, 3, max(lengths), hidden, 2, 1, dtype)
        values = rig.random.standard_normal((tokens, 4 * hidden))
        values[middle] = fill
        qkv, dout = rig.given(values[:, hidden:]), rig.given(values[:, :hidden])
        out, dqkv = rig.output("out", tokens, hidden), rig.output("dqkv", tokens, 3 * hidden)
        lse, dbias = (
            rig.opaque("lse", 2, tokens, dtype=rig.wide),
            rig.opaque("dbias", 3 * hidden, dtype=rig.wide),
        )
        spec = Attention(rig.indices(offsets), max(lengths), 2)
        with rig.operations(extent) as ops:
            ops.attention(qkv, spec, out, lse, None)
            ops.attention_backward(dout, qkv, out, lse, None, spec, dqkv, dbias, False)
        return rig.results()

    clean, spoiled = results(0), results(np.nan)
    for name in clean:
        assert np.isnan(spoiled[name][middle].astype(np.float32)).all()
        assert_same_bits(name, np.delete(spoiled[name], middle, 0), np.delete(clean[name], middle, 0))


def test_sharp_scores(backend, dtype):
    conform(backend, dtype, attention_case([200, 31], 2, 64, spread=3.0))


@pytest.mark.parametrize("rise", [0.03, 0.1, 0.25, 2.0])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_scores_that_rise_from_key_to_key(backend, dtype, rise, dropout):
    """Every third query's weights outgrow its first keys', up to beyond float32's range."""
    length = 400
    mask = np.zeros((1, 1, length, length), np.float32)
    mask[:, :, ::3] = rise * np.arange(length)
    conform(backend, dtype, attention_case([length], 2, 64, dropout=dropout, mask=mask))


@gpu
@pytest.mark.parametrize("head_size", [32, 64, 128])
def test_a_later_key_changes_no_bit_of_a_causal_query(backend, dtype, head_size):
    length, later = 400, 300

    def out(scale):
        rig = Rig(backend, dtype)
        values = rig.random.standard_normal((length, 3 * head_size))
        values[later:] *= scale
        result, lse = rig.output("out", length, head_size), rig.opaque("lse", 1, length, dtype=rig.wide)
        spec = Attention(rig.indices([0, length]), length, 1, causal=True)
        with rig.operations(Extent(length, 1, length, head_size, 1, 1, dtype)) as ops:
            ops.attention(rig.given(values), spec, result, lse, None)
        return rig.results()["out"]

    plain, sharp = out(1), out(12)
    assert np.isfinite(sharp.astype(np.float32)).all()
    assert_same_bits("out", sharp[:later], plain[:later])


def make_mask(form, batch, heads, length):
    random = np.random.default_rng(1)
    if form == "keys":  # left padding that covers whole tiles, holes, and a sequence with no key
        mask = random.random((batch, 1, 1, length)) < 0.7
        mask[0, ..., : length * 7 // 8], mask[1] = False, False
        return mask
    if form == "bool full":
        mask = random.random((batch, 1, length, length)) < 0.5
        mask[:, :, 2] = False
        return mask
    shape = {
        "added to keys": (batch, 1, 1, length),
        "shared keys": (1, 1, 1, length),
        "keys by head": (batch, heads, 1, length),
        "full": (batch, 1, length, length),
        "shared by head": (1, heads, length, length),
    }[form]
    mask = random.standard_normal(shape).astype(np.float32)
    mask[random.random(shape) < 0.1] = -10000
    mask[random.random(shape) < 0.1] = np.finfo(np.float32).min
    mask[random.random(shape) < 0.1] = -np.inf
    if shape[2] > 1:
        mask[:, :, 1], mask[:, :, 3] = -np.inf, -10000
    return mask


@pytest.mark.parametrize(
    "form", ["keys", "bool full", "added to keys", "shared keys", "keys by head", "full", "shared by head"]
)
@pytest.mark.parametrize(
    ("length", "head_size", "causal", "dropout"),
    [
        (21, 12, False, 0.1),
        (70, 64, True, 0.0),
        pytest.param(150, 32, True, 0.1, marks=gpu),
        pytest.param(300, 64, False, 0.1, marks=gpu),
        pytest.param(256, 128, False, 0.0, marks=gpu),
    ],
)
def test_masks(backend, dtype, form, length, head_size, causal, dropout):
    mask = make_mask(form, 3, 2, length)
    conform(
        backend, dtype, attention_case([length] * 3, 2, head_size, causal=causal, dropout=dropout, mask=mask)
    )


@pytest.fixture
def joint(backend, monkeypatch):
    """The one-kernel backward whatever the shape, and on Hopper in blocks that take several heads each."""
    from rawkernels.cuda.attention import attention

    properties = backend._gpu.properties
    monkeypatch.setattr(backend._gpu, "properties", properties._replace(multiprocessors=4))
    monkeypatch.setattr(attention, "joint_pays", lambda *_: True)


@gpu
@pytest.mark.parametrize(
    ("dtype", "head_size"),
    [("bf16", 64), ("fp16", 64), ("fp16", 32), ("fp16", 40), ("bf16", 8), ("fp32", 64), ("fp32", 20)],
    indirect=["dtype"],
)
@pytest.mark.parametrize(("causal", "dropout"), [(False, 0.0), (False, 0.1), (True, 0.1)])
def test_joint_backward(backend, joint, dtype, head_size, causal, dropout):
    for lengths in [500, *LONG[1:], 321, 449], UNEVEN, [256] * 3:
        conform(backend, dtype, attention_case(lengths, 3, head_size, causal=causal, dropout=dropout))


@gpu
@pytest.mark.parametrize("sequences", [256, 257])
def test_joint_backward_around_the_most_sequences_that_it_ranks(backend, joint, sequences):
    lengths = [150, *(n * 7 % 23 for n in range(1, sequences))]
    conform(backend, FLOAT16, attention_case(lengths, 1, 32, dropout=0.1, accumulate=True))


@gpu
@pytest.mark.parametrize("form", ["keys", "added to keys", "full"])
@pytest.mark.parametrize(("head_size", "causal"), [(64, False), (24, True)])
def test_joint_backward_with_masks(backend, joint, form, head_size, causal):
    case = attention_case(
        [300] * 3, 2, head_size, causal=causal, dropout=0.1, mask=make_mask(form, 3, 2, 300)
    )
    conform(backend, FLOAT16, case)


@gpu
@pytest.mark.parametrize("head_size", [32, 64])
def test_joint_backward_passes_no_nan_on_to_a_blocks_next_head(backend, joint, head_size):
    assert_nan_stays(backend, FLOAT16, [330, 500, 300], head_size)


@pytest.mark.parametrize(
    "kind", ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
)
@pytest.mark.parametrize(("rows", "length", "causal"), [(1, 5, False), (1, 37, True), (130, 130, False)])
def test_prepare_mask(backend, kind, rows, length, causal):
    random = np.random.default_rng(2)
    values = random.integers(-2, 3, (2, 3, 2 * length, rows)).astype(kind)
    if "float" in kind:
        values[0, 0], values[1, 1], values[1, 2, ::3] = -np.inf, -10000, -np.inf
    mask = values[:, :, ::2].swapaxes(2, 3)
    padded = -(-length // MASK_PADDING) * MASK_PADDING
    expected = np.full((2, 3, length if causal else rows, padded), -np.inf)
    for b, h, i in np.ndindex(expected.shape[:3]):
        row = mask[b, h, i % rows, : i + 1 if causal else length].astype(np.float64)
        row = row if "float" in kind else np.where(row != 0, 0, -np.inf)
        expected[b, h, i, : len(row)] = row - row.max() if np.isfinite(row.max()) else row

    def case(rig):
        given = rig.given(values, kind)[:, :, ::2].transpose(0, 1, 3, 2)
        with rig.operations() as ops:
            ops.prepare_mask(given, causal, rig.output("out", *expected.shape))

    np.testing.assert_array_equal(conform(backend, np.dtype("float32"), case)["out"], expected)


@pytest.mark.parametrize("hidden", [-1e6, -1e9, -1e30])
def test_whole_tiles_of_keys_behind_a_large_finite_mask(backend, dtype, hidden):
    mask = np.zeros((2, 1, 1, 200), np.float32)
    mask[0, ..., :150] = hidden
    conform(backend, dtype, attention_case([200, 200], 2, 64, dropout=0.1, mask=mask))
