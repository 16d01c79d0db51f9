"""Launches copy.cu, or the driver's own copy and fill where they do."""

from cupy.cuda import runtime

from ..._dtypes import DType
from ..._records import Array
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry

_MOST_AXES = 8
_OTHER_TYPES = {
    "bool": "bool",
    "float64": "double",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}


def type_name(dtype: DType) -> str:
    """What common.cuh calls any real type."""
    name = ELEMENTS.get(dtype) or _OTHER_TYPES.get(dtype.name)
    if name is None:
        raise TypeError(f"array: got dtype {dtype}, expected real numbers")
    return name


def _merged_axes(x: Array, out: Array) -> list[tuple[int, int, int]]:
    """(size, stride in x, stride in out), innermost first, with neighbours joined where both allow."""
    axes: list[tuple[int, int, int]] = []
    for size, source, target in reversed(list(zip(x.shape, x.strides, out.strides, strict=True))):
        if axes and (source, target) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        elif size > 1:
            axes.append((size, source, target))
    return axes or [(1, x.itemsize, out.itemsize)]


def copy(block: Block, x: Array, out: Array, factor: Array | None = None) -> None:
    if not x.size:
        return
    axes = _merged_axes(x, out)
    if factor is None and x.dtype == out.dtype and axes == [(x.size, x.itemsize, x.itemsize)]:
        arguments = out.data.ptr, x.data.ptr, x.nbytes, runtime.memcpyDeviceToDevice
        block.call("memcpy", lambda stream: runtime.memcpyAsync(*arguments, stream), x, out)
    elif len(axes) > _MOST_AXES:
        for i in range(x.shape[0]):
            copy(block, x[i], out[i], factor)
    else:
        source = variant(
            "copy",
            FROM=type_name(x.dtype),
            TO=type_name(out.dtype),
            AXES=len(axes),
            SCALED=factor is not None,
        )
        columns = zip(*axes, *[(1, 0, 0)] * (_MOST_AXES - len(axes)), strict=True)
        fields = (value for column in columns for value in column)
        block.launch(Entry(source, 256), ceil_div(x.size, 1024), x, out, x.size, *fields, factor)


def zero(block: Block, out: Array) -> None:
    if out.size:
        block.call("memset", lambda stream: runtime.memsetAsync(out.data.ptr, 0, out.nbytes, stream), out)
