"""From settings to a job: the model, its tokenizer, the batches and the optimizer."""

import dataclasses
import json
import math
import threading
import time
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rawkernels._backend import Backend
from rawkernels._checks import as_choice, as_compute_dtype, as_integer
from rawkernels._dtypes import DType
from rawkernels._rounding import ceil_div
from rawkernels._threads import Pool

from .._api.bert import Bert
from .._api.config import BertConfig, config_from_json, dropout_fields
from .._api.heads import HEADS
from .._core.messages import InputError, counted, explaining_memory, log
from .._data.batches import Batches
from .._data.files import digest_files
from .._families import family_of
from .._families._config import OPTIONAL
from .._hub.folder import PICKLED, model_folder, read_json
from .._hub.sentence import TextSettings
from .._hub.tokenizer import Tokenizer
from .._layers.fp8 import check_fp8_products
from .._network.readouts import LastToken
from .._optim.optimizers import Adam, Lamb
from .._optim.schedule import Schedule
from .._tasks import TASK_NAMES, task_named
from .._tasks._evaluator import LEAST_TOKENS, Evaluator, Share
from .._tasks._labels import trained_for
from .._tasks._settings import SIZES, TASK_OPTIONS, Settings, flag
from .._tasks._task import Evaluation, Request, Task
from .defaults import default_dtype, default_lr, with_defaults, with_sources
from .run_folder import has_first_tokens, recorded_settings
from .team import Team
from .tensorboard import summary_writer

_MOST_JUDGED = 1 << 14  # tokens at once, beyond which launches cost little


@dataclass
class Job:
    settings: Settings  # with every default filled in
    bert: Bert
    optimizer: Adam | Lamb
    task: Task
    batches: Batches
    held_out: Evaluation | None
    steps: int
    facts: dict[str, Any]  # about the data, for metrics.json
    identity: dict[str, Any]  # what a resumed run must share with its checkpoint
    _tokens_to_judge: int = 0  # at once

    def explaining_memory(self, ranks: int) -> AbstractContextManager[None]:
        sequences = counted(self._sequences(ranks), "sequence")
        advice = "raise --accumulate, which keeps the batch's size, or lower --batch-size or --max-length"
        return explaining_memory(f"{sequences} of up to {self.settings.max_length} tokens at once", advice)

    def reserve(self, ranks: int) -> None:
        """Allocate what the largest batch needs, so that no run fails halfway for lack of memory."""
        room = self.batches.data.room(self._sequences(ranks))
        with self.explaining_memory(ranks):
            self.bert.train().reserve(**room._asdict())
        self._tokens_to_judge = room.tokens
        while 2 * self._tokens_to_judge <= _MOST_JUDGED and self._can_judge(2 * self._tokens_to_judge):
            self._tokens_to_judge *= 2

    def _can_judge(self, tokens: int) -> bool:
        """Whether the workspace holds so many. A token takes far less of it without backward."""
        runner, longest = self.bert._runner, min(self.settings.max_length or tokens, tokens)
        sequences = ceil_div(tokens, LEAST_TOKENS)
        rows = tokens if self.bert._network.architecture.head.readout.per_token else sequences
        return runner.size_for("outputs", tokens, sequences, longest, rows) <= runner.workspace.size

    def share(self, team: Team) -> Share:
        return Share(self.settings.accumulate, team.rank, team.size, team.gather)

    def evaluator(self, share: Share) -> Evaluator:
        return Evaluator(self.bert, self.settings.batch_size, share, self._tokens_to_judge)

    def _sequences(self, ranks: int) -> int:
        return ceil_div(self.settings.batch_size, ranks * self.settings.accumulate)


def prepare(settings: Settings, backend: Backend) -> Job:
    """Read and check everything. Nothing but the cache is written."""
    ended = threading.Event()
    with Pool(2, "rawkernels-prepare") as beside:
        try:
            return _prepare(settings, backend, beside, ended)
        finally:
            ended.set()  # or an error or Ctrl-C would wait for gigabytes of weights to be hashed


