"""Attention that writes FP8, against the same back end's results in 16 bits."""

import numpy as np
import pytest
from support.closeness import assert_close, assert_same_bits
from support.conformance import Rig
from support.fp8 import blank, each_dtype, fetched, nearest, needs_fp8

from rawkernels._dtypes import FLOAT32
from rawkernels._records import Attention, Extent

UNEVEN = [5, 0, 1, 67, 16, 0, 130, 33, 0]
MANY = [n * 37 % 301 for n in range(66)]  # enough for the joint backward, at every place within a group


def on_gpu(name, *values):
    return pytest.param(*values, id=name, marks=pytest.mark.gpu)


@each_dtype
@pytest.mark.parametrize(
    ("lengths", "heads", "head", "options"),
    [
        pytest.param(UNEVEN, 2, 32, {"dropout": 0.1}, id="uneven"),
        pytest.param([3, 128, 64], 1, 48, {"causal": True}, id="filling beyond the last tile"),
        pytest.param([9, 30], 2, 16, {}, id="short"),
        pytest.param([70], 2, 24, {}, id="heads that split a group"),
        pytest.param(UNEVEN, 4, 16, {"group": 2, "rotary": True, "biased": False}, id="grouped"),
        pytest.param([70, 3], 2, 32, {"rotary": True}, id="turned, with a bias"),
        on_gpu("whole tiles", [512] * 11, 12, 64, {"dropout": 0.1}),
        on_gpu("many", MANY, 4, 64, {"dropout": 0.1}),
        on_gpu("many narrow", MANY, 4, 32, {"distance_bias": True}),
        on_gpu("many in windows", MANY, 4, 64, {"window": 64, "rotary": True, "biased": False}),
        on_gpu("long", [700, 0, 129, 1025], 12, 64, {"distance_bias": True}),
        on_gpu("wide", [300, 0, 129, 1], 2, 128, {"dropout": 0.1}),
        on_gpu("head 80", [300, 0, 129, 1], 3, 80, {}),
        on_gpu("relayed", [4099], 1, 64, {}),
    ],
)
def test_attention_writes_fp8(backend, dtype, lengths, heads, head, options):
    needs_fp8(backend)
    rig, tokens, longest, hidden = Rig(backend, dtype), sum(lengths), max(lengths), heads * head
    options, real_rows = dict(options), tokens - tokens // 3
    biased, dropout = options.pop("biased", True), rig.dropout(options.pop("dropout", 0))
    features = {"grouped_heads" if name == "group" else name for name in options.keys() - {"causal"}}
    if "rotary" in options:
        options["rotary"] = rig.rotary(lengths, head)
    if "distance_bias" in options:
        options["distance_bias"] = rig.normal(2 * longest, heads)
    spec = Attention(rig.indices(np.cumsum([0, *lengths])), longest, heads, dropout=dropout, **options)
    extent = Extent(tokens, len(lengths), longest, hidden, heads, 16, dtype, head, frozenset(features), True)
    columns = (heads + 2 * spec.kv_heads) * head
    given = rig.random.standard_normal((tokens, columns), FLOAT32)
    given[-1, -1] = 300  # a value that only filler sees, unless its sequence starts early
    qkv, dout = rig.given(given), rig.normal(tokens, hidden)

    def run(name, scales=None):
        values, dqkv = rig.output(f"{name} out", tokens, hidden), rig.output(f"{name} dqkv", tokens, columns)
        out, lse = values, rig.opaque("lse", heads, tokens, dtype=rig.wide)
        if scales:
            out = blank(
                rig, values.shape, False, scales[0], values=values, real_rows=rig.indices([real_rows])
            )
            dqkv = blank(rig, dqkv.shape, True, scales[1])
        size = backend.attention_bits_size(extent) if dropout else 0
        bits = rig.opaque("bits", size, dtype=np.uint8) if size else None
        dbias = rig.gradient(f"{name} dbias", columns, accumulate=False) if biased else None
        d_distance = None
        if spec.distance_bias is not None:
            d_distance = rig.output(f"{name} distances", 2 * longest, heads, dtype=rig.wide, start=0)
        with rig.operations(extent) as ops:
            ops.attention(qkv, spec, out, lse, bits)
        with rig.operations(extent) as ops:
            ops.attention_backward(dout, qkv, values, lse, bits, spec, dqkv, dbias, False, d_distance)
        return scales and [fetched(backend, each) for each in (out, dqkv)]

    run("plain")
    (out, scale), (dqkv, gradient_scale) = first = run("first", (0, 2.0**-40))
    for actual, expected in zip(run("next", (scale, gradient_scale)), first, strict=True):
        np.testing.assert_equal(actual, expected)  # which takes only the first launches
    results = rig.results()
    for name in "first", "next":
        assert_same_bits("out", results[f"{name} out"], results["plain out"])
        for sums in {f"{name} dbias", f"{name} distances"} & results.keys():
            assert_close(sums, results[sums], results[sums.replace(name, "plain")], 1e-6)

    plain, dplain = (results[f"plain {name}"].astype(FLOAT32) for name in ("out", "dqkv"))
    assert 64 <= np.abs(plain[:real_rows]).max() / scale < 128
    np.testing.assert_array_equal(out, nearest(plain, scale))
    # The gradient's codes need not be those of rounded values.
    assert 2048 <= np.abs(dplain).max() / gradient_scale <= 4096
    ends = [
        nearest(dplain + way * (np.abs(dplain) / 256 + 2.0**-24), gradient_scale, True) for way in (-1, 1)
    ]
    assert ((ends[0] <= dqkv) & (dqkv <= ends[1])).all()
