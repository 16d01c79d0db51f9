"""What a layer, a stack and a BERT share: weights, a mode, a seed, and how they are copied."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import as_compute_dtype, as_flag, as_integer
from rawkernels._records import Array
from rawkernels._select import get_backend

from .guards import Turns, fixed
from .parameters import Parameters


@fixed("backend", "dtype", "params")
class Model(ABC):
    """Dropout is a function of `seed` and `passes`, the number of passes with dropout so far."""

    params: Parameters
    _turns: Turns
    _CONNECTED: tuple[str, ...]  # the attributes that `_connect` sets

    def __init__(self, backend: str | Backend | None, dtype: object, seed: int) -> None:
        self.backend = get_backend(backend)
        self.dtype = as_compute_dtype(self.backend, dtype)
        self.seed, self.passes, self.training = as_integer("seed", seed, 0), 0, True

    @abstractmethod
    def _connect(self) -> None:
        """Make an empty workspace, and all else that holds addresses, for `params`."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._CONNECTED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    @property
    def grads(self) -> Mapping[str, Array]:
        """The gradients by name, as views that `backward` overwrites. They are float32 in a 16-bit model."""
        return self.params.grads

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the master weights, as NumPy arrays."""
        return self.params.state_dict()

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> None:
        """Set the weights from floating-point arrays of any library. On an error none has changed."""
        self.params.load_state_dict(state, strict)

    def train(self, mode: bool = True) -> Self:
        """Turn dropout on."""
        self.training = as_flag("mode", mode)
        return self

    def eval(self) -> Self:
        """Turn dropout off. A layer then keeps nothing for backward."""
        return self.train(False)
