"""From settings to a job: the model, its tokenizer, the batches and the optimizer."""

import dataclasses
import json
import math
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rawkernels._backend import Backend
from rawkernels._cache import cache_root
from rawkernels._checks import as_compute_dtype
from rawkernels._dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from rawkernels._rounding import ceil_div

from .._api.bert import Bert
from .._api.config import BertConfig, config_from_json, dropout_fields
from .._core.messages import InputError, counted, explaining_memory, log
from .._data.batches import Batches, Dataset
from .._data.docstrings import docstring_file
from .._data.files import digest_files
from .._families._config import OPTIONAL
from .._hub.folder import model_folder, read_json
from .._hub.tokenizer import Tokenizer
from .._optim.optimizers import Adam, Lamb
from .._optim.schedule import Schedule
from .._tasks.datasets import Data, labelled_data, masked_data
from .._tasks.settings import DEFAULT_MODEL, SIZES, Settings
from .run_folder import has_first_tokens, recorded_settings

#: What `rawkernels train` does when it is given no data and no model: small enough for a laptop.
_FIRST_RUN = {"config": "tiny", "vocab_size": 2000, "max_length": 48, "lr": 1.5e-3}


@dataclass
class Job:
    settings: Settings  # with every default filled in
    bert: Bert
    optimizer: Adam | Lamb
    tokenizer: Tokenizer
    batches: Batches
    held_out: Dataset | None
    steps: int
    facts: dict[str, Any]  # about the data, for metrics.json
    identity: dict[str, Any]  # what a resumed run must share with its checkpoint

    def explaining_memory(self, ranks: int) -> AbstractContextManager[None]:
        sequences = counted(self._sequences(ranks), "sequence")
        advice = "raise --accumulate, which keeps the batch's size, or lower --batch-size or --max-length"
        return explaining_memory(f"{sequences} of up to {self.settings.max_length} tokens at once", advice)

    def reserve(self, ranks: int) -> None:
        """Allocate what the largest batch needs, so that no run fails halfway for lack of memory."""
        with self.explaining_memory(ranks):
            self.bert.train().reserve(**self.batches.data.room(self._sequences(ranks))._asdict())

    def save(self, folder: Path) -> None:
        """Write the model and its tokenizer, which cuts texts as they were cut in training."""
        limit = self.bert.config.max_length
        length = self.settings.max_length or limit
        if self.settings.task == "mlm" and self.settings.model:  # it can still read what it could before
            length = max(length, self.tokenizer.max_length(limit))
        self.bert.save_pretrained(folder)
        self.tokenizer.save(folder, length)

    def _sequences(self, ranks: int) -> int:
        return ceil_div(self.settings.batch_size, ranks * self.settings.accumulate)


def prepare(settings: Settings, backend: Backend) -> Job:
    """Read and check everything. Nothing but the cache is written."""
    started = time.perf_counter()
    settings = _with_sources(settings)
    dtype = as_compute_dtype(backend, settings.dtype or _default_dtype(backend))
    name = settings.model
    if name:  # its weights are fetched last, once everything else is known to be in order
        settings = dataclasses.replace(settings, model=model_folder(name, weights=False))
    config = _architecture(settings)
    if settings.tokenizer and Path(settings.tokenizer).is_file():
        raise InputError(f"--tokenizer: got the file {settings.tokenizer}, expected the folder that holds it")
    given = settings.tokenizer or settings.model
    first = has_first_tokens(settings)
    tokenizer = Tokenizer.load(model_folder(given, weights=False), first_rules=first) if given else None
    if tokenizer is None and config.is_roberta:
        raise InputError(f"a {config.model_type} model from scratch needs --tokenizer")
    if tokenizer and settings.tokenizer:
        tokenizer.name_class(with_types=config.type_vocab_size > 1)
    if not settings.model:
        config = _with_padding(config, tokenizer)
    if settings.max_length and settings.max_length > config.max_length:
        raise InputError(
            f"--max-length: got {settings.max_length}, but the model's limit is {config.max_length}"
        )
    length = tokenizer.max_length(config.max_length) if tokenizer and settings.model else config.max_length
    settings = _with_defaults(settings, max_length=length, lr=_default_lr(settings, config))

    reading = dataclasses.replace(settings.reading, first_rules=_has_first_rules(settings))
    with explaining_memory("the data", "use a part of it, or a lower --max-length"):
        data = (masked_data if settings.task == "mlm" else labelled_data)(
            settings, reading, config, tokenizer
        )
    data.facts["prepare_seconds"] = time.perf_counter() - started
    if name and settings.model:  # the hub's folder is named for its commit, which must not change now
        model_folder(name, revision=Path(settings.model).name)
    batches = Batches(data.train, settings.batch_size, settings.seed)
    epochs = settings.epochs or (math.inf if settings.max_steps else 1 if settings.task == "mlm" else 5)
    steps = int(min(epochs * batches.per_epoch, settings.max_steps or math.inf))
    with explaining_memory("the model and its optimizer", "choose a smaller --model or --config"):
        bert = _model(settings, config, data, backend, dtype)
        optimizer = _optimizer(settings, bert, steps)
    identity = settings.fixed() | {
        "--dtype": dtype.name,
        "DATA": {"sha256": data.digests[0], "rules": 1 if reading.first_rules else 2},
        "--eval": data.digests[1] and {"sha256": data.digests[1]},
        "--tokenizer": data.tokenizer.identity(),
        "--model": bert.source and {"sha256": digest_files(sorted(bert.source.glob("*.safetensors")))},
        "--config": _identity_of(config),
    }
    identity = json.loads(json.dumps(identity))  # as it will be read back
    return Job(settings, bert, optimizer, data.tokenizer, batches, data.held_out, steps, data.facts, identity)


