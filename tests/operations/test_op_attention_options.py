"""Attention's windows, groups, rotary positions and terms by distance."""

import functools

import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import Rig, conform, needs_features

import rawkernels as rk
from rawkernels._records import MASK_PADDING, Attention, Extent

gpu = pytest.mark.gpu
UNEVEN = [5, 0, 1, 67, 150, 0]
LONG = [700, 0, 129, 512, 1, 255, 384, 64]
_FEATURES = {"group": "grouped_heads", "window": "window", "rotary": "rotary", "no_bias": "no_bias"}
_FEATURES |= {"distance_bias": "distance_bias", "distance_qk": "distance_qk"}

#: As the families use them, and then at their edges.
USUAL = {
    "rotary": {"rotary": True, "no_bias": True},
    "rotary in a window": {"rotary": True, "no_bias": True, "window": 64},
    "grouped and causal": {"rotary": True, "no_bias": True, "group": 2, "causal": True},
    "distance bias": {"distance_bias": True},
    "distance qk": {"distance_qk": True},
}
UNUSUAL = {
    "rotary with a bias": {"rotary": True},
    "one key head": {"group": 4},
    "window of 0": {"window": 0},
    "narrow causal window": {"window": 5, "causal": True},
    "window past the end": {"window": 1000},
}


