"""The modules that pickles of the first release name, and where their classes are now."""

import importlib
import sys

_MOVED = {
    "_bert": "_api.bert",
    "_bert_config": "_api.config",
    "_layer": "_api.encoder",
    "_layer_config": "_layers.config",
    "_optimizer_settings": "_optim.settings",
    "_optimizer_state": "_optim.state",
    "_optimizers": "_optim.optimizers",
    "_parameters": "_core.parameters",
    "_profile": "_api.profile",
    "_schedule": "_optim.schedule",
    "_train_step": "_api.train_step",
    "_training.inference": "_inference.inference",
}

for old, new in _MOVED.items():
    sys.modules[f"{__package__}.{old}"] = importlib.import_module(f".{new}", __package__)
