"""The fused layer and AdamW for JAX programs, on XLA's own buffers and stream."""

from ._adamw import adamw
from ._layer import init_params, transformer_layer

__all__ = ["adamw", "init_params", "transformer_layer"]
