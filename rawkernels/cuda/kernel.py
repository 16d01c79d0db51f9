"""A compiled kernel, loaded on one device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver

from .._dtypes import BFLOAT16, FLOAT16, FLOAT32
from .compiler import Variant, read_sources
from .errors import check
from .signature import Signature

#: What kernel source calls each type.
ELEMENTS = {FLOAT32: "f32", FLOAT16: "f16", BFLOAT16: "bf16"}
_ATTRIBUTE = driver.CUfunction_attribute


class Entry(NamedTuple):
    """One kernel of a source variant, with the shape of its blocks."""

    variant: Variant
    threads: int
    name: str = ""  # that of the source unless given
    shared: int = 0  # bytes of dynamic shared memory

    @property
    def function(self) -> str:
        return self.name or self.variant.source


class Module(NamedTuple):
    handle: Any
    text: str  # as it was when compiled: arguments must not be packed by a later edit of it


def source_text(variant: Variant) -> str:
    return "\n".join(read_sources(variant.source).values())


def vector_width(columns: int) -> int:
    """How many neighbouring values a thread can move at once in every row."""
    return min(columns & -columns, 8)


def load_module(text: str, cubin: bytes) -> Module:
    """It stays loaded, since queued work and graphs may run its code at any time."""
    status, handle = driver.cuModuleLoadData(cubin + b"\0")  # PTX is a C string
    check(status, "loading a module")
    return Module(handle, text)


class Kernel:
    """Launches go through the driver, since CuPy's cannot let a kernel start while the last one drains."""

    def __init__(
        self, entry: Entry, module: Module, early_start: bool, most_shared: int, shared_percent: int | None
    ) -> None:
        """The last two hold a newer card to the shared memory of the one whose kernels it runs."""
        self._name = entry.function
        self._function = self._call(driver.cuModuleGetFunction, module.handle, self._name.encode())
        static = self._call(
            driver.cuFuncGetAttribute, _ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function
        )
        if (shared := entry.shared + static) > most_shared:
            raise RuntimeError(f"{entry.variant} needs {shared:,} bytes of shared memory, of {most_shared:,}")
        if entry.shared and shared_percent is not None:
            self._set(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, shared_percent)
        if entry.shared:
            self._set(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, entry.shared)
        self._signature = Signature(self._name, module.text)
        config = self._config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ, config.gridDimZ = entry.threads, 1, 1, 1
        config.sharedMemBytes = entry.shared
        if early_start:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

    def _call(self, function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        check(status, f"loading {self._name}")
        return results[0] if results else None

    def _set(self, attribute: Any, value: int) -> None:
        self._call(driver.cuFuncSetAttribute, self._function, attribute, value)

    def launch(self, grid: tuple[int, int], arguments: Sequence[Any], stream: int) -> None:
        """The caller holds the device's lock."""
        config = self._config
        config.gridDimX, config.gridDimY = grid
        config.hStream = stream
        (status,) = driver.cuLaunchKernelEx(config, self._function, self._signature.pack(arguments), 0)
        if status:
            check(status, f"launching {self._name}")
