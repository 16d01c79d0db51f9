"""Layers, models and optimizers on any back end."""

from ._layer import Encoder, TransformerLayer
from ._layer_config import LayerConfig

__all__ = ["Encoder", "LayerConfig", "TransformerLayer"]
