"""Layers, models and optimizers on any back end."""

from . import _moved as _moved
from ._api.bert import Bert
from ._api.config import BertConfig
from ._api.encoder import Encoder, TransformerLayer
from ._api.profile import profile, tune
from ._api.train_step import TrainStep
from ._inference.inference import embed, evaluate, predict
from ._inference.pipeline import Pipeline
from ._layers.config import LayerConfig
from ._optim.optimizers import Adam, Lamb
from ._optim.schedule import Schedule
from ._training.train import train

__all__ = [
    "Adam",
    "Bert",
    "BertConfig",
    "Encoder",
    "Lamb",
    "LayerConfig",
    "Pipeline",
    "Schedule",
    "TrainStep",
    "TransformerLayer",
    "embed",
    "evaluate",
    "predict",
    "profile",
    "train",
    "tune",
]
