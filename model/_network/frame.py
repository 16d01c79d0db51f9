"""What the parts of a pass share: the inputs of its one upload, its buffers and the weights."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._dtypes import DType
from rawkernels._records import Array, Dropout
from rawkernels._rounding import round_up

from .._core.parameters import Parameters
from .._layers.context import Tokens
from .._layers.weights import Tensors

INT32 = np.dtype(np.int32)

#: The inputs by name, on the host. They start as zeros.
HostInputs: TypeAlias = Mapping[str, NDArray[Any]]


class Input(NamedTuple):
    """An array that the host writes for each batch."""

    name: str
    shape: tuple[int, ...]
    dtype: DType = INT32


class Upload:
    """Inputs side by side in one array of `size` bytes."""

    def __init__(self, inputs: Iterable[Input]) -> None:
        self._places: list[tuple[Input, int]] = []
        self.size = 0
        for each in inputs:
            self._places.append((each, self.size))
            self.size += round_up(math.prod(each.shape) * each.dtype.itemsize, 16)

    def on_host(self) -> tuple[NDArray[np.uint8], HostInputs]:
        memory = np.zeros(self.size, np.uint8)
        return memory, {
            name: np.ndarray(shape, dtype, memory, offset) for (name, shape, dtype), offset in self._places
        }

    def on_device(self, backend: Backend, memory: Array) -> dict[str, Array]:
        return {
            name: backend.view(memory, offset, shape, dtype) for (name, shape, dtype), offset in self._places
        }


class Frame(NamedTuple):
    params: Parameters
    tensors: Tensors
    buffers: Mapping[str, Array]  # the inputs too
    tokens: Tokens
    first_site: int  # of dropout, after those of the layers

    def dropout(self, probability: float, site: int) -> Dropout | None:
        return self.tokens.dropout(probability, self.first_site + site)
