"""Every kernel that a card would select compiles for it and fits it, and the usual ones do not spill."""

import functools
import itertools
import multiprocessing
import os
import re
import struct
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from cubin import parameter_sizes
from every_kernel import FP8_SOURCES, launch_pooling_and_losses
from newer_layers import NewerLayers
from support.dry_device import DryBackend

from rawkernels import BackendUnavailableError
from rawkernels._dtypes import FLOAT16, FLOAT32
from rawkernels.cuda import compiler, signature
from rawkernels.cuda.attention import attention
from rawkernels.cuda.attention.attention_tile import JOINT_HEAD, NO_MASK, Features, choose
from rawkernels.cuda.block import Block
from rawkernels.cuda.device import Properties
from rawkernels.cuda.kernel import Entry, source_text
from rawkernels.cuda.linear import grad_weights_hopper, linear_hopper, linear_mma
from rawkernels.cuda.products import Product
from rawkernels.cuda.profile import _DELAY
from rawkernels.model import Adam, Bert, BertConfig, Lamb, LayerConfig, TrainStep, TransformerLayer

#: By compute capability, the most shared memory of a block in KB, from the CUDA programming guide.
CARDS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
FUSED_PRODUCTS = "forward 1x8x8 float16 bias gelu_erf extra", "grad_input 1x8x8 float16 gelu_erf extra"
#: Only the encoders after BERT launch these.
NEWER_SOURCES = {"gate", "heads", "prepare_distance_bias", "attention_diagonals"}
NEWER_SOURCES |= {"attention_distance", "attention_distance_backward"}
NEWER_HOPPER_SOURCES = {"linear_gated_hopper", "linear_grad_gated_hopper", "linear_rotary_hopper"}
NEWER_MMA_SOURCES = {"linear_gated_mma", "linear_rotary_mma"}
NEWER_PRODUCTS = (
    "forward 1x16x8 float16 silu extra gated",
    "grad_input 1x8x8 float16 gelu_erf extra gated",
    "forward 1x192x8 float16 rotary:64",
)
ATTENTION_VARIANTS = [
    ("bfloat16", 32, {}),
    ("bfloat16", 128, {}),
    ("float16", 64, {"mask": np.ones((32, 512), bool)}),
    ("bfloat16", 64, {"attn_dropout": 0}),
    ("float16", 64, {"causal": True, "attn_dropout": 0}),
]


def train_layer(backend, dtype, head=64, length=512, mask=None, **options):
    layer = TransformerLayer(LayerConfig(12 * head, 12, **options), backend, dtype, initializer_range=0)
    x = backend.empty((32, length, 12 * head), dtype)
    layer.forward(x, mask)
    layer.backward(x)


def train_bert(backend, dtype):
    config = BertConfig(vocab_size=1000, num_hidden_layers=1, attn_dropout_checkpoint=True)
    bert = Bert(config, head="mlm", backend=backend, dtype=dtype)
    ids = np.ones((32, 512), np.int32)
    TrainStep(bert, Adam(bert.params, max_grad_norm=1.0))(ids, None, ids)
    Lamb(bert.params).step()
    with backend.operations() as ops:
        ops.prepare_mask(backend.empty((2, 1, 1, 5), bool), False, backend.empty((2, 1, 1, 128)))
    with Block(backend._gpu, None) as block:
        block.launch(_DELAY, 1, 0)


@functools.cache
def other_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def teardown_module():
    other_process().shutdown()
    other_process.cache_clear()


@functools.cache
def compiled(variant, target, optimized):
    texts = compiler.read_sources(variant.source)
    options = [*compiler.options_for(variant, target), "--ptxas-options=-v"]
    if optimized or compiler.nvrtc_major() < 13:
        return compiler.compile_sources(texts, options)
    # This takes a third of the time, but NVRTC keeps some of it for all that the process compiles later.
    return other_process().submit(compiler.compile_sources, texts, [*options, "-Ofc=max"]).result()


def counts_spills(entry, capability):
    """Finding spills is dear. sm_89 has sm_86's tiles and registers, and only tiles fill the registers."""
    tiled = "MULTIPLIER" in dict(entry.variant.constants)
    return capability != 89 and (tiled or capability not in (86, 120))


def packed_sizes(variant):
    """By kernel, the bytes that `Signature` packs for each parameter."""
    text = signature._COMMENT.sub("", source_text(variant))
    return {
        name: [struct.calcsize("".join(signature._fields(one, text)[0])) for one in parameters.split(",")]
        for name, parameters in signature._KERNEL.findall(text)
    }


