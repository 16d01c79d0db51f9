"""Launches every kernel at small, odd sizes, for compute-sanitizer to watch. See test_sanitizer.py."""

from unittest import mock

import cupy
import numpy as np
from newer_layers import NewerLayers

import rawkernels as rk
from rawkernels._dtypes import as_dtype
from rawkernels._records import Extent, Spans
from rawkernels.cuda import compiler
from rawkernels.cuda.attention import attention_relay_hopper
from rawkernels.cuda.linear import grad_weights_hopper, linear, linear_mma
from rawkernels.model import Adam, Bert, BertConfig, Lamb, LayerConfig, TrainStep, TransformerLayer
from rawkernels.model._core.planner import Plan

FP8_SOURCES = {"quantize", "norm_fp8", "linear_fp8_hopper", "slope_bytes"}
FP8_SOURCES |= {"linear_gated_fp8_hopper", "linear_grad_gated_fp8_hopper"}

random = np.random.default_rng(0)


def train_layer(backend, dtype, config, shape, **options):
    layer = TransformerLayer(config, backend, dtype)
    x = backend.asarray(random.standard_normal((*shape, config.hidden_size)), dtype)
    layer.backward(layer.forward(x, **options))


def train_bert(backend):
    config = BertConfig(301, 128, 1, 2, 264, attn_dropout_checkpoint=True)
    bert = Bert(config, head="mlm", backend=backend, dtype="float16")
    ids = random.integers(0, 301, 278)
    for optimizer in Adam(bert.params, max_grad_norm=1.0), Lamb(bert.params):
        bert.forward(ids, labels=np.where(ids % 5, -100, ids), lengths=[200, 1, 77])
        bert.backward()
        optimizer.step()


def train_with_grouped_gradients(backend):
    """On seven clusters, each tile has both whole pairs and cut ones."""
    gpu, module = backend._gpu, grad_weights_hopper
    bert = Bert(BertConfig(301, 200, 1, 5, 264), "tag", num_labels=2, backend=backend, dtype="float16")
    optimizer, ids = Adam(bert.params, max_grad_norm=1.0), random.integers(0, 2, 278)
    for tile in module.TILES:
        with (
            mock.patch.multiple(module, TILES=[tile], pays=lambda product: True),
            mock.patch.object(module, "best_plan", lambda *problem: list(module.plans(*problem))[1]),
            mock.patch.object(gpu, "properties", gpu.properties._replace(multiprocessors=14)),
        ):
            TrainStep(bert, optimizer)(ids, None, ids, lengths=[200, 1, 77])


def launch_pooling_and_losses(backend, dtype):
    def ones(*shape, dtype="float32"):
        return backend.asarray(np.ones(shape), dtype)

    spans = Spans(*(backend.asarray(np.array(each, np.int32)) for each in ([0, 11, 11, 14], [2, 0, 0])))
    modes, argmax = ("max", "weightedmean"), ones(3, 40, dtype="int32")
    tokens, pooled, dpooled = ones(14, 40, dtype=dtype), ones(3, 80), ones(3, 80)
    vectors, dfirst, dsecond = ones(3, 33), ones(3, 33), ones(3, 33)
    logits, weight = ones(3, 8, dtype=dtype), ones(1)
    scratch = backend.empty(backend.scratch_size(Extent(14, 3, 11, 40, 1, 80, as_dtype(dtype))), np.uint8)
    with backend.operations(scratch) as ops:
        ops.pool(tokens, spans, modes, pooled, argmax)
        ops.l2_normalize(pooled, vectors)
        ops.cosent(vectors, vectors, ones(3), weight, ones(1), dfirst, dsecond)
        ops.l2_normalize_backward(dfirst, pooled, dpooled)
        ops.pool_backward(dpooled, spans, modes, tokens, argmax)
        ops.cell_loss(logits, ones(3, 5), "binary_cross_entropy", weight, ones(1), logits, None, ones(5))
        ops.cross_entropy(logits, ones(3, dtype="int32"), 5, weight, ones(1), logits, None, ones(5))
        ops.copy(ones(3, 8), logits, weight)


def train_newer_layers(backend):
    layers = NewerLayers(backend, "float16", [300, 0, 77], 2)
    layers.gated("silu")
    layers.gated("silu", layers.dropout)
    layers.turned_product(normed=True, group=2)
    layers.attention(rotary=layers.rotary, window=64)
    layers.attention(rotary=layers.rotary, window=40, group=2, dropout=layers.dropout)
    layers.distance_bias()
    layers.distance_qk()


