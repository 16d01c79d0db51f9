"""Memory, streams and graphs for the CUDA back end. Work goes to CuPy's current stream."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from .._checks import as_allocation, as_choice, locate
from .._dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, as_dtype
from .._fp8 import Fp8
from .._host import DLPACK_CUDA, detached
from .._operations import Operations
from .._records import FEATURES, Array, Extent, Feature
from . import profile
from .attention import attention
from .common.download import Download
from .common.upload import Uploader
from .compiler import nvrtc_version
from .context import on_device
from .device import ADA, AMPERE, CaptureSpoiledError, Device
from .errors import explained, free_memory, is_out_of_memory
from .linear.product_kernels import candidates
from .operations import CudaOperations, scratch_size
from .optim.tally import Tally
from .optim.tensor_table import TensorTable
from .products import Product, Times
from .stream import Place, current_stream, external_stream, is_capturing
from .timeline import Launch


class _Recording:
    """A graph, captured at its first replay and again if the kernels have changed."""

    def __init__(self, gpu: Device, work: Callable[[], None]) -> None:
        self._gpu, self._work = gpu, work
        self._graph: Any = None
        self._generation = -1

    def __call__(self) -> None:
        gpu = self._gpu
        with gpu:
            # Profiles and the tuner must see each launch, and a graph cannot be launched into a capture.
            if gpu.timeline or gpu.tuning is not None or is_capturing(cupy.cuda.get_current_stream().ptr):
                self._work()
                return
            if self._generation != gpu.generation:
                try:
                    self._graph, self._generation = gpu.capture(self._work), gpu.generation
                except CaptureSpoiledError as error:
                    warnings.warn(f"{error}. This call runs without one.", stacklevel=2)
                    self._work()
                    return
            try:
                self._graph.launch()
            except runtime.CUDARuntimeError as error:
                raise explained(error, "launching a graph") from error


class CudaBackend:
    name = "cuda"

    def __init__(self, gpu: Device) -> None:
        self._gpu, self._index = gpu, gpu.properties.number
        self._uploader = Uploader()
        self.device, self.spec = gpu.properties.name, f"cuda:{self._index}"
        has_bfloat16 = gpu.properties.capability >= AMPERE  # cuBLASLt's limit
        self.dtypes: tuple[DType, ...] = (FLOAT32, FLOAT16, BFLOAT16)[: 2 + has_bfloat16]
        self.fp8_dtypes: tuple[DType, ...] = (FLOAT16, BFLOAT16) if gpu.properties.architecture >= ADA else ()
        self.features: frozenset[Feature] = FEATURES

    def __repr__(self) -> str:
        return f"<{self.spec} back end on {self.device}, with the sm_{self._gpu.properties.family} kernels>"

    def empty(self, shape: int | Sequence[int], dtype: object = "float32") -> Array:
        sizes, kind, size = as_allocation(shape, dtype)
        with self._gpu:
            try:
                return cupy.ndarray(sizes, kind)
            except (MemoryError, runtime.CUDARuntimeError) as error:  # the second without CuPy's pool
                if not is_out_of_memory(error):
                    raise
                raise MemoryError(f"Could not allocate {size:,} bytes on {free_memory()}") from None

    def zeros(self, shape: int | Sequence[int], dtype: object = "float32") -> Array:
        array = self.empty(shape, dtype)
        with self.operations() as ops:
            ops.zero(array)
        return array

    def asarray(self, array: object, dtype: object = None) -> Array:
        given, is_here = locate(self, "array", array)
        wanted = given.dtype if dtype is None else as_dtype(dtype)
        if is_here and wanted == given.dtype and given.flags.c_contiguous:
            return given
        out = self.empty(given.shape, wanted)
        if is_here:
            with self.operations() as ops:
                ops.copy(given, out)
        else:
            self.upload(given.astype(wanted, copy=False), out)
        return out

    def to_numpy(self, array: Array) -> NDArray[Any]:
        array = self.asarray(array)
        host = np.empty(array.shape, array.dtype)
        with on_device(self._index):  # without the lock, so that other threads can queue work meanwhile
            stream = cupy.cuda.get_current_stream()
            if host.size:
                runtime.memcpyAsync(
                    host.ctypes.data, array.data.ptr, host.nbytes, runtime.memcpyDeviceToHost, stream.ptr
                )
            stream.synchronize()
        return host

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def borrow(self, array: Any) -> Array | None:
        if isinstance(array, cupy.ndarray):
            return array if array.data.device_id == self._index or not array.size else None
        if not hasattr(array, "__dlpack_device__"):
            return None
        kind, index = array.__dlpack_device__()
        if kind not in DLPACK_CUDA or index != self._index:
            return None
        with self._gpu:
            return cupy.from_dlpack(detached(array))

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: object) -> Array:
        memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, owner, self._index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def view(self, array: Array, offset: int, shape: Sequence[int], dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype, array.data + offset if offset else array.data)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.strides)

    def upload(self, host: NDArray[Any], out: Array) -> None:
        if host.size != out.size or host.dtype != out.dtype:
            raise ValueError(f"host: got {host.size} of {host.dtype}, expected {out.size} of {out.dtype}")
        with CudaOperations(self._gpu, None) as block:
            self._uploader.upload(block, host, out.data.ptr)

    def download(self, array: Array) -> Callable[[], NDArray[Any]]:
        with self._gpu:
            return Download(array, self._index)

    def tensor_table(self, rows: NDArray[Any], copies: Mapping[int, Fp8] | None = None) -> TensorTable:
        return TensorTable(self, rows, copies or {})

    def scratch_size(self, extent: Extent) -> int:
        return scratch_size(self._gpu.properties, extent)

    def attention_bits_size(self, extent: Extent) -> int:
        return attention.bits_size(extent)

    def operations(self, scratch: Array | None = None) -> AbstractContextManager[Operations]:
        return CudaOperations(self._gpu, scratch)

    @contextmanager
    def tallying(self, table: TensorTable, gradients: Sequence[Array]) -> Iterator[None]:
        with self._gpu:
            self._gpu.tally = Tally(table, gradients)
            try:
                yield
            finally:
                self._gpu.tally = None

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return _Recording(self._gpu, work)

    def compile_ahead(self, work: Callable[[], None]) -> bool:
        return self._gpu.compile_ahead(work)

    def warm_up(self, dtype: DType) -> None:
        forward = Product("forward", 512, 768, 768, dtype.name, dtype.name, bias=True)
        plain = forward._replace(bias=False)
        with on_device(self._index):  # cuBLASLt loads its kernels when it is first asked for such a product
            for product in forward, plain, plain._replace(kind="grad_input"):
                self._gpu.cublas.algorithms(product)
            self._gpu.cublas.algorithms(plain._replace(kind="grad_weight", out_dtype="float32"))

    def follow(self, earlier: Any) -> Any:
        place = Place.current(self._index)
        if earlier is not None and earlier != place:
            with self._gpu:
                place.wait_for(earlier)
        return place

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        with self._gpu, current_stream(external_stream(self._index, stream)):
            yield

    # What follows is public, and only this back end has it.

    def describe(self) -> str:
        """The card and the libraries, for a bug report."""
        card, driver = self._gpu.properties, runtime.driverGetVersion()
        tf32 = ", TF32 allowed" * self._gpu.properties.allow_tf32
        return (
            f"sm_{card.capability} with {card.multiprocessors} multiprocessors, running the kernels for "
            f"sm_{card.architecture}; driver for CUDA {driver // 1000}.{driver % 1000 // 10}, "
            f"NVRTC {nvrtc_version()}, cuBLASLt {self._gpu.cublas.version}, CuPy {cupy.__version__}{tf32}"
        )

    def reload_kernels(self) -> None:
        """Read the kernels' source again at their next launch."""
        with self._gpu:
            self._gpu.forget_kernels()

    def time_kernels(self, work: Callable[[], object]) -> list[Launch]:
        """Call `work` three times, and list the last call's kernels with their times."""
        return profile.time_kernels(self._gpu, work)

    def limits(self) -> profile.Limits:
        """The rates of a large product and a large copy on this card, measured now."""
        return profile.measure_limits(self, self._gpu)

    def tune(self, work: Callable[[], object]) -> Times:
        """Call `work`, and store the fastest kernel for each of its products.

        Returns the microseconds of every candidate, by product and kernel.
        """
        times: Times = {}
        with self._gpu.observed(tuning=times):
            work()
        return times

    def product_kernels(self) -> dict[str, str]:
        """The stored kernel of each product that was tuned or pinned."""
        return dict(self._gpu.choices.kernels)

    def pin_product(self, product: str, kernel: str | None) -> None:
        """Store a product's kernel, both named as `tune` names them. None returns it to the fixed rule."""
        parsed = Product.parse(product)
        with self._gpu:
            if kernel is not None:
                as_choice("kernel", kernel, candidates(self._gpu, parsed))
            self._gpu.choose(str(parsed), kernel)
