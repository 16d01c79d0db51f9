"""Layers, models and optimizers on any back end."""

from ._bert import Bert
from ._bert_config import BertConfig
from ._layer import Encoder, TransformerLayer
from ._layer_config import LayerConfig
from ._optimizers import Adam, Lamb
from ._profile import profile, tune
from ._schedule import Schedule
from ._train_step import TrainStep
from ._training.inference import embed, predict
from ._training.train import train

__all__ = [
    "Adam",
    "Bert",
    "BertConfig",
    "Encoder",
    "Lamb",
    "LayerConfig",
    "Schedule",
    "TrainStep",
    "TransformerLayer",
    "embed",
    "predict",
    "profile",
    "train",
    "tune",
]
