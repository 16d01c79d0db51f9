"""One layer forward and backward, attention alone, and a stack in inference."""

import dataclasses
from typing import Any

import numpy as np

from rawkernels._dtypes import as_dtype
from rawkernels._records import Attention, Dropout, Extent, dropout_key
from rawkernels.model import Encoder, LayerConfig, TransformerLayer

from .. import inputs
from ..inputs import DROPOUT, Arrays, Shape
from ..worker import Bench, Loop
from .device import fetch, graphed, open_backend, poisoned, release_memory

#: The largest relative error of any 16-bit output or gradient.
TOLERANCE = 2e-2
FLOAT32_TOLERANCE = 1e-5


def layer_config(shape: Shape, dropout: float = DROPOUT, **options: Any) -> LayerConfig:
    return LayerConfig(
        hidden_size=shape.hidden,
        num_heads=shape.heads,
        intermediate_size=shape.inner,
        attn_dropout=dropout,
        hidden_dropout=dropout,
        layer_norm_eps=inputs.NORM_EPS,
        **options,
    )


def layer(
    bench: Bench,
    shape: Shape,
    dtype: str = "bfloat16",
    uneven: bool = False,
    graph: bool = True,
    **options: Any,
) -> Loop:
    shape, backend = shape.scaled(bench.smoke), open_backend(bench)
    config, weights = layer_config(shape, **options), inputs.layer_weights(shape, dtype)
    x, dy = (inputs.activations(shape, dtype, seed) for seed in (0, 1))
    keys = inputs.uneven_mask(shape) if uneven else None
    lengths = None if keys is None else keys.sum(axis=1).tolist()

    class Pass:
        def __init__(self, config: LayerConfig, dtype: str) -> None:
            self.layer = TransformerLayer(config, backend=backend, dtype=dtype, seed=0)
            self.layer.load_state_dict(weights)
            self.layer.train()
            self.x, self.dy = (
                backend.asarray((a if keys is None else a[keys]).astype(dtype)) for a in (x, dy)
            )
            self.y, self.dx = (poisoned(backend, self.x.shape, dtype) for _ in range(2))

        def __call__(self) -> "Pass":
            self.layer.forward(self.x, lengths=lengths, out=self.y)
            self.layer.backward(self.dy, out=self.dx)
            return self

        def results(self) -> Arrays:
            return fetch(backend, {"y": self.y, "x": self.dx, **self.layer.grads})

    timed = Pass(config, dtype)()
    step = graphed(bench, timed) if graph else timed
    step()  # the second pass has other dropout bits, so what the first left behind cannot pass the check

    def check() -> None:
        tolerance = FLOAT32_TOLERANCE if dtype == "float32" else TOLERANCE
        if dtype != "float32":
            twin = Pass(config, "float32")()().results()
            bench.expect_close("error from our fp32, with dropout", timed.results(), twin, tolerance)
        if not bench.settings.ours_only:
            from ..peers import reference

            got = Pass(dataclasses.replace(config, attn_dropout=0, hidden_dropout=0), dtype)().results()
            release_memory(bench)
            expected = reference.layer(
                bench, weights, x, dy, shape.heads, keys, config.pre_layer_norm, config.gelu
            )
            bench.expect_close("error from PyTorch's fp32", got, expected, tolerance)
        release_memory(bench)

    bench.check(check)
    return Loop(step, backend.synchronize)


def layer_with_memory(bench: Bench, shape: Shape, **options: Any) -> Loop:
    """Also notes what a layer keeps for backward, output included: the cost of one more in a stack."""
    scaled, backend = shape.scaled(bench.smoke), open_backend(bench)
    config = layer_config(scaled, **options)
    three, four = (
        Encoder(config, num_layers=count, backend=backend, dtype="bfloat16").workspace_size(
            scaled.batch, scaled.length
        )
        for count in (3, 4)  # up to three, the buffers that layers share still grow
    )
    bench.facts["kept_mb"] = (four - three) / 1e6
    return layer(bench, shape, **options)


def attention(bench: Bench, shape: Shape) -> Loop:
    """Forward and backward, drawing the dropout bits and summing the QKV bias gradient too."""
    shape, backend = shape.scaled(bench.smoke), open_backend(bench)
    host_qkv, host_dy = (
        inputs.activations(shape, "bfloat16", 0, parts=3),
        inputs.activations(shape, "bfloat16", 1),
    )
    offsets = backend.asarray(np.arange(shape.batch + 1, dtype=np.int32) * np.int32(shape.length))
    dropout = Dropout(DROPOUT, backend.asarray(dropout_key(0, 0)), 0)

    def prepare(dtype: str, dropout: Dropout | None) -> tuple[Any, dict[str, Any]]:
        extent = Extent(
            shape.tokens, shape.batch, shape.length, shape.hidden, shape.heads, shape.inner, as_dtype(dtype)
        )
        spec = Attention(offsets, shape.length, shape.heads, dropout=dropout)
        qkv, dy = (backend.asarray(a.reshape(shape.tokens, -1).astype(dtype)) for a in (host_qkv, host_dy))
        y, dqkv = poisoned(backend, dy.shape, dtype), poisoned(backend, qkv.shape, dtype)
        lse, dbias = backend.empty((shape.heads, shape.tokens)), backend.empty(3 * shape.hidden)
        scratch = backend.empty(backend.scratch_size(extent), "uint8")
        size = backend.attention_bits_size(extent) if dropout else 0
        bits = backend.empty(size, "uint8") if size else None

        def work() -> None:
            with backend.operations(scratch) as ops:
                ops.attention(qkv, spec, y, lse, bits)
                ops.attention_backward(dy, qkv, y, lse, bits, spec, dqkv, dbias, False)

        work()
        return work, {"y": y, "qkv": dqkv}

    work, outputs = prepare("bfloat16", dropout)

    def check() -> None:
        twin = fetch(backend, prepare("float32", dropout)[1])
        bench.expect_close("error from our fp32, with dropout", fetch(backend, outputs), twin, TOLERANCE)
        if not bench.settings.ours_only:
            from ..peers import reference

            got = fetch(backend, prepare("bfloat16", None)[1])
            expected = reference.attention(bench, host_qkv, host_dy, shape.heads)
            bench.expect_close("error from PyTorch's fp32", got, expected, TOLERANCE)
        release_memory(bench)

    bench.check(check)
    return Loop(graphed(bench, work), backend.synchronize)


def inference(bench: Bench, shape: Shape) -> Loop:
    shape, backend = shape.scaled(bench.smoke), open_backend(bench)
    weights, host_x = inputs.stack_weights(shape, "bfloat16"), inputs.activations(shape, "bfloat16", 0)

    def load(dtype: str) -> Encoder:
        encoder = Encoder(layer_config(shape), num_layers=shape.layers, backend=backend, dtype=dtype)
        encoder.load_state_dict(weights)
        encoder.eval()
        return encoder

    encoder, x = load("bfloat16"), backend.asarray(host_x.astype("bfloat16"))
    y = poisoned(backend, x.shape, "bfloat16")
    encoder.forward(x)
    step = graphed(bench, lambda: encoder.forward(x, out=y))
    step()

    def check() -> None:
        if bench.settings.ours_only:
            name, expected = "our", fetch(backend, {"y": load("float32").forward(host_x)})
        else:
            from ..peers import reference

            name, expected = "PyTorch's", reference.encoder(bench, weights, host_x, shape)
        bench.expect_close(f"error from {name} fp32", fetch(backend, {"y": y}), expected, TOLERANCE)
        release_memory(bench)

    bench.check(check)
    return Loop(step, backend.synchronize)
