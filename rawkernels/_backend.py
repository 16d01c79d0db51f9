"""What a back end provides beside its kernels: memory, ordering and replay."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from ._dtypes import DType
from ._fp8 import Fp8
from ._operations import Operations
from ._records import Array, Extent, Feature


class BackendUnavailableError(RuntimeError):
    """A back end cannot run here. The message says what is missing."""


def require_features(backend: "Backend", needed: frozenset[Feature]) -> None:
    if missing := ", ".join(sorted(needed - backend.features)):
        raise BackendUnavailableError(
            f"backend: {backend.spec} has no kernels for what this model needs ({missing}); choose another"
        )


@runtime_checkable
class Backend(Protocol):
    """One device and the kernels that run on it. `rawkernels.get_backend` makes them.

    `name`, `device`, `dtypes`, `empty`, `zeros`, `asarray`, `to_numpy` and `synchronize` are public.
    The other members are the seam between the model layer and the kernels, and may change.
    Work is queued in call order on the caller's current stream.
    """

    name: str  # "cuda", "sycl" or "numpy"
    device: str  # in words, such as "NVIDIA H100 80GB HBM3"
    spec: str  # what `get_backend` takes to return this back end, such as "cuda:0"
    dtypes: tuple[DType, ...]  # the floating-point types it computes in
    fp8_dtypes: tuple[DType, ...]  # those of them that an `Fp8` may have
    features: frozenset[Feature]  # a model that needs another is refused when it is made

    def empty(self, shape: int | Sequence[int], dtype: object = "float32") -> Array:
        """A new contiguous array, aligned for any kernel. Raises MemoryError with the size asked for."""

    def zeros(self, shape: int | Sequence[int], dtype: object = "float32") -> Array: ...

    def asarray(self, array: object, dtype: object = None) -> Array:
        """`array` (NumPy, CuPy, dpnp, DLPack or nested lists) as a contiguous array on this device.

        It is not copied if it is one already. Host data is uploaded; another device's raises.
        """

    def to_numpy(self, array: Array) -> NDArray[Any]:
        """A copy on the host, once the work that writes `array` is done."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def borrow(self, array: object) -> Array | None:
        """`array` as this back end's array on the same memory, with its strides; None if it is elsewhere."""

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: object) -> Array:
        """The contiguous array at a device address, which `owner` keeps alive. Nothing is checked."""

    def view(self, array: Array, offset: int, shape: Sequence[int], dtype: DType) -> Array:
        """The contiguous array that starts `offset` bytes into the contiguous `array`."""

    def address(self, array: Array) -> int:
        """Where the first element is."""

    def strides(self, array: Array) -> tuple[int, ...]:
        """In bytes."""

    def upload(self, host: NDArray[Any], out: Array) -> None:
        """Queue a copy into the contiguous `out`, of equal size and dtype. `host` is free on return."""

    def download(self, array: Array) -> Callable[[], NDArray[Any]]:
        """Queue a copy of the contiguous `array` to the host. The function waits for it and gives it."""

    def tensor_table(self, rows: NDArray[Any], copies: Mapping[int, Fp8] | None = None) -> Any:
        """The device's form of an array of `TENSOR_ROW`. The caller keeps the tensors alive.

        With `fp8_dtypes`, some rows may have `copies`, of which every update writes both forms. Their sizes
        are multiples of 16, their tensors aligned to 16 bytes, and their `values` the rows' rounded weights.
        """

    def scratch_size(self, extent: Extent) -> int:
        """Bytes that a block needs for one layer's forward or backward pass, or anything smaller."""

    def attention_bits_size(self, extent: Extent) -> int:
        """Bytes in which attention would keep its dropout bits; 0 if it always draws them again."""

    def operations(self, scratch: Array | None = None) -> AbstractContextManager[Operations]:
        """Open a block of operations that may overwrite the byte array `scratch`.

        Parameter gradients and losses may be computed beside the other work, so they are complete only
        when the block ends. Until then the inputs of `linear_grad_weight` must not be overwritten, and
        no other operation may touch such a result of the block. `copy`, `zero`, `take_rows`,
        `add_norm`, `prepare_mask` and the updates need no scratch.
        """

    def tallying(self, table: Any, gradients: Sequence[Array]) -> AbstractContextManager[object]:
        """Blocks in which `check_gradients(table)` may get some squares from the products that made them.

        The caller promises that one `linear_grad_weight` is all that writes each of `gradients` there.
        """

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats `work` on the same memory: a graph where the device has them.

        Recording does not run the kernels. `work` only opens blocks of operations: it must not
        allocate, upload or wait, and the caller keeps its arrays alive.
        """

    def compile_ahead(self, work: Callable[[], None]) -> bool:
        """Start to compile, side by side, the kernels of what `record` could take. Nothing runs.

        Returns whether any kernel is being compiled now. Only a device that compiles for long need do it.
        """

    def warm_up(self, dtype: DType) -> None:
        """Load the libraries that products in this type need. Any thread may call it, beside other work."""

    def follow(self, earlier: Any) -> Any:
        """The current stream, whose next work now runs after all that is queued on `earlier`.

        `earlier` is None or what another call returned. The host does not wait.
        """

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        """Queue work on a framework's stream, given by its raw handle. Ignored without streams."""
