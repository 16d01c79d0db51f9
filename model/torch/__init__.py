"""The fused layer and optimizers for PyTorch programs, and `patch` for Transformers models."""

from ._deepspeed import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from ._fused_adam import FusedAdam
from ._fused_lamb import FusedLamb
from ._patch import patch, unpatch

__all__ = [
    "DeepSpeedTransformerConfig",
    "DeepSpeedTransformerLayer",
    "FusedAdam",
    "FusedLamb",
    "patch",
    "unpatch",
]
