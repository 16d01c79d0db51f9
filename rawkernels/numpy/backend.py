"""Memory and ordering for the NumPy back end. Every operation has finished when it returns."""

import math
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from .._checks import as_allocation, locate
from .._dtypes import FLOATS, DType, as_dtype
from .._fp8 import Fp8
from .._host import borrow_host
from .._operations import Operations
from .._records import FEATURES, Extent
from . import (
    activation,
    adam,
    add_norm,
    attention,
    cell_loss,
    copy,
    cosent,
    cross_entropy,
    embed,
    fp8,
    grad_norm,
    heads,
    l2_normalize,
    lamb,
    linear,
    mask,
    pool,
)
from .arrays import Table, Values, at_address

_ALIGNMENT = 256


class NumpyOperations:
    zero = staticmethod(copy.zero)
    take_rows = staticmethod(copy.take_rows)
    copy = staticmethod(copy.copy)
    quantize = staticmethod(fp8.quantize)
    linear_activation = staticmethod(linear.linear_activation)
    linear_gated = staticmethod(linear.linear_gated)
    linear_rotary = staticmethod(linear.linear_rotary)
    linear_add_norm = staticmethod(linear.linear_add_norm)
    linear_grad_input = staticmethod(linear.linear_grad_input)
    linear_grad_weight = staticmethod(linear.linear_grad_weight)
    linear_grad_activation = staticmethod(linear.linear_grad_activation)
    linear_grad_gated = staticmethod(linear.linear_grad_gated)
    column_sum = staticmethod(linear.column_sum)
    linear = staticmethod(linear.linear)
    activation_backward = staticmethod(activation.activation_backward)
    prepare_mask = staticmethod(mask.prepare_mask)
    attention_bits = staticmethod(attention.attention_bits)
    attention_backward = staticmethod(attention.attention_backward)
    attention = staticmethod(attention.attention)
    head_norm_backward = staticmethod(heads.head_norm_backward)
    add_norm_backward = staticmethod(add_norm.add_norm_backward)
    add_norm = staticmethod(add_norm.add_norm)
    embed_grad_tables = staticmethod(embed.embed_grad_tables)
    embed = staticmethod(embed.embed)
    pool_backward = staticmethod(pool.pool_backward)
    pool = staticmethod(pool.pool)
    l2_normalize_backward = staticmethod(l2_normalize.l2_normalize_backward)
    l2_normalize = staticmethod(l2_normalize.l2_normalize)
    cell_loss = staticmethod(cell_loss.cell_loss)
    cosent = staticmethod(cosent.cosent)
    cross_entropy = staticmethod(cross_entropy.cross_entropy)
    check_gradients = staticmethod(grad_norm.check_gradients)
    adam = staticmethod(adam.adam)
    lamb = staticmethod(lamb.lamb)


class NumpyBackend:
    name = spec = "numpy"
    device = f"{platform.machine()} CPU".strip()
    dtypes: tuple[DType, ...] = FLOATS
    fp8_dtypes: tuple[DType, ...] = FLOATS
    features = FEATURES

    def __repr__(self) -> str:
        return f"<numpy back end on {self.device}>"

    def empty(self, shape: int | Sequence[int], dtype: object = "float32") -> Values:
        return self._allocate(np.empty, shape, dtype)

    def zeros(self, shape: int | Sequence[int], dtype: object = "float32") -> Values:
        return self._allocate(np.zeros, shape, dtype)

    def _allocate(self, make: Callable[..., Values], shape: object, dtype: object) -> Values:
        sizes, kind, size = as_allocation(shape, dtype)
        try:
            memory = make(size + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise MemoryError(f"Could not allocate {size:,} bytes of host memory") from None
        return self.view(memory, -self.address(memory) % _ALIGNMENT, sizes, kind)

    def asarray(self, array: object, dtype: object = None) -> Values:
        host, _ = locate(self, "array", array)
        return np.asarray(host, None if dtype is None else as_dtype(dtype), order="C")

    def to_numpy(self, array: object) -> Values:
        return self.asarray(array).copy()

    def synchronize(self) -> None:
        pass

    def borrow(self, array: object) -> Values | None:
        return borrow_host(array)

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: object) -> Values:
        return at_address(address, math.prod(shape), dtype, owner).reshape(shape)

    def view(self, array: Values, offset: int, shape: Sequence[int], dtype: DType) -> Values:
        return np.ndarray(shape, dtype, array.reshape(-1).view(np.uint8), offset)

    def address(self, array: Values) -> int:
        return array.ctypes.data

    def strides(self, array: Values) -> tuple[int, ...]:
        return array.strides

    def upload(self, host: Values, out: Values) -> None:
        np.copyto(out, host.reshape(out.shape), casting="equiv")

    def download(self, array: Values) -> Callable[[], Values]:
        host = self.to_numpy(array)
        return lambda: host

    def tensor_table(self, rows: Values, copies: Mapping[int, Fp8] | None = None) -> Table:
        return Table(rows.copy(), tuple((copies or {}).values()))

    def scratch_size(self, extent: Extent) -> int:
        return 0  # NumPy makes its own temporaries

    def attention_bits_size(self, extent: Extent) -> int:
        return 0

    @contextmanager
    def operations(self, scratch: Values | None = None) -> Iterator[Operations]:
        with np.errstate(all="ignore"):  # overflow is a result here, which loss scaling looks for
            yield NumpyOperations()

    def tallying(self, table: Any, gradients: Sequence[Any]) -> AbstractContextManager[object]:
        return nullcontext()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def compile_ahead(self, work: Callable[[], None]) -> bool:
        return False

    def warm_up(self, dtype: DType) -> None:
        pass

    def follow(self, earlier: Any) -> Any:
        return None

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        return nullcontext()