def faults(entry, properties, usual=True):
    variant, usual = entry.variant, usual and counts_spills(entry, properties.capability)
    cubin, log = compiled(variant, properties.target, usual)
    assert "bytes spill stores" in log
    if "_hopper" in variant.source:  # roles that ask for more registers than the launch has would hang
        tall = {("ROWS", 192), ("TILE_M", 192)} & {*variant.constants}
        four_warpgroups = re.search("joint|relay", variant.source) or tall
        assert f"Used {128 if four_warpgroups else 168} registers" in log, variant
    # A stack frame holds spills and arrays with run-time indices. The rest is about wgmma and setmaxnreg.
    slow = r"[1-9]\d* bytes (?:stack frame|spill stores)|Potential Performance Loss.*|"
    found = re.findall(slow * usual + "warning.*", log)
    shared = entry.shared + max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
    if shared > 1024 * CARDS[properties.capability]:
        found.append(f"{shared} bytes of shared memory")
    if (packed := packed_sizes(variant)) != (read := parameter_sizes(cubin)):
        found.append(f"arguments of {packed} bytes for parameters of {read}")
    return [f"{variant}: {fault}" for fault in found]


def assert_clean(backend, entries=None, usual=True):
    entries = backend.entries if entries is None else entries
    assert entries
    check = functools.partial(faults, properties=backend._gpu.properties, usual=usual)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [
            fault for some in pool.map(check, {e.variant: e for e in entries}.values()) for fault in some
        ]
    assert not found, "\n".join(found)


def attention_entries(backend, monkeypatch, dtype, head=64, **options):
    """Forward, and backward both as one kernel and as two."""
    for joint in (True, False):
        monkeypatch.setattr(attention, "joint_pays", lambda *_, joint=joint: joint)
        train_layer(backend, dtype, head, **options)
    return [entry for entry in backend.entries if entry.variant.source.startswith("attention")]


def mma_entries(backend, dtype="float16", names=FUSED_PRODUCTS):
    properties = backend._gpu.properties
    products = (Product.parse(name.replace("float16", dtype)) for name in names)
    return [
        linear_mma._entry(properties, p, tile) for p in products for tile in linear_mma.tiles(properties, p)
    ]


@pytest.mark.parametrize("capability", CARDS)
def test_every_source(capability, monkeypatch):
    backend, dtype = DryBackend(capability, monkeypatch), "bfloat16" if capability >= 80 else "float16"
    train_bert(backend, dtype)
    launch_pooling_and_losses(backend, dtype)
    # Too long for a joint backward.
    train_layer(backend, dtype, length=1024, pre_layer_norm=False, gelu="erf")
    if capability in (80, 90):
        train_layer(backend, dtype)
    if capability == 90:  # short sequences take the other cards' attention
        attention_entries(backend, monkeypatch, dtype, length=64)
        train_layer(backend, dtype, length=4096, attn_dropout=0)
        train_layer(backend, dtype, length=8192, stochastic_mode=True)
    if capability == 75:  # only the tuner chooses it there
        backend._gpu.load(mma_entries(backend))
    sources = {path.stem for path in compiler.source_folder().glob("*/*.cu")}
    others = {"linear_mma"} if capability == 90 else {name for name in sources if name.endswith("_hopper")}
    assert {
        entry.variant.source for entry in backend.entries
    } == sources - others - NEWER_SOURCES - NEWER_HOPPER_SOURCES - NEWER_MMA_SOURCES - FP8_SOURCES
    assert_clean(backend)


