"""Any layer, batch, mask, type and layout gives the reference's results, and touches nothing else."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support.closeness import assert_all_same_bits, assert_close
from support.conformance import Rig
from support.hardships import LAYOUTS, guarded, laid_out, poisoned, seeded
from support.layer_reference import MEMORY_FLAGS, TOLERANCES, random_weights, reference
from support.layer_steps import step

from rawkernels._records import dropout_key
from rawkernels.model import Encoder, LayerConfig
from rawkernels.model._layers.stack import layer_prefixes


@st.composite
def configs(draw, backend):
    if backend.name == "cuda":  # which compiles for each size
        heads, head, inner = draw(st.sampled_from([(2, 64, 128), (3, 12, 50)]))
    else:
        heads, inner = draw(st.integers(1, 3)), draw(st.integers(8, 70))
        head = draw(st.integers(math.ceil(16 / heads), 40))
    dropout = st.sampled_from([0, 0.1, 0.5])
    flags = {name: draw(st.booleans()) for name in ("pre_layer_norm", "causal", *MEMORY_FLAGS)}
    gelu = draw(st.sampled_from(["tanh", "erf"]))
    return LayerConfig(heads * head, heads, inner, draw(dropout), draw(dropout), 1e-3, gelu=gelu, **flags)


@st.composite
def batches(draw, heads, random):
    """(the shape of x without its last axis, the mask, the lengths), of at least eight tokens."""
    kind = draw(st.sampled_from(["packed", "keys", "scores", "added", "dense"]))
    length = st.one_of(st.integers(0, 20), st.integers(60, 70), st.integers(125, 140))
    if kind == "packed":
        lengths = draw(st.permutations([8, *draw(st.lists(length, max_size=4))]))
        return (sum(lengths),), None, lengths
    longest = max(draw(length), 1)
    shape = draw(st.integers(1, 3)) + 8 // longest, longest
    if kind == "dense":
        return shape, None, None
    full = shape[0], heads, longest, longest
    noise = random.standard_normal(shape if kind == "keys" else [draw(st.sampled_from([n, 1])) for n in full])
    if kind == "added":
        hidden = draw(st.sampled_from([-np.inf, -10000]))
        return shape, np.where(noise > -1, noise, hidden).astype(draw(st.sampled_from("efd"))), None
    return shape, (noise > -1).astype(draw(st.sampled_from(["bool", "uint8", "int64"]))), None


def check(backend, data):
    random = np.random.default_rng(0)
    dtype, config = data.draw(st.sampled_from(backend.dtypes)), data.draw(configs(backend))
    # The tolerances are for one layer's rounding.
    prefixes = layer_prefixes(data.draw(st.integers(1, 3 if dtype.itemsize > 2 else 1)))
    shape, mask, lengths = data.draw(batches(config.num_heads, random))
    weights = random_weights(config, dtype, random, prefixes)
    x, dy = random.standard_normal((2, *shape, config.hidden_size), np.float32).astype(dtype)

    rig = Rig(backend, dtype)

    def read(values, alignment):
        return rig.given(values, values.dtype, alignment)

    def written(values, alignment):
        return rig.opaque("out", *values.shape, dtype=dtype, alignment=alignment)

    arrays = [
        laid_out(place, a, data.draw(LAYOUTS)) for place, a in [(read, x), (read, dy), *[(written, x)] * 2]
    ]
    given_mask = None if mask is None else laid_out(read, mask, data.draw(LAYOUTS))

    def results(*arrays, mask):
        model = Encoder(config, len(prefixes), backend, dtype, seed=5, initializer_range=0)
        model.load_state_dict(weights)
        backend.upload(
            np.full(model.params.flat_grad.size, np.nan, model.params.flat_grad.dtype), model.params.flat_grad
        )
        return step(model, *arrays, mask=mask, lengths=lengths)

    with poisoned(backend):
        actual = results(*arrays, mask=given_mask)
    rig.results()
    expected = reference(config, weights, x, dy, mask, lengths, dropout_key(5, 0), prefixes)
    for name, values in expected.items():
        assert_close(name, actual[name], values, TOLERANCES[dtype])
    with guarded(backend):
        assert_all_same_bits(results(x, dy, mask=mask), actual)


def test_any_layer_on_any_batch(backend):
    @seeded(12 if backend.name == "cuda" else 25)
    @given(st.data())
    def run(data):
        check(backend, data)

    run()
