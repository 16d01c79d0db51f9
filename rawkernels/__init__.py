"""Fused kernels for BERT-family encoders, shipped as source. Models live in `rawkernels.model`."""

from ._adam import multi_tensor_adam
from ._backend import Backend, BackendUnavailableError
from ._select import get_backend

__version__ = "0.1.0"

__all__ = ["Backend", "BackendUnavailableError", "__version__", "get_backend", "multi_tensor_adam"]