def _identity_of(config: BertConfig) -> dict[str, Any]:
    """Without the fields that only other families have, which the first release did not record."""
    return {k: v for k, v in dataclasses.asdict(config).items() if k not in OPTIONAL or v is not None}


def _has_first_rules(settings: Settings) -> bool:
    """A stopped run keeps the rows that it began with, however its data would be read and split now."""
    recorded = recorded_settings(settings.out) if settings.resume and settings.out else None
    return (
        recorded is not None and isinstance(data := recorded.get("DATA"), dict) and data.get("rules", 1) == 1
    )


def _with_defaults(settings: Settings, **defaults: Any) -> Settings:
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return dataclasses.replace(settings, **unset)


def _with_sources(settings: Settings) -> Settings:
    """Decide where the data and the model come from."""
    settings = _with_defaults(settings, cache_dir=cache_root() / "data")
    if settings.data is None:
        log.info("No data was named, so this run learns from the docstrings of Python's standard library")
        settings = _with_defaults(settings, data=docstring_file(Path(settings.cache_dir or "")))
        if not (settings.model or settings.config):
            settings = settings if settings.max_steps else _with_defaults(settings, epochs=3)
            return _with_defaults(
                settings, **_FIRST_RUN | ({"vocab_size": None} if settings.tokenizer else {})
            )
    if isinstance(settings.data, str) and not Path(settings.data).exists():
        raise InputError(f"{settings.data} does not exist")
    if settings.model or settings.config:
        return settings
    if settings.task == "mlm":
        return _with_defaults(settings, config="base")
    return _with_defaults(settings, model=DEFAULT_MODEL)


def _default_dtype(backend: Backend) -> DType:
    if backend.name != "cuda":
        return FLOAT32
    return BFLOAT16 if BFLOAT16 in backend.dtypes else FLOAT16


def _default_lr(settings: Settings, config: BertConfig) -> float:
    """Narrow models take larger steps. At BERT-base's width these are the rates of BERT's paper."""
    narrowness = 768 / config.hidden_size
    fine_tuning = settings.model and settings.task == "classify"
    rate = min(5e-5 * narrowness**2, 5e-4) if fine_tuning else min(1e-4 * narrowness, 1e-3)
    return float(f"{rate * (10 if settings.optimizer == 'lamb' else 1):.2g}")


def _architecture(settings: Settings) -> BertConfig:
    name = str(settings.config)
    if settings.model:
        return BertConfig.from_pretrained(settings.model)
    if name in SIZES:
        layers, hidden = SIZES[name]
        return BertConfig(
            hidden_size=hidden,
            num_hidden_layers=layers,
            num_attention_heads=hidden // 64,
            intermediate_size=4 * hidden,
            max_position_embeddings=max(512, settings.max_length or 0),
        )
    if not Path(name).is_file():
        raise InputError(f"--config: got {name!r}, expected {', '.join(SIZES)} or the path of a config.json")
    return config_from_json(read_json(Path(name)), {}, from_scratch=True)


def _with_padding(config: BertConfig, tokenizer: Tokenizer | None) -> BertConfig:
    """The padding token's embedding never learns, so a new model must agree with its tokenizer on it."""
    if tokenizer is None:
        return dataclasses.replace(config, pad_token_id=0)  # as in those that we train
    pad = tokenizer.special_id("pad")
    if pad is None and config.is_roberta:
        raise InputError(f"--tokenizer: got one with no padding token, which {config.model_type} needs")
    return dataclasses.replace(config, vocab_size=tokenizer.size, pad_token_id=pad)


def _model(settings: Settings, config: BertConfig, data: Data, backend: Backend, dtype: DType) -> Bert:
    changes: dict[str, Any] = (
        {} if settings.dropout is None else dict.fromkeys(dropout_fields(config), settings.dropout)
    )
    common: dict[str, Any] = {"head": settings.task, "label_names": data.label_names, "seed": settings.seed}
    if not settings.model:
        config = dataclasses.replace(config, vocab_size=data.tokenizer.size, **changes)
        return Bert(config, backend=backend, dtype=dtype, **common)
    if data.tokenizer.size > config.vocab_size:
        raise InputError(
            f"the tokenizer has {data.tokenizer.size} tokens, but the model only {config.vocab_size}"
        )
    bert = Bert.from_pretrained(settings.model, backend=backend, dtype=dtype, **common, **changes)
    if bert.initialized:
        log.info(
            f"The model has no head for {'these labels' if bert.label_names else 'mlm'}, so it gets a new one"
        )
    return bert


def _optimizer(settings: Settings, bert: Bert, steps: int) -> Adam | Lamb:
    assert settings.lr
    vectors = [name for name, slot in bert.params.slots.items() if len(slot.shape) == 1]
    kind = Lamb if settings.optimizer == "lamb" else Adam
    return kind(
        bert.params,
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        groups=[{"params": vectors, "weight_decay": 0.0}],
        max_grad_norm=settings.max_grad_norm or None,
        skip_nonfinite=True,
        schedule=Schedule(round(settings.warmup * steps), steps, settings.decay),
    )