@pytest.mark.parametrize("capability", [89, 90, 120])
def test_fp8(capability, monkeypatch):
    backend = DryBackend(capability, monkeypatch)

    def train(model_type, optimizer, length=512, **options):
        options |= {"model_type": model_type, "max_position_embeddings": length, "fp8": True}
        bert = Bert(
            BertConfig(100, 768, 2, 12, 1152, **options), "tag", num_labels=2, backend=backend, dtype="bf16"
        )
        ids = np.ones((16384 // length, length), "i4")
        TrainStep(bert, optimizer(bert.params))(ids, None, ids)

    train("bert", Adam)
    train("modernbert", Lamb, 1024)
    entries = [
        entry
        for entry in backend.entries
        if entry.variant.source in FP8_SOURCES
        or {("FP8", True), ("CODES", True)} & {*entry.variant.constants}
    ]
    hoppers = {name for name in FP8_SOURCES if name.endswith("_hopper")}
    absent = FP8_SOURCES - {entry.variant.source for entry in entries}
    assert absent == ({"slope_bytes"} if capability == 90 else hoppers)
    assert_clean(backend, entries)
    # These only have to fit their scratch.
    train_layer(backend, "bfloat16", head=128, gelu_checkpoint=True, normalize_invertible=True, fp8=True)
    for model_type in "modernbert", "qwen3", "mpnet", "deberta-v2":
        train(model_type, Adam, gelu_checkpoint=True)
    for length in 64, 4096:
        train("bert", Adam, length, attention_probs_dropout_prob=0)


def test_bert_base_needs_no_more_memory_in_fp8(monkeypatch):
    backend, sizes = DryBackend(90, monkeypatch), {}
    for fp8 in False, True:
        bert = Bert(BertConfig(100, fp8=fp8), "mlm", backend=backend, dtype="bf16")
        copies = sum(each.codes.size + each.transposed.size for each in bert.params.fp8_weights.values())
        sizes[fp8] = bert.workspace_size(32, 512) + copies
    assert sizes[True] <= sizes[False]


@pytest.mark.parametrize(
    ("capability", "dtype", "message"), [(86, "bfloat16", "no FP8 products"), (90, "float32", "or bfloat16")]
)
def test_fp8_is_refused_where_it_is_not_built(capability, dtype, message, monkeypatch):
    with pytest.raises((BackendUnavailableError, ValueError), match=message):
        train_layer(DryBackend(capability, monkeypatch), dtype, fp8=True)


@pytest.mark.parametrize("capability", CARDS)
def test_newer_encoders(capability, monkeypatch):
    """Every card's launches must fit it. Compiling is left to one card for each kind of 16-bit product."""
    backend, dtype = DryBackend(capability, monkeypatch), "bfloat16" if capability >= 80 else "float16"
    base, qwen3 = (NewerLayers(backend, dtype, [512] * 32, *heads) for heads in ((12, 64), (16, 128)))
    base.gated("gelu_erf")
    base.gated("silu", base.dropout)
    base.turned_product(normed=False)
    base.attention(rotary=base.rotary, window=64)
    NewerLayers(backend, dtype, [8192], 12).attention(rotary=base.rotary)
    base.distance_bias()
    base.distance_qk()
    qwen3.turned_product(normed=True, group=2)
    qwen3.attention(rotary=qwen3.rotary, group=2, causal=True)
    qwen3.rms_norm()
    launched = {entry.variant.source for entry in backend.entries}
    assert launched >= NEWER_SOURCES | (NEWER_HOPPER_SOURCES if capability == 90 else set())
    if capability in (80, 90):
        assert_clean(backend)
    if capability == 75:
        assert_clean(backend, [e for e in backend.entries if e.variant.source in NEWER_SOURCES], usual=False)
    NewerLayers(backend, "float32", [512], 12).distance_qk()
    assert max(entry.shared for entry in backend.entries) <= 1024 * CARDS[capability]


@pytest.mark.parametrize("capability", CARDS)
def test_float32_attention(capability, monkeypatch):
    backend = DryBackend(capability, monkeypatch)
    entries = attention_entries(backend, monkeypatch, "float32")
    split = [entry for entry in entries if entry.function in ("attention_dq", "attention_dkv")]
    assert_clean(backend, [entry for entry in entries if entry not in split])
    assert_clean(backend, split, usual=False)


@pytest.mark.parametrize(
    ("capability", "dtype", "head", "options"),
    [
        (75, "float16", 32, {}),
        *((capability, *variant) for capability in (80, 90) for variant in ATTENTION_VARIANTS),
    ],
)
def test_attention_variants(capability, dtype, head, options, monkeypatch):
    backend = DryBackend(capability, monkeypatch)
    assert_clean(backend, attention_entries(backend, monkeypatch, dtype, head, **options))


@pytest.mark.parametrize(
    ("lengths", "dropped", "options", "any_order"),
    [
        ([4096, 4096], False, {}, [False]),
        ([4096, 4096], False, {"any_order": True}, [True]),
        ([8192], True, {"any_order": True}, [True]),
        ([8192], True, {}, []),
        ([8192, 100, 100], False, {}, []),
        ([8192], False, {"window": 64}, []),
    ],
)
def test_when_backward_is_a_relay(lengths, dropped, options, any_order, monkeypatch):
    layers = NewerLayers(DryBackend(90, monkeypatch), "bfloat16", lengths, 12)
    layers.attention(dropout=layers.dropout if dropped else None, **options)
    relays = (dict(v.constants) for v in layers.backend.variants if "relay" in v.source)
    assert [constants["ANY_ORDER"] for constants in relays] == any_order


@pytest.mark.parametrize("capability", CARDS)
def test_every_attention_tiling_fits_its_card(capability):
    """Without compiling: the sources check their launchers' count of bytes."""
    properties = Properties(0, "no GPU", capability, 1, capability)
    assert properties.shared_bytes() == 1024 * CARDS[capability]
    shapes = itertools.product((FLOAT16, FLOAT32), (8, 32, 64, 100, 128, 800), (64, 128, 256))
    for dtype, head, length in shapes:
        features = Features(dtype, head, False, length, NO_MASK, True)
        sources = "attention", "attention_dq", "attention_dkv", *["attention_joint"] * (head <= JOINT_HEAD)
        _, dq, dkv, *_ = choices = [choose(source, properties, features) for source in sources]
        assert dq.rows == dkv.rows
        assert max(choice.entry.shared for choice in choices) <= 1024 * CARDS[capability], features


@pytest.mark.parametrize("tile", grad_weights_hopper.TILES, ids=str)
def test_weight_gradient_tiles(tile, monkeypatch):
    assert_clean(DryBackend(90, monkeypatch), grad_weights_hopper._entries(FLOAT16, tile))


@pytest.mark.parametrize("tile", linear_hopper.TILES, ids=str)
def test_hopper_product_tiles(tile, monkeypatch):
    names = *FUSED_PRODUCTS, "forward 1x8x8 float16 bias add dropout"
    assert_clean(DryBackend(90, monkeypatch), [linear_hopper._entry(Product.parse(n), tile) for n in names])


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(75, "float16"), (80, "float16"), (80, "float32"), (90, "float32"), (100, "float32")],
)
def test_mma_product_tiles(capability, dtype, monkeypatch):
    backend = DryBackend(capability, monkeypatch)
    entries = mma_entries(backend, dtype, FUSED_PRODUCTS + NEWER_PRODUCTS)
    assert {entry.variant.source for entry in entries} == {"linear_mma", *NEWER_MMA_SOURCES}
    assert_clean(backend, entries)