def _prepare(settings: Settings, backend: Backend, beside: Executor, ended: threading.Event) -> Job:
    """`beside` takes work that does not hold Python's lock."""
    started = time.perf_counter()
    kind, settings = task_named(settings.task), with_sources(settings)
    _check_options(settings, kind)
    dtype = as_compute_dtype(backend, settings.dtype or default_dtype(backend))
    if settings.fp8:
        check_fp8_products(backend, dtype)
    beside.submit(backend.warm_up, dtype)  # a failure would come again at the first product
    name = settings.model
    if name:  # its weights are fetched last, once everything else is known to be in order
        settings = dataclasses.replace(settings, model=model_folder(name, weights=False))
    config = _architecture(settings)
    is_local = bool(name) and Path(str(name)).expanduser().is_dir()
    weights = beside.submit(_digest_weights, Path(str(settings.model)), ended) if is_local else None
    if settings.freeze_layers is not None:
        as_integer("--freeze-layers", settings.freeze_layers, 0, config.num_hidden_layers)
    if settings.tokenizer and Path(settings.tokenizer).is_file():
        raise InputError(f"--tokenizer: got the file {settings.tokenizer}, expected the folder that holds it")
    given = settings.tokenizer or settings.model
    first = has_first_tokens(settings)
    text = kind.text_settings(Path(settings.model)) if settings.model else TextSettings()
    tokenizer = (
        Tokenizer.load(model_folder(given, weights=False), text.tokenizer_settings, first) if given else None
    )
    if tokenizer and text.lower_case:
        tokenizer.lower_case()
    if tokenizer is None and config.is_roberta:
        raise InputError(f"a {config.model_type} model from scratch needs --tokenizer")
    if tokenizer and settings.tokenizer:
        tokenizer.name_class(with_types=config.type_vocab_size > 1)
    if not settings.model:
        config = _with_padding(config, tokenizer)
    longer = family_of(config.model_type).lengthened(config, settings.max_length or text.max_length)
    config = dataclasses.replace(config, **longer)
    if settings.max_length and settings.max_length > config.max_length:
        raise InputError(
            f"--max-length: got {settings.max_length}, but the model's limit is {config.max_length}"
        )
    length = tokenizer.max_length(config.max_length) if tokenizer and settings.model else config.max_length
    length = min(text.max_length or length, config.max_length)
    if kind.pretrains:  # whose sequences are all this long
        length = min(length, family_of(config.model_type).pretraining_length or length)
    settings = with_defaults(settings, max_length=length, lr=default_lr(settings, config))

    reading = dataclasses.replace(settings.reading, first_rules=_has_first_rules(settings))
    with explaining_memory("the data", "use a part of it, or a lower --max-length"):
        task, data = kind.prepare(Request(settings, reading, config, tokenizer))
    data.facts["prepare_seconds"] = time.perf_counter() - started
    if settings.keep_best is not None:
        as_choice("--keep-best", settings.keep_best, ("loss", *task.metrics))
    for option in "keep_best", "patience":
        if getattr(settings, option) and not data.held_out:
            raise InputError(f"{flag(option)}: expected data to evaluate on; see --eval and --held-out")
    if name and not is_local:  # the hub's folder is named for its commit, which must not change now
        fetched = model_folder(name, revision=Path(str(settings.model)).name)
        weights = beside.submit(_digest_weights, fetched, ended)
    batches = task.batches(data.train, settings.batch_size, settings.seed)
    epochs = settings.epochs or (math.inf if settings.max_steps else 1 if kind.pretrains else 5)
    steps = batches.steps(epochs, settings.max_steps or math.inf)
    with explaining_memory("the model and its optimizer", "choose a smaller --model or --config"):
        bert = _model(settings, config, task, backend, dtype)
        task.start(bert, data, settings)
        optimizer = _optimizer(settings, bert, steps)
    identity = settings.fixed() | {
        "--dtype": dtype.name,
        "DATA": {"sha256": data.digests[0], "rules": 1 if reading.first_rules else 2},
        "--eval": data.digests[1] and {"sha256": data.digests[1]},
        "--tokenizer": task.tokens.tokenizer.identity(),
        "--model": weights and {"sha256": weights.result()},
        "--config": _identity_of(config),
    }
    identity = json.loads(json.dumps(identity))  # as it will be read back
    return Job(settings, bert, optimizer, task, batches, data.held_out, steps, data.facts, identity)


