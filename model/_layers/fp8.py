"""What a block has in FP8: an `Fp8` for each operand of its products, with a scale that outlives the pass."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rawkernels._backend import Backend, BackendUnavailableError
from rawkernels._dtypes import DType
from rawkernels._fp8 import GROUP, Fp8, transposed_shape
from rawkernels._records import Array

from .._core.parameters import Parameters
from .._core.planner import BYTE, Buffer
from .block import Block

#: The operands, in the order of their scales in a checkpoint. Weights are named as in `BlockWeights`.
WEIGHTS = "qkv", "attention_output", "inner", "output"
ACTIVATIONS = "attn_in", "context", "ff_in", "activated"
GRADIENTS = "d_qkv", "d_attn_out", "d_inner", "d_ff_out"
OPERANDS = *(f"{name}_weight" for name in WEIGHTS), *ACTIVATIONS, *GRADIENTS

_STEMS = "attn_qkv", "attn_o", "inter_", "output_"  # of `WEIGHTS`, among a model's parameters
_SPACING = 4  # values from one scale to the next, since libraries want aligned addresses


class Scales(NamedTuple):
    values: Array  # float32 of `scales_shape`. Zeros are a good start
    real_tokens: Array | None = None  # one int32, if filler tokens follow those
    weights: Sequence[Mapping[str, Fp8]] = ()  # each layer's operands, for `Block.fp8_copies`


def scales_shape(layers: int) -> tuple[int, int, int]:
    return layers, len(OPERANDS), _SPACING


def start_fp8(params: Parameters, prefixes: Sequence[str]) -> None:
    """Give a model's layers their scales, and their weights the copies that its updates write."""
    places = {
        f"{prefix}{stem}w": _SPACING * (depth * len(OPERANDS) + i)
        for depth, prefix in enumerate(prefixes)
        for i, stem in enumerate(_STEMS)
    }
    params.start_fp8(scales_shape(len(prefixes)), places)


def model_scales(params: Parameters, real_tokens: Array | None = None) -> Scales:
    """What `start_fp8` made, if anything."""
    copies, count = list(params.fp8_weights.values()), len(WEIGHTS)
    layers = [dict(zip(OPERANDS, copies[i : i + count], strict=False)) for i in range(0, len(copies), count)]
    return Scales(params.fp8_scales, real_tokens, layers)


def check_fp8_products(backend: Backend, dtype: DType) -> None:
    if not backend.fp8_dtypes:
        raise BackendUnavailableError(
            f"fp8: {backend.spec} ({backend.device}) has no FP8 products; expected CUDA on sm_89 or later,"
            " or the numpy back end, which emulates them"
        )
    if dtype not in backend.fp8_dtypes:
        expected = " or ".join(each.name for each in backend.fp8_dtypes)
        raise ValueError(f"fp8: got dtype {dtype.name}, expected {expected} around the FP8 products")


def check_fp8(backend: Backend, block: Block, dtype: DType) -> None:
    check_fp8_products(backend, dtype)
    widths = {
        "a hidden size": block.hidden,
        "an intermediate size": block.feed_forward.inner,
        "heads with a total size": block.qkv_columns[0],
        "queries, keys and values with a total size": sum(block.qkv_columns),
    }
    for what, width in widths.items():
        if width % GROUP:
            raise ValueError(f"fp8: got {what} of {width}, expected a multiple of {GROUP}")


def operand_shapes(block: Block, tokens: int) -> dict[str, tuple[int, int]]:
    """Each product's input has as many columns as its weight, and its gradient as the weight has rows."""
    hidden, queries, feed_forward = block.hidden, block.qkv_columns[0], block.feed_forward
    inputs = hidden, queries, hidden, feed_forward.inner
    outputs = sum(block.qkv_columns), hidden, feed_forward.columns, hidden
    shapes = *zip(outputs, inputs, strict=True), *((tokens, columns) for columns in (*inputs, *outputs))
    return dict(zip(OPERANDS, shapes, strict=True))


def codes(name: str, shape: tuple[int, int], first: int, last: int) -> Buffer:
    return Buffer(f"{name}.codes", shape, BYTE, first, last)


def transposed(name: str, shape: tuple[int, int], first: int, last: int) -> Buffer:
    return Buffer(f"{name}.transposed", transposed_shape(*shape), BYTE, first, last)


def bind_operands(
    block: Block, tokens: int, dtype: DType, buffers: Mapping[str, Array], scales: Scales, depth: int
) -> dict[str, Fp8]:
    """From whichever forms `plan_layer` gave each. One that is made again has the scale that forward left."""
    operands = dict(scales.weights[depth]) if block.fp8_copies else {}
    own = scales.values[depth : depth + 1].reshape(-1)
    for i, (operand, shape) in enumerate(operand_shapes(block, tokens).items()):
        scale = own[_SPACING * i : _SPACING * i + 1]
        real_rows = scales.real_tokens if operand in ACTIVATIONS else None  # filler has no gradient
        for name in operand, f"{operand}_again":
            by_rows, by_columns, values = (buffers.get(name + form) for form in (".codes", ".transposed", ""))
            if by_rows is not None or by_columns is not None:
                gradient = operand in GRADIENTS
                operands[name] = Fp8(shape, dtype, gradient, scale, by_rows, by_columns, values, real_rows)
    return operands