def train_in_fp8(backend):
    """The first step's scales are all new, so both launches of each kernel do the work."""
    train_layer(backend, "float16", LayerConfig(144, 2, 400, pre_layer_norm=False, fp8=True), (1, 301))
    train_layer(backend, "float16", LayerConfig(32, 2, 48, gelu_checkpoint=True, fp8=True), (2, 19))
    train_layer(backend, "float16", LayerConfig(128, 1, 16, fp8=True), (203,), lengths=[70, 0, 133])
    for model_type, rule in ("bert", Adam), ("modernbert", Lamb):
        config = BertConfig(301, 96, 2, 2, 144, model_type=model_type, fp8=True)
        bert, ids = Bert(config, "tag", num_labels=2, backend=backend, dtype="float16"), np.ones(278, "i4")
        optimizer = rule(bert.params)
        bert.forward(ids, labels=ids, lengths=[200, 1, 77])
        bert.backward()
        optimizer.step()


def main():
    # The sanitizer knows only allocations, so each buffer gets one of exactly its size.
    cupy.cuda.set_allocator(None)
    Plan.bind = lambda plan, backend, _: {b.name: backend.empty(b.shape, b.dtype) for b in plan.buffers}

    backend = rk.get_backend("cuda")
    # cuBLASLt is slow under racecheck and crashes if excluded from it. No address depends on its results.
    backend._gpu.cublas.multiply = lambda product, algorithm, x, workspace, stream: (
        cupy.cuda.runtime.memsetAsync(x.out.data.ptr, 0, x.out.nbytes, stream)
    )
    # With two multiprocessors, resident blocks go round their rings of buffers even at these sizes.
    backend._gpu.properties = backend._gpu.properties._replace(multiprocessors=2)
    train_bert(backend)
    launch_pooling_and_losses(backend, "float16")
    train_layer(backend, "float16", LayerConfig(128, 2, 392, pre_layer_norm=False), (1, 500))
    train_layer(backend, "float16", LayerConfig(64, 1, 8), (1, 530))  # too long for the joint backward
    train_layer(backend, "float16", LayerConfig(64, 2, 8, causal=True), (429,), lengths=[300, 0, 129])
    mask = random.random((2, 1, 131, 131)) > 0.2
    train_layer(backend, "float16", LayerConfig(160, 2, 72), (2, 131), mask=mask)
    train_layer(backend, "float16", LayerConfig(64, 2, causal=True), (75,), lengths=[60, 0, 15])
    train_layer(backend, "float32", LayerConfig(20, 1, 30), (2, 67))
    train_layer(backend, "float32", LayerConfig(128, 2, 8, causal=True), (403,), lengths=[270, 0, 133])
    train_layer(backend, "float32", LayerConfig(72, 1, 8), (1, 70))  # wider than the accumulators
    train_newer_layers(backend)
    train_with_grouped_gradients(backend)
    if backend.fp8_dtypes:
        train_in_fp8(backend)
    attention_relay_hopper._SHORTEST, attention_relay_hopper.pays = 200, lambda *_: True
    for any_order in False, True:
        config = LayerConfig(128, 2, 8, stochastic_mode=any_order)
        train_layer(backend, "float16", config, (429,), lengths=[300, 0, 129])
    hopper = backend._gpu.properties.family == 90
    for tile in linear_mma.TILES:
        linear.default_kernel = lambda properties, product, tile=tile: (
            str(tile) if tile in linear_mma.tiles(properties, product) else "cublaslt:0"
        )
        layers = NewerLayers(backend, "float32" if hopper else "float16", [150], 2, 32)
        train_layer(backend, layers.dtype, LayerConfig(72, 2, 264), (1, 150))
        layers.gated("silu")
        layers.turned_product(normed=False)
    backend.time_kernels(lambda: None)

    launched = {entry.variant.source for entry in backend._gpu._kernels}
    sources = {path.stem for path in compiler.source_folder().glob("*/*.cu")}
    sources -= {name for name in sources if name.endswith("_hopper") and not hopper}
    sources -= {"slope_bytes" if hopper else ""} if backend.fp8_dtypes else FP8_SOURCES
    assert launched == sources, sources - launched


if __name__ == "__main__":
    main()