@pytest.mark.parametrize(("capability", "dtype", "head"), [(120, "float32", 20), (75, "float16", 150)])
def test_odd_heads_with_a_full_mask(capability, dtype, head, monkeypatch):
    backend = DryBackend(capability, monkeypatch)
    train_layer(backend, dtype, head=head, mask=np.zeros((32, 1, 512, 512), np.float32))
    assert_clean(backend, usual=False)


def test_too_much_shared_memory_is_noticed(monkeypatch):
    entry = linear_mma._entry(
        Properties(0, "", 80, 1, 80), Product.parse(FUSED_PRODUCTS[0]), linear_mma.TILES[1]
    )
    (fault,) = faults(entry, DryBackend(89, monkeypatch)._gpu.properties)
    assert "bytes of shared memory" in fault


def test_an_argument_of_another_size_is_noticed(monkeypatch):
    monkeypatch.setitem(signature._CODES, "int", "q")
    entry = Entry(compiler.variant("take_rows", WORD="u32"), 128)
    (fault,) = faults(entry, DryBackend(80, monkeypatch)._gpu.properties)
    assert "[8, 8, 8, 8, 8]" in fault and "[8, 8, 8, 4, 4]" in fault


def test_a_spill_is_noticed(monkeypatch):
    texts = compiler.read_sources("embed_grad_tables")
    path = "rows/embed_grad_tables.cu"
    texts[path] = texts[path].replace("bounds__(64, LEAST_BLOCKS)", "bounds__(1024, 2)")
    monkeypatch.setattr(compiler, "read_sources", lambda source: texts)
    monkeypatch.setitem(globals(), "compiled", compiled.__wrapped__)  # not for the other tests
    entry = Entry(compiler.variant("embed_grad_tables", ELEMENT="f32", TABLES=1, VECTOR=4), 64)
    assert faults(entry, DryBackend(80, monkeypatch)._gpu.properties)
