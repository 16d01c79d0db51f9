"""The operations that are matrix products. Each names its product, and runs the kernel chosen for it."""

from ..._dtypes import DType
from ..._fp8 import Fp8
from ..._records import Activation, Array, Attention, Dropout, HeadNorm, Norm
from ..block import Block
from ..common.quantize import quantized_after
from ..device import Device
from ..kernel import ELEMENTS
from ..products import Kind, Operands, Product
from . import grad_weights_hopper, linear_fp8_hopper
from .activation import column_sum
from .product_kernels import candidates, default_kernel, run
from .slope_bytes import through_slopes
from .tuner import tune

_FILLS_THE_CARD = 4e9  # flops; smaller weight gradients leave room to run beside the rest of backward
_NAMES: dict[DType, str] = {dtype: dtype.name for dtype in ELEMENTS}  # NumPy's property is slow


def _multiply(
    block: Block, kind: Kind, x: Operands, activation: Activation | None = None, gated: bool = False
) -> None:
    rows, columns = x.out.shape[0], x.b.shape[kind != "forward"]
    dtype, out_dtype = _NAMES[x.a.dtype], _NAMES[x.out.dtype]
    if fp8 := isinstance(x.a, Fp8):
        x = x.with_codes(kind)
    inner = x.a.shape[fp8 or kind != "grad_weight"]
    parts = x.bias is not None, x.add is not None, activation, x.second_output(kind) is not None
    rotary = 0 if x.heads is None else x.heads.head_size(x.out)
    after = x.dropout is not None, x.norm is not None or x.head_norm is not None, gated, rotary
    product = Product(kind, rows, columns, inner, dtype, out_dtype, *parts, *after, fp8)
    if kind == "grad_weight" and _joins_group(block.device, product):
        block.defer(_run_group, (product, x))
    elif not isinstance(x.out, Fp8):
        _run_chosen(block, product, x)
    elif linear_fp8_hopper.fits(block.properties, product, x):
        linear_fp8_hopper.linear_fp8_hopper(block, product, x)
    elif gated:
        with quantized_after(block, x.out, x.rebuilt) as (out, rebuilt):
            _run_chosen(block, product, x._replace(out=out, rebuilt=rebuilt))
    else:
        _activate_to_fp8(block, product, x)


def _joins_group(device: Device, product: Product) -> bool:
    """A stored choice takes a weight gradient out of its group, except while tuning."""
    if not grad_weights_hopper.fits(device.properties, product):
        return False
    return device.tuning is not None or str(product) not in device.choices.kernels


def _run_group(block: Block, gradients: list[tuple[Product, Operands]]) -> None:
    if len(gradients) < grad_weights_hopper.FEWEST_GRADIENTS:
        for product, x in gradients:
            _run_chosen(block, product, x)
        return
    device = block.device
    if device.tuning is not None:  # forget pins, and what was just chosen for a head of the same shape
        for name in device.choices.kernels.keys() & {str(product) for product, _ in gradients}:
            device.tuning.pop(name, None)
            device.choose(name, None)
    grad_weights_hopper.grad_weights_hopper(block, [x for _, x in gradients])


def _activate_to_fp8(block: Block, product: Product, x: Operands) -> None:
    """Forward or backward, in passes after the bare product. `x.preactivation` has the slopes."""
    assert product.activation is not None
    with quantized_after(block, x.out) as (out,):
        bare = product._replace(activation=None, second_output=False)
        _run_chosen(block, bare, Operands(x.a, x.b, out, x.bias, scales=x.scales))
        through_slopes(block, out, x.preactivation, product.activation, product.kind == "forward")
        if x.dbias is not None:
            column_sum(block, out, x.dbias, x.accumulate)


def _run_chosen(block: Block, product: Product, x: Operands) -> None:
    device = block.device
    if device.tuning is not None:
        tune(device, product)
    kernel = device.choices.kernels.get(str(product)) if device.choices.kernels else None
    if kernel is not None and kernel not in candidates(device, product):
        device.choices.ignore(str(product))
        kernel = None
    kernel = kernel or default_kernel(block.properties, product)
    if device.timeline:
        device.timeline.describe_next(f"{product} [{kernel}]")
    # float32's tiles take so long that even a large product's last round leaves much room.
    leaves_room = product.flops < _FILLS_THE_CARD or product.dtype == "float32"
    run(block, product, kernel, x, beside=product.kind == "grad_weight" and leaves_room)
    if product.gated and x.dbias is not None:  # few gated models have one
        column_sum(block, x.out, x.dbias, x.accumulate)


def linear(block: Block, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    _multiply(block, "forward", Operands(x, weight, out, bias))


def linear_activation(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    activation: Activation,
    preactivation: Array | None,
    out: Array,
) -> None:
    _multiply(block, "forward", Operands(x, weight, out, bias, preactivation=preactivation), activation)


def linear_gated(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    activation: Activation,
    dropout: Dropout | None,
    preactivation: Array | None,
    out: Array,
) -> None:
    operands = Operands(x, weight, out, bias, preactivation=preactivation, dropout=dropout)
    _multiply(block, "forward", operands, activation, gated=True)


def linear_rotary(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    spec: Attention,
    qkv: Array,
    norm: HeadNorm | None = None,
    unnormed: Array | None = None,
) -> None:
    operands = Operands(x, weight, qkv, bias, preactivation=unnormed, heads=spec, head_norm=norm)
    _multiply(block, "forward", operands)


def linear_add_norm(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    dropout: Dropout | None,
    residual: Array,
    total: Array,
    norm: Norm | None = None,
    out: Array | None = None,
    stats: Array | None = None,
) -> None:
    operands = Operands(x, weight, total, bias, residual, dropout=dropout, norm=norm, normed=out, stats=stats)
    _multiply(block, "forward", operands)


def linear_grad_input(block: Block, dy: Array, weight: Array, out: Array, add: Array | None = None) -> None:
    _multiply(block, "grad_input", Operands(dy, weight, out, add=add))


def linear_grad_weight(block: Block, dy: Array, x: Array, dweight: Array, accumulate: bool) -> None:
    _multiply(block, "grad_weight", Operands(dy, x, dweight, add=dweight if accumulate else None))


def linear_grad_activation(
    block: Block,
    dy: Array,
    weight: Array,
    preactivation: Array,
    activation: Activation,
    out: Array,
    dbias: Array | None,
    accumulate: bool,
    rebuilt: Array | None = None,
) -> None:
    operands = Operands(
        dy, weight, out, rebuilt=rebuilt, preactivation=preactivation, dbias=dbias, accumulate=accumulate
    )
    _multiply(block, "grad_input", operands, activation)


def linear_grad_gated(
    block: Block,
    dy: Array,
    weight: Array,
    preactivation: Array,
    activation: Activation,
    dropout: Dropout | None,
    out: Array,
    dbias: Array | None,
    accumulate: bool,
    rebuilt: Array | None = None,
) -> None:
    operands = Operands(dy, weight, out, preactivation=preactivation, rebuilt=rebuilt, dropout=dropout)
    _multiply(
        block, "grad_input", operands._replace(dbias=dbias, accumulate=accumulate), activation, gated=True
    )
