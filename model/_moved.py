"""The modules that pickles of the first release name, each with what a pickle may ask of it."""

import sys
from types import ModuleType
from typing import Any

from ._api.bert import Bert
from ._api.config import BertConfig
from ._api.encoder import Encoder, TransformerLayer
from ._api.profile import KernelTime, Profile, Tuning, profile, tune
from ._api.train_step import TrainStep
from ._core.layout import Slot
from ._core.parameters import Parameters
from ._inference.inference import embed, predict
from ._inference.predictions import Prediction
from ._layers.config import LayerConfig
from ._optim.optimizers import Adam, Lamb
from ._optim.schedule import Schedule
from ._optim.settings import Settings
from ._optim.state import ScaledParameters

_MOVED: dict[str, list[Any]] = {
    "_bert": [Bert],
    "_bert_config": [BertConfig],
    "_layer": [Encoder, TransformerLayer],
    "_layer_config": [LayerConfig],
    "_optimizer_settings": [Settings],
    "_optimizer_state": [ScaledParameters],
    "_optimizers": [Adam, Lamb],
    "_parameters": [Parameters, Slot],
    "_profile": [KernelTime, Profile, Tuning, profile, tune],
    "_schedule": [Schedule],
    "_train_step": [TrainStep],
    "_training.inference": [Prediction, embed, predict],
}

for name, members in _MOVED.items():
    module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
    vars(module).update({member.__name__: member for member in members})
