"""Timing every kernel that can compute a product, and storing the fastest one that is right."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from ..._dtypes import FLOAT32, as_dtype
from ..._fp8 import Fp8, transposed_shape
from ..._records import Array, Attention, Dropout, Extent, HeadNorm, Norm, Rotary
from ..block import SHARED_WORKSPACE_SIZE, Block
from ..common.quantize import quantize
from ..device import Device
from ..errors import with_room
from ..products import Kind, Operands, Product
from ..stream import current_stream
from . import activation, gate, linear_hopper, linear_mma
from .product_kernels import candidates, default_kernel, run

_ROUNDS, _REPEATS = 5, 4
_MARGIN = 0.98  # a smaller gain than this may be noise, and would only change the results' last bits
#: Of the largest value. TF32 passes, and so do the short sums of FP8's tensor cores.
_TOLERANCES = {"float32": 2e-3, "float16": 2e-3, "bfloat16": 1.6e-2, "fp8": 1.6e-2}


@functools.cache
def _noise(dtype: str) -> Any:
    return np.random.default_rng(0).uniform(-1, 1, 1_000_003).astype(as_dtype(dtype))


def _operands(product: Product, dtype: str, out_dtype: str) -> Operands:
    """The same random values in any type: they are rounded to the product's first."""
    rows, columns, inner = product.rows, product.columns, product.inner

    def random(shape: tuple[int, ...], dtype: str, wanted: object = True, scale: float = 1) -> Array:
        if not wanted:
            return None
        coarsest = ml_dtypes.float8_e5m2 if product.fp8 else as_dtype(product.dtype)
        values = (_noise(product.dtype) * scale).astype(coarsest).astype(as_dtype(dtype))
        return cupy.asarray(np.resize(np.roll(values, sum(shape)), shape))

    def empty(columns: int, dtype: str, wanted: object = True) -> Array:
        return cupy.empty((rows, columns), as_dtype(dtype)) if wanted else None

    backward = product.kind == "grad_input" and product.activation
    # The columns of the result, and of the preactivation.
    out_columns = pre_columns = columns
    if product.gated:
        out_columns, pre_columns = (2 * columns, 2 * columns) if backward else (columns // 2, columns)
    heads = _heads(product) if product.rotary else None
    if heads:
        pre_columns = (heads.heads + heads.kv_heads) * product.rotary
    gain, of_rows = random((product.rotary or columns,), dtype, product.norm), product.norm and not heads
    return Operands(
        a=random((inner, rows) if product.kind == "grad_weight" else (rows, inner), dtype),
        b=random(
            (columns, inner) if product.kind == "forward" else (inner, columns), dtype, scale=3 / inner**0.5
        ),
        out=empty(out_columns, out_dtype),
        bias=random((columns,), dtype, product.bias),
        add=random((rows, columns), out_dtype, product.add),
        preactivation=random((rows, pre_columns), dtype)
        if backward
        else empty(pre_columns, dtype, product.second_output),
        rebuilt=empty(columns, dtype, backward and product.second_output),
        dbias=cupy.empty(columns, FLOAT32) if backward and not product.gated else None,
        dropout=Dropout(0.1, cupy.asarray(np.ones(2, np.uint32)), 0) if product.dropout else None,
        norm=Norm(gain, gain, 1e-5) if of_rows else None,
        normed=empty(columns, dtype, of_rows),
        heads=heads,
        head_norm=HeadNorm(gain, gain, 1e-5) if heads and product.norm else None,
    )


def _in_fp8(block: Block, kind: Kind, x: Operands) -> Operands:
    """With its factors as codes. A weight gradient's inner size is a whole number of groups already."""
    factors = []
    for values, gradient in (x.a, kind != "forward"), (x.b, False):
        codes, transposed = (
            cupy.empty(shape, np.uint8) for shape in (values.shape, transposed_shape(*values.shape))
        )
        scale = cupy.asarray(np.zeros(1, FLOAT32))
        factors.append(Fp8(values.shape, values.dtype, gradient, scale, codes, transposed, values))
        quantize(block, factors[-1:])
    return x._replace(a=factors[0], b=factors[1]).with_codes(kind)


def _heads(product: Product) -> Attention:
    """A product's name does not say how its heads are grouped. This takes the smallest groups that fit."""
    total = product.columns // product.rotary
    group = next(group for group in range(1, total) if total % (group + 2) == 0)
    frequencies = np.geomspace(1, 1e-4, product.rotary // 2, dtype=np.float32)
    rotary = Rotary(cupy.asarray(np.arange(product.rows, dtype=np.int32)), cupy.asarray(frequencies))
    return Attention(None, product.rows, total // (group + 2) * group, group=group, rotary=rotary)


def _results(product: Product, x: Operands, work: Callable[[], object]) -> list[Any]:
    outputs = [array for array in (x.out, x.second_output(product.kind), x.dbias) if array is not None]
    for array in outputs:
        array.data.memset_async(0xFF, array.nbytes)  # NaN, so that no earlier kernel's result can pass
    work()
    return [array.get().astype(np.float32) for array in outputs]


def _time(graphs: dict[str, Any]) -> dict[str, float]:
    """Microseconds for each. Rounds alternate between them, since the clock drifts as the card warms."""
    times: dict[str, list[float]] = {kernel: [] for kernel in graphs}
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    for _ in range(_ROUNDS):
        for kernel, graph in graphs.items():
            graph.launch()
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times[kernel].append(1000 * cupy.cuda.get_elapsed_time(start, end) / _REPEATS)
    return {kernel: statistics.median(values) for kernel, values in times.items()}


def _queue(device: Device, scratch: Array, product: Product, kernel: str, x: Operands, repeats: int) -> None:
    for _ in range(repeats):
        with Block(device, scratch) as block:
            run(block, product, kernel, x)


def _race(device: Device, product: Product) -> tuple[str, dict[str, float]]:
    """The winner, checked against cuBLASLt in float32, and every candidate's time."""
    extent = Extent(
        product.rows, 1, 1, 1, 1, product.columns, FLOAT32, 0, frozenset(["gated"] if product.gated else [])
    )
    size = SHARED_WORKSPACE_SIZE + linear_mma.scratch_size(extent) + activation.scratch_size(extent) + 1024
    size += gate.scratch_size(extent) + linear_hopper.scratch_size(extent)
    scratch, x = cupy.empty(size, np.uint8), _operands(product, product.dtype, product.out_dtype)
    queue = functools.partial(_queue, device, scratch)
    if product.fp8:
        with Block(device, scratch) as block:
            x = _in_fp8(block, product.kind, x)
    graphs = {
        kernel: device.capture(functools.partial(queue, product, kernel, x, _REPEATS))
        for kernel in candidates(device, product)
    }
    times, default = _time(graphs), default_kernel(device.properties, product)
    winner = min(times, key=lambda kernel: times[kernel] * (_MARGIN if kernel == default else 1))

    wide = product._replace(dtype="float32", out_dtype="float32", fp8=False)
    exact = _operands(product, "float32", "float32")
    expected = _results(product, exact, lambda: queue(wide, "cublaslt:0", exact, 1))
    for got, wanted in zip(_results(product, x, graphs[winner].launch), expected, strict=True):
        if (
            not np.abs(got - wanted).max()
            <= _TOLERANCES["fp8" if product.fp8 else product.dtype] * np.abs(wanted).max()
        ):
            raise RuntimeError(f"{winner} gave a wrong result for {product}; the choice was not stored")
    return winner, times


def tune(device: Device, product: Product) -> None:
    """Works on arrays of its own, and records the times in `device.tuning`."""
    if device.tuning is None or str(product) in device.tuning:
        return
    device.synchronize()  # the caller's kernels would be in the first times
    pool = cupy.cuda.MemoryPool()  # its own, so that the memory goes back to the card
    with current_stream(cupy.cuda.Stream(non_blocking=True)), cupy.cuda.using_allocator(pool.malloc):
        winner, device.tuning[str(product)] = with_room(f"tuning {product}", lambda: _race(device, product))
    device.choose(str(product), winner)
