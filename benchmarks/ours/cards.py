"""Our sides with another card's kernels, and the rate that bounds a product on those."""

import os
import pkgutil
import statistics
from typing import Any

import numpy as np

from rawkernels._dtypes import BFLOAT16
from rawkernels._records import Extent

from .. import inputs, recipes
from ..inputs import Shape
from ..plan import Side
from ..worker import Bench, Job, Loop
from .command import run_training
from .device import fetch, graphed, open_backend, poisoned
from .layers import TOLERANCE

_MMA_ROUNDS, _MMA_TILES, _MMA_THREADS = 1000, 32, 256
_MMA = """extern "C" __global__ void multiply(const unsigned* in, float* out, int rounds) {
    unsigned operands[32];
    float sums[32][4] = {};
    for (int i = 0; i < 32; i++) operands[i] = in[threadIdx.x * 32 + i];
    for (int round = 0; round < rounds; round++) {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            unsigned *a = operands + i % 4 * 4, *b = operands + 16 + i / 4 * 2;
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
        }
    }
    float total = 0;
    for (int i = 0; i < 128; i++) total += sums[i / 4][i % 4];
    out[blockIdx.x * blockDim.x + threadIdx.x] = total;
}"""


def forced(bench: Bench, side: Side, architecture: int | None) -> Loop | Job:
    """Another side, with that architecture's kernels and shared memory. Its process has no back end yet."""
    os.environ["RAWKERNELS_CUDA_ARCH"] = str(architecture or "")
    work: Loop | Job = pkgutil.resolve_name(side.function)(bench, **side.arguments)
    return work


def mma_rate(bench: Bench) -> Loop:
    """Nothing but mma.sync on random values in registers, in the 64 x 64 tiles of our products' warps."""
    backend = open_backend(bench)
    if not bench.on_gpu:
        return Loop(lambda: None, backend.synchronize, {"tflops": 1})
    import cupy

    blocks, kernel = cupy.cuda.Device().attributes["MultiProcessorCount"], cupy.RawKernel(_MMA, "multiply")
    values = backend.asarray(inputs.normal((_MMA_THREADS, 64), 0, "bfloat16"), "bfloat16")
    out = backend.empty(blocks * _MMA_THREADS)

    def step() -> None:
        kernel((blocks,), (_MMA_THREADS,), (values.data, out, np.int32(_MMA_ROUNDS)))

    flops = blocks * _MMA_THREADS // 32 * _MMA_ROUNDS * _MMA_TILES * 2 * 16 * 8 * 16
    return Loop(step, backend.synchronize, {"tflops": flops / 1e12})


def product(bench: Bench, shape: Shape, kind: str, kernel: str) -> Loop:
    """A layer's product with GELU, or that with its slope, through the kernel of this name."""
    os.environ["RAWKERNELS_CACHE_DIR"] = str(bench.scratch)  # so that the choice is nobody else's
    shape, forward = shape.scaled(bench.smoke), kind == "forward"
    backend: Any = open_backend(bench)
    rows, inner, columns = shape.tokens, shape.hidden, shape.inner
    if bench.on_gpu:
        name = f"{kind} {rows}x{columns}x{inner} bfloat16{' bias' * forward} gelu_tanh extra"
        backend.pin_product(name, kernel)
    scratch = backend.empty(backend.scratch_size(Extent(rows, 1, 1, inner, 1, columns, BFLOAT16)), "uint8")

    def prepare(dtype: str) -> tuple[Any, dict[str, Any]]:
        def given(*sizes: int, deviation: float = 1) -> Any:
            return backend.asarray(inputs.normal(sizes, len(sizes), "bfloat16", deviation), dtype)

        x, weight = given(rows, inner), given(*(columns, inner)[:: 1 if forward else -1], deviation=0.03)
        other = given(columns) if forward else given(rows, columns)
        out, second = (poisoned(backend, (rows, columns), dtype) for _ in range(2))
        dbias = backend.empty(columns)

        def work() -> None:
            with backend.operations(scratch) as ops:
                if forward:
                    ops.linear_activation(x, weight, other, "gelu_tanh", second, out)
                else:
                    ops.linear_grad_activation(x, weight, other, "gelu_tanh", out, dbias, False, second)

        work()
        return work, {"out": out, "second output": second}

    work, outputs = prepare("bfloat16")

    def check() -> None:
        expected = fetch(backend, prepare("float32")[1])
        bench.expect_close("error from our fp32", fetch(backend, outputs), expected, TOLERANCE)

    bench.check(check)
    return Loop(graphed(bench, work), backend.synchronize, {"tflops": 2 * rows * inner * columns / 1e12})


def banking77(bench: Bench, dtype: str, seeds: int) -> Job:
    """Only its accuracy counts, so it trains while the other sides prepare."""
    recipe = recipes.banking77(bench) | {"dtype": dtype}
    with bench.long_device_work():
        runs = [run_training(bench, recipe | {"seed": n}, bench.scratch / f"seed-{n}") for n in range(seeds)]
    bench.facts["accuracies_percent"] = accuracies = [100 * run["eval_accuracy"] for run in runs]
    bench.facts["accuracy_percent"] = statistics.mean(accuracies)
    return Job()
