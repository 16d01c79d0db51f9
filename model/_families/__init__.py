"""One short file for each `model_type`, found by that name. Files that start with _ are what they share."""

import functools
import importlib
import pkgutil

from rawkernels._checks import as_choice

from ._family import Family

MODEL_TYPES = tuple(
    module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"
)


def family_of(model_type: object) -> Family:
    return _load(as_choice("model_type", model_type, MODEL_TYPES))


@functools.cache
def _load(model_type: str) -> Family:
    family: Family = importlib.import_module(f".{model_type.replace('-', '_')}", __package__).FAMILY
    return family