def check(backend, dtype, lengths, heads, head_size, dropout, max_length=None, draw_again=False, **options):
    features = frozenset(_FEATURES[name] for name in options.keys() & _FEATURES)
    needs_features(backend, *features)
    tokens, hidden, longest = sum(lengths), heads * head_size, max_length or max(lengths)
    columns = hidden + 2 * hidden // options.get("group", 1)

    def forward(rig):
        extent = Extent(tokens, len(lengths), longest, hidden, heads, 1, rig.dtype, head_size, features)
        fields = {name: options[name] for name in options.keys() & {"causal", "window", "group", "any_order"}}
        if "rotary" in options:
            fields["rotary"] = rig.rotary(lengths, head_size)
        if "distance_bias" in options:
            fields["distance_bias"] = rig.normal(2 * longest, heads)
        if "distance_qk" in options:
            fields["distance_qk"] = rig.normal(2 * longest, 2 * hidden)
        if "masked" in options:
            padded = -(-longest // MASK_PADDING) * MASK_PADDING
            visible = rig.given(
                rig.random.random((len(lengths), heads, options["masked"], longest)) > 0.3, bool
            )
            fields["mask"] = rig.opaque("mask", *visible.shape[:3], padded, dtype=rig.wide)
            with rig.operations() as ops:
                ops.prepare_mask(visible, False, fields["mask"])
        offsets, qkv = rig.indices(np.cumsum([0, *lengths])), rig.normal(tokens, columns)
        spec = Attention(offsets, longest, heads, dropout=rig.dropout(dropout), **fields)
        size = rig.backend.attention_bits_size(extent) if dropout else 0
        bits = rig.opaque("bits", size, dtype=np.uint8) if size else None
        lse = rig.opaque("lse", heads, tokens, dtype=rig.wide)
        with rig.operations(extent) as ops:
            ops.attention(qkv, spec, rig.output("out", tokens, hidden), lse, bits)
        return extent, qkv, spec, lse, bits

    @functools.cache
    def exact_out():
        rig = Rig(rk.get_backend("numpy"), dtype, reference=True)
        forward(rig)
        return rig.results()["out"]

    def case(rig):
        extent, qkv, spec, lse, bits = forward(rig)
        dout, out, dqkv = rig.normal(tokens, hidden), rig.given(exact_out()), rig.output("dqkv", *qkv.shape)
        dbias = d_distance = None
        if "no_bias" not in options:
            dbias = rig.gradient("dbias", columns, accumulate=False, size=tokens**0.5)
        if spec.distance_bias is not None:
            d_distance = rig.gradient("d_distance", *spec.distance_bias.shape, accumulate=True)
        if spec.distance_qk is not None:
            d_distance = rig.output("d_distance", *spec.distance_qk.shape)
        with rig.operations(extent) as ops:
            if bits is not None and draw_again:
                bits = rig.opaque("bits again", bits.size, dtype=np.uint8)
                ops.attention_bits(spec, tokens, bits)
            ops.attention_backward(dout, qkv, out, lse, bits, spec, dqkv, dbias, False, d_distance)

    return conform(backend, dtype, case, repeats=not options.get("any_order"))


@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize(("head_size", "dropout"), [(64, 0.1), (20, 0.0)])
def test_uneven_sequences(backend, dtype, name, head_size, dropout):
    check(backend, dtype, UNEVEN, 2, head_size, dropout, **USUAL[name])


@pytest.mark.parametrize("name", UNUSUAL)
def test_edges(backend, dtype, name):
    check(backend, dtype, UNEVEN, 4, 8, 0.1, **UNUSUAL[name])


@pytest.mark.parametrize("name", USUAL)
def test_max_length_need_not_be_reached(backend, dtype, name):
    check(backend, dtype, [9, 40, 0], 2, 32, 0.1, max_length=256, **USUAL[name])


@pytest.mark.parametrize("name", USUAL)
def test_bits_drawn_again(backend, name):
    case = backend, np.dtype("float16"), [300, 20], 2, 16, 0.2
    again, kept = check(*case, draw_again=True, **USUAL[name]), check(*case, **USUAL[name])
    assert_same_bits("dqkv", again["dqkv"], kept["dqkv"])


@pytest.mark.parametrize("name", ["grouped and causal", "distance qk"])
def test_heads_too_wide_for_a_tile(backend, name):
    check(backend, np.dtype("float32"), [17, 40], 2, 800, 0.1, **USUAL[name])


@gpu
@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize(
    ("lengths", "head_size"),
    [(LONG, 32), (LONG, 64), (LONG, 128), ([512, 512, 300], 64), ([2100], 64)],
    ids=str,
)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_long_sequences(backend, dtype, name, lengths, head_size, dropout):
    check(backend, dtype, lengths, 4, head_size, dropout, **USUAL[name])


@gpu
@pytest.mark.parametrize("name", USUAL)
@pytest.mark.parametrize("rows", [1, 200])
def test_masks(backend, name, rows):
    check(backend, np.dtype("float16"), [200] * 2, 4, 64, 0.1, masked=rows, **USUAL[name])


#: Windows that end inside a step, that span several tiles, and that come with a bias's sums or with groups.
WINDOWS = {
    "window of 37": {"window": 37},
    "wide causal window": {"window": 200, "causal": True, "rotary": True},
    "groups in a window": {"window": 64, "group": 2},
}


@gpu
@pytest.mark.parametrize("name", [*USUAL, *WINDOWS])
@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(("head_size", "dropout"), [(64, 0.0), (64, 0.1), (32, 0.1)])
def test_either_backward_in_few_blocks(backend, monkeypatch, name, joint, head_size, dropout):
    """Blocks then take several tiles, heads or sequences each."""
    from rawkernels.cuda.attention import attention

    monkeypatch.setattr(backend._gpu, "properties", backend._gpu.properties._replace(multiprocessors=4))
    monkeypatch.setattr(attention, "joint_pays", lambda *_: joint)
    check(
        backend, np.dtype("float16"), [500, *LONG[1:], 321], 2, head_size, dropout, **(USUAL | WINDOWS)[name]
    )


@gpu
@pytest.mark.parametrize(
    ("multiprocessors", "any_order"), [(5, False), (None, False), (20, True), (None, True)]
)
@pytest.mark.parametrize(
    ("lengths", "head_size", "dropout", "options"),
    [
        ([2100, 0, 129, 64], 64, 0.0, {}),
        ([300, 2048], 64, 0.1, {"causal": True}),
        ([2100, 1, 256], 64, 0.0, USUAL["rotary"]),
        ([2049, 128], 24, 0.1, {}),
        ([2050], 40, 0.0, {"masked": 1}),
    ],
)
def test_a_relay_of_tiles(
    backend, monkeypatch, multiprocessors, any_order, lengths, head_size, dropout, options
):
    from rawkernels.cuda.attention import attention_relay_hopper

    monkeypatch.setattr(attention_relay_hopper, "_SHORTEST", 2048)
    monkeypatch.setattr(attention_relay_hopper, "pays", lambda *_: True)
    if multiprocessors:
        properties = backend._gpu.properties._replace(multiprocessors=multiprocessors)
        monkeypatch.setattr(backend._gpu, "properties", properties)
    check(backend, np.dtype("float16"), lengths, 3, head_size, dropout, any_order=any_order, **options)


@gpu
@pytest.mark.parametrize("max_length", [300, 384])
def test_a_joint_backward_sums_the_distances_of_shorter_sequences(backend, monkeypatch, max_length):
    from rawkernels.cuda.attention import attention

    monkeypatch.setattr(attention, "joint_pays", lambda *_: True)
    check(backend, np.dtype("float16"), [300, 0, 65], 2, 64, 0.1, max_length, distance_bias=True)
