"""Every kernel compiles for every target, as launchers ask for it, and the tuned ones do not spill."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from every_kernel import launch_pooling_and_losses
from support.dry_device import DryBackend

from rawkernels.cuda import compiler
from rawkernels.cuda.attention import attention
from rawkernels.cuda.block import Block
from rawkernels.cuda.linear import linear_hopper
from rawkernels.cuda.products import Product
from rawkernels.cuda.profile import _DELAY
from rawkernels.model import Adam, Bert, BertConfig, Lamb, LayerConfig, TrainStep, TransformerLayer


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


def faults(variant, target, tuned=True):
    options = [*compiler.options_for(variant, target), "--ptxas-options=-v"]
    _, log = compiler.compile_sources(compiler.read_sources(variant.source), options)
    assert "bytes spill stores" in log
    if "_hopper" in variant.source:  # roles that ask for more registers than the launch has would hang
        four_warpgroups = "joint" in variant.source or dict(variant.constants).get("ROWS") == 192
        assert f"Used {128 if four_warpgroups else 168} registers" in log, variant
    # A stack frame holds spills and arrays with run-time indices. The rest is about wgmma and setmaxnreg.
    slow = r"[1-9]\d* bytes (?:stack frame|spill stores)|Potential Performance Loss.*|"
    return [f"{variant}: {fault}" for fault in re.findall(slow * tuned + "warning.*", log)]


def assert_clean(variants, target, tuned=True):
    assert variants
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [fault for some in pool.map(lambda v: faults(v, target, tuned), variants) for fault in some]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (80, "bfloat16"), (90, "bfloat16")])
def test_every_source(capability, dtype, monkeypatch):
    backend = DryBackend(capability, monkeypatch)
    train_bert(backend, dtype)
    launch_pooling_and_losses(backend, dtype)
    train_layer(backend, dtype)
    if capability == 90:
        train_layer(backend, dtype, length=1024)  # too long for the joint backward
        train_layer(backend, dtype, length=64)  # short sequences take the older attention
    sources = {path.stem for path in compiler.source_folder().glob("*/*.cu")}
    expected = {name for name in sources if capability == 90 or not name.endswith("_hopper")}
    assert {variant.source for variant in backend.variants} == expected
    assert_clean(backend.variants, backend._gpu.properties.target, tuned=capability >= 80)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "head", "options"),
    [
        ("bfloat16", 32, {}),
        ("bfloat16", 128, {}),
        ("float16", 64, {"mask": np.ones((32, 512), bool)}),
        ("bfloat16", 64, {"attn_dropout": 0}),
        ("float16", 64, {"causal": True, "attn_dropout": 0}),
    ],
)
def test_attention_variants(capability, dtype, head, options, monkeypatch):
    backend = DryBackend(capability, monkeypatch)
    train_layer(backend, dtype, head, **options)
    monkeypatch.setattr(attention, "joint_pays", lambda *_: False)
    train_layer(backend, dtype, head, **options)
    variants = [variant for variant in backend.variants if variant.source.startswith("attention")]
    assert_clean(variants, backend._gpu.properties.target)


@pytest.mark.parametrize("tile", linear_hopper.TILES, ids=str)
def test_product_tiles(tile):
    names = "forward 1x8x8 float16 bias gelu_erf extra", "grad_input 1x8x8 float16 gelu_erf extra"
    names += ("forward 1x8x8 float16 bias add dropout",)
    assert_clean([linear_hopper._entry(Product.parse(name), tile).variant for name in names], "sm_90a")


@pytest.mark.parametrize("capability", [89, 120])
def test_float32_on_other_cards(capability, monkeypatch):
    backend = DryBackend(capability, monkeypatch)
    train_layer(backend, "float32", head=20, mask=np.zeros((32, 1, 512, 512), np.float32))
    assert_clean(backend.variants, backend._gpu.properties.target, tuned=False)


def test_a_spill_is_noticed(monkeypatch):
    texts = compiler.read_sources("embed_grad_tables")
    path = "rows/embed_grad_tables.cu"
    texts[path] = texts[path].replace("bounds__(64)", "bounds__(1024, 2)")
    monkeypatch.setattr(compiler, "read_sources", lambda source: texts)
    assert faults(compiler.variant("embed_grad_tables", ELEMENT="f32", VECTOR=4), "sm_80")
