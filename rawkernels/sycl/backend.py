"""Memory and ordering for the SYCL back end."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import dpctl.memory
import dpnp
import numpy as np
from numpy.typing import NDArray

from .._callers_stream import callers_stream
from .._checks import as_allocation
from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, as_dtype, is_real
from .._fp8 import Fp8
from .._host import DLPACK_ONEAPI, as_host, borrow_host, detached
from .._operations import Operations
from .._records import FEATURES, Array, Extent
from ..numpy.arrays import at_address
from . import (
    activation_backward,
    adam,
    add_norm,
    add_norm_backward,
    arrays,
    attention,
    attention_backward,
    cell_loss,
    check_gradients,
    column_sum,
    copy,
    cosent,
    cross_entropy,
    embed,
    gated,
    heads,
    l2_normalize,
    lamb,
    linear,
    pool,
    prepare_mask,
)
from .block import Block
from .onemkl import uses_bfloat16_instructions
from .pages import ask_for_huge_pages
from .shapes import cpu_shapes, gpu_shapes
from .stream import Stream
from .table import Table, make_table

_ALIGNMENT = 256


class SyclOperations(Block):
    zero = copy.zero
    take_rows = copy.take_rows
    copy = copy.copy
    linear_activation = linear.linear_activation
    linear_gated = gated.linear_gated
    linear_rotary = heads.linear_rotary
    linear_add_norm = linear.linear_add_norm
    linear_grad_input = linear.linear_grad_input
    linear_grad_weight = linear.linear_grad_weight
    linear_grad_activation = linear.linear_grad_activation
    linear_grad_gated = gated.linear_grad_gated
    linear = linear.linear
    activation_backward = activation_backward.activation_backward
    column_sum = column_sum.column_sum
    prepare_mask = prepare_mask.prepare_mask
    attention_bits = attention.attention_bits
    attention = attention.attention
    attention_backward = attention_backward.attention_backward
    head_norm_backward = heads.head_norm_backward
    add_norm = add_norm.add_norm
    add_norm_backward = add_norm_backward.add_norm_backward
    embed_grad_tables = embed.embed_grad_tables
    embed = embed.embed
    pool_backward = pool.pool_backward
    pool = pool.pool
    l2_normalize_backward = l2_normalize.l2_normalize_backward
    l2_normalize = l2_normalize.l2_normalize
    cell_loss = cell_loss.cell_loss
    cosent = cosent.cosent
    cross_entropy = cross_entropy.cross_entropy
    check_gradients = check_gradients.check_gradients
    adam = adam.adam
    lamb = lamb.lamb

    def quantize(self, matrices: Sequence[Fp8]) -> None:
        raise NotImplementedError("The sycl back end has no FP8")


class SyclBackend:
    name = "sycl"
    dtypes: tuple[DType, ...] = (FLOAT32, FLOAT16, BFLOAT16)
    fp8_dtypes: tuple[DType, ...] = ()
    features = FEATURES

    def __init__(self, device: Any, spec: str, as_gpu: bool) -> None:
        """`as_gpu` chooses the GPU's kernels, shapes and ordering, which a CPU can run too, slowly."""
        self.device: str = device.name.strip()
        self.spec = spec
        shapes = gpu_shapes(device) if as_gpu else cpu_shapes(device, uses_bfloat16_instructions())
        self.stream = Stream(device, shapes, on_host=not as_gpu)
        self._queue = self.stream.queue

    def __repr__(self) -> str:
        return f"<{self.spec} back end on {self.device}>"

    def empty(self, shape: int | Sequence[int], dtype: object = "float32") -> Array:
        sizes, kind, size = as_allocation(shape, dtype)
        try:
            memory = self._allocate(max(size, kind.itemsize))
        except dpctl.memory.USMAllocationError:
            device = self._queue.sycl_device
            raise MemoryError(
                f"Could not allocate {size:,} bytes on {self.spec}, which has {device.global_mem_size:,}"
                f" and allows {device.max_mem_alloc_size:,} in one array"
            ) from None
        array = arrays.in_memory(memory, 0, sizes, kind)
        if self.stream.on_host:
            ask_for_huge_pages(arrays.address(array), size)
        return array

    def _allocate(self, size: int) -> Any:
        try:
            return dpctl.memory.MemoryUSMDevice(size, alignment=_ALIGNMENT, queue=self._queue)
        except dpctl.memory.USMAllocationError:
            self.stream.wait()  # queued work may be all that holds other arrays
            return dpctl.memory.MemoryUSMDevice(size, alignment=_ALIGNMENT, queue=self._queue)

    def zeros(self, shape: int | Sequence[int], dtype: object = "float32") -> Array:
        array = self.empty(shape, dtype)
        copy.zero(Block(self.stream, None), array)
        return array

    def asarray(self, array: object, dtype: object = None) -> Array:
        source = self.borrow(array)
        if source is not None and not isinstance(source, np.ndarray):
            _check_real(source)
            kind = source.dtype if dtype is None else as_dtype(dtype)
            if kind == source.dtype and source.flags.c_contiguous:
                return source
            out = self.empty(source.shape, kind)
            copy.copy(Block(self.stream, None), source, out)
            return out
        host = as_host(array)
        if host is None:
            where = getattr(array, "device", "another device")
            raise ValueError(f"array: got an array on {where}, expected one on {self.spec} or on the host")
        _check_real(host)
        kind = host.dtype.newbyteorder("=") if dtype is None else as_dtype(dtype)
        if source is not None and kind == source.dtype and source.flags.c_contiguous:
            return source
        out = self.empty(host.shape, kind)
        self.upload(host.astype(kind, copy=False), out)
        return out

    def to_numpy(self, array: Array) -> NDArray[Any]:
        array = self.asarray(array)
        self.stream.wait()
        if isinstance(array, np.ndarray):
            return array.copy()
        host = np.empty(array.shape, array.dtype)
        if host.size:  # dpnp's own `asnumpy` would fetch all of the allocation that holds a view
            self._queue.memcpy(_bytes_of(host), self._memory(array), host.nbytes)
        return host

    def synchronize(self) -> None:
        self.stream.wait()

    def borrow(self, array: object) -> Array | None:
        if isinstance(array, arrays.BitsArray):
            bits = self.borrow(array.bits)
            if bits is array.bits:
                return array
            return None if bits is None else arrays.BitsArray(bits, array.dtype)
        if isinstance(array, dpnp.ndarray):
            return self._on_queue(array)
        if isinstance(array, dpnp.tensor.usm_ndarray):
            return self._on_queue(dpnp.asarray(array))
        kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, None)
        if kind == DLPACK_ONEAPI:
            if index != self._queue.sycl_device.get_device_id():
                return None
            with callers_stream(self, array):
                return self.borrow(arrays.from_dlpack(detached(array), self._queue))
        host = borrow_host(array) if self.stream.on_host else None
        return host if host is not None and host.dtype in arrays.TYPES else None

    def _on_queue(self, array: Array) -> Array | None:
        queue = array.sycl_queue
        if queue == self._queue:
            return array
        if (queue.sycl_device, queue.sycl_context) != (self._queue.sycl_device, self._queue.sycl_context):
            return None
        self.stream.join(queue)
        return arrays.on_queue(array, self._queue)

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: object) -> Array:
        size = math.prod(shape)
        if self.stream.on_host:
            return at_address(address, size, dtype, owner).reshape(shape)
        if not size:
            return self.empty(shape, dtype)
        return arrays.in_memory(
            arrays.memory_at(self._queue, address, size * dtype.itemsize, owner), 0, shape, dtype
        )

    view = staticmethod(arrays.view)
    address = staticmethod(arrays.address)
    strides = staticmethod(arrays.strides)

    def _memory(self, array: Array) -> Any:
        return arrays.memory_at(self._queue, arrays.address(array), array.size * array.dtype.itemsize, array)

    def upload(self, host: NDArray[Any], out: Array) -> None:
        if not host.size:
            return
        if self.stream.on_host:
            self.stream.wait()
            np.copyto(self.wrap(arrays.address(out), host.shape, out.dtype, out), host, casting="equiv")
            return
        staged, memory = _bytes_of(np.array(host, order="C")), self._memory(out)
        self.stream.submit(lambda events: self._queue.memcpy_async(memory, staged, staged.size, events))

    def download(self, array: Array) -> Callable[[], NDArray[Any]]:
        host = self.to_numpy(array)
        return lambda: host

    def tensor_table(self, rows: NDArray[Any], copies: Mapping[int, Fp8] | None = None) -> Table:
        assert not copies
        return make_table(self, rows, self.stream.shapes.span)

    def scratch_size(self, extent: Extent) -> int:
        users = linear, gated, attention_backward, add_norm_backward, cross_entropy, cosent
        return max(int(user.scratch_size(self.stream.shapes, extent)) for user in users)

    def attention_bits_size(self, extent: Extent) -> int:
        return 0

    def operations(self, scratch: Array | None = None) -> AbstractContextManager[Operations]:
        return nullcontext(SyclOperations(self.stream, scratch))

    def tallying(self, table: Any, gradients: Sequence[Array]) -> AbstractContextManager[object]:
        return nullcontext()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return self.stream.record(work)

    def compile_ahead(self, work: Callable[[], None]) -> bool:
        return False

    def warm_up(self, dtype: DType) -> None:
        pass

    def follow(self, earlier: Any) -> Any:
        return None  # all threads share dpnp's order manager

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        return nullcontext()

    def reload_kernels(self) -> None:
        """Read the kernels' source again at their next launch. Recorded work keeps the ones it has."""
        self.stream.forget_kernels()


def _check_real(array: Array) -> None:
    if not is_real(array.dtype.newbyteorder("=")):
        raise TypeError(f"array: got dtype {array.dtype}, expected real numbers")


def _bytes_of(host: NDArray[Any]) -> NDArray[np.uint8]:
    return host.reshape(-1).view(np.uint8)
