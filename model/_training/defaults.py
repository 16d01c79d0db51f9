"""What a run takes for the settings that were left out."""

import dataclasses
from pathlib import Path
from typing import Any

from rawkernels._backend import Backend
from rawkernels._cache import cache_root
from rawkernels._dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

from .._api.config import BertConfig
from .._core.messages import InputError, log
from .._data.docstrings import docstring_file
from .._families import family_of
from .._tasks import task_named
from .._tasks._settings import DEFAULT_MODEL, Settings

#: What `rawkernels train` does when it is given no data and no model: small enough for a laptop.
_FIRST_RUN = {"config": "tiny", "vocab_size": 2000, "max_length": 48, "lr": 1.5e-3}


def with_defaults(settings: Settings, **defaults: Any) -> Settings:
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return dataclasses.replace(settings, **unset)


def with_sources(settings: Settings) -> Settings:
    """Decide where the data and the model come from."""
    settings = with_defaults(settings, cache_dir=cache_root() / "data")
    if settings.data is None:
        if settings.task not in ("classify", "mlm"):
            raise InputError(
                f"--task {settings.task}: expected DATA; the example without any has only labels"
            )
        log.info("No data was named, so this run learns from the docstrings of Python's standard library")
        settings = with_defaults(settings, data=docstring_file(Path(settings.cache_dir or "")))
        if not (settings.model or settings.config):
            settings = settings if settings.max_steps else with_defaults(settings, epochs=3)
            return with_defaults(
                settings, **_FIRST_RUN | ({"vocab_size": None} if settings.tokenizer else {})
            )
    if isinstance(settings.data, str) and not Path(settings.data).exists():
        raise InputError(f"{settings.data} does not exist")
    if settings.model or settings.config:
        return settings
    if task_named(settings.task).pretrains:
        return with_defaults(settings, config="base")
    return with_defaults(settings, model=DEFAULT_MODEL)


def default_dtype(backend: Backend) -> DType:
    if backend.name != "cuda":
        return FLOAT32
    return BFLOAT16 if BFLOAT16 in backend.dtypes else FLOAT16


def default_lr(settings: Settings, config: BertConfig) -> float:
    """Narrow models take larger steps. At BERT-base's width these are the rates of BERT's paper."""
    narrowness = 768 / config.hidden_size
    fine_tuning = settings.model and not task_named(settings.task).pretrains
    rate = (
        family_of(config.model_type).fine_tuning_rate(config) if fine_tuning else min(1e-4 * narrowness, 1e-3)
    )
    return float(f"{rate * (10 if settings.optimizer == 'lamb' else 1):.2g}")