def _check_options(settings: Settings, kind: type[Task]) -> None:
    for name in TASK_OPTIONS:
        if name not in kind.options and getattr(settings, name) is not getattr(Settings, name):
            others = " or ".join(each for each in TASK_NAMES if name in task_named(each).options)
            raise InputError(f"{flag(name)}: got one with --task {settings.task}, expected --task {others}")
    if settings.tensorboard:
        summary_writer()


def _digest_weights(folder: Path, stop: threading.Event) -> str:
    return digest_files(sorted(folder.glob("*.safetensors")) or [folder / PICKLED], stop)


def _identity_of(config: BertConfig) -> dict[str, Any]:
    """Without the fields that only other families have, which the first release did not record."""
    fields = {k: v for k, v in dataclasses.asdict(config).items() if k != "fp8"}  # that is --fp8
    return {k: v for k, v in fields.items() if k not in OPTIONAL or v is not None}


def _has_first_rules(settings: Settings) -> bool:
    """A stopped run keeps the rows that it began with, however its data would be read and split now."""
    recorded = recorded_settings(settings.out) if settings.resume and settings.out else None
    return (
        recorded is not None and isinstance(data := recorded.get("DATA"), dict) and data.get("rules", 1) == 1
    )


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
    if pad != (fixed := family_of(config.model_type).constants.get("pad_token_id", pad)):
        raise InputError(f"--tokenizer: got the padding id {pad}, expected {fixed} for {config.model_type}")
    return dataclasses.replace(config, vocab_size=tokenizer.size, pad_token_id=pad)


def _needs_padding_id(folder: Path, config: BertConfig, task: Task) -> bool:
    """Transformers runs a classifier of the last token on a batch only if its config names the padding."""
    is_new = HEADS[task.head].kind == "sequence" and HEADS[trained_for(folder)].kind != "sequence"
    return (
        is_new
        and config.pad_token_id is None
        and isinstance(family_of(config.model_type).readout(config), LastToken)
    )


def _model(settings: Settings, config: BertConfig, task: Task, backend: Backend, dtype: DType) -> Bert:
    changes: dict[str, Any] = (
        {} if settings.dropout is None else dict.fromkeys(dropout_fields(config), settings.dropout)
    )
    changes["fp8"] = settings.fp8
    common: dict[str, Any] = {"head": task.head, "label_names": task.labels or None, "seed": settings.seed}
    tokens = task.tokens.tokenizer.size
    if not settings.model:
        config = dataclasses.replace(config, vocab_size=tokens, **changes)
        bert = Bert(config, backend=backend, dtype=dtype, **common)
    elif tokens > config.vocab_size:
        raise InputError(f"the tokenizer has {tokens} tokens, but the model only {config.vocab_size}")
    else:
        stored = BertConfig.from_pretrained(settings.model)
        changes |= family_of(config.model_type).lengthened(stored, config.max_position_embeddings)
        if _needs_padding_id(Path(settings.model), config, task):
            changes["pad_token_id"] = task.tokens.tokenizer.special_id("pad")
        bert = Bert.from_pretrained(settings.model, backend=backend, dtype=dtype, **common, **changes)
    if settings.freeze_layers is not None:
        _freeze(bert, settings.freeze_layers)
    return bert


def _freeze(bert: Bert, layers: int) -> None:
    bert.freeze("embeddings", *(f"layers.{depth}" for depth in range(layers)))
    if len(bert.frozen) == len(bert.params):
        raise InputError(
            f"--freeze-layers: got {layers}, expected fewer, since this model's head has no weights"
        )
    if bert.source is None:
        log.warning("--freeze-layers keeps random weights, since this run starts from scratch; see --model")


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
