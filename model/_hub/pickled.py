"""Weights that are only a pytorch_model.bin. PyTorch's restricted unpickler reads them, and runs no code."""

from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

_TYPES = {"torch.float16": "F16", "torch.bfloat16": "BF16", "torch.float32": "F32", "torch.float64": "F64"}


class _Header(NamedTuple):
    tensor: Any

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def get_dtype(self) -> str:
        return _TYPES.get(str(self.tensor.dtype), str(self.tensor.dtype))


class PickledWeights:
    """As much of an open safetensors file as we use."""

    def __init__(self, path: Path) -> None:
        try:
            import torch
        except ImportError:
            raise FileNotFoundError(
                f"{path.parent}: found no model.safetensors, and reading {path.name} needs PyTorch;"
                ' run `pip install ".[torch]"` in the project folder'
            ) from None
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # its own message advises running the file's code
            raise ValueError(
                f"{path}: got a damaged file or one that holds code ({type(error).__name__}),"
                " expected tensors alone"
            ) from None
        if not isinstance(contents, dict):
            raise ValueError(f"{path}: got a {type(contents).__name__}, expected tensors by name")
        self._tensors = {
            name: value.detach()
            for name, value in contents.items()
            if isinstance(name, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
        }

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> _Header:
        return _Header(self._tensors[name])

    def get_tensor(self, name: str) -> NDArray[Any]:
        tensor = self._tensors[name].contiguous()  # NumPy has no bfloat16 for PyTorch to give
        array: NDArray[Any] = (tensor.float() if _Header(tensor).get_dtype() == "BF16" else tensor).numpy()
        return array
