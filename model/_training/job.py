"""From settings to a job: the model, its tokenizer, the batches and the optimizer."""

import dataclasses
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rawkernels._backend import Backend
from rawkernels._cache import cache_root
from rawkernels._checks import as_compute_dtype
from rawkernels._dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

from .._bert import Bert
from .._bert_config import BertConfig, config_from_json, stored_labels
from .._hub import CONFIG, model_folder, read_json
from .._optimizers import Adam, Lamb
from .._schedule import Schedule
from .batches import SPLIT, Batches, Dataset, LabelledTexts, MaskedText
from .corpus import Corpus
from .docstrings import docstring_file
from .files import digest_files
from .labelled import read_labelled
from .messages import InputError, counted, log
from .settings import DEFAULT_MODEL, SIZES, Settings
from .tables import Example
from .token_cache import cached_tokenizer, cached_tokens
from .tokenizer import Tokenizer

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


@dataclass
class _Data:
    tokenizer: Tokenizer
    train: Dataset
    held_out: Dataset | None
    digests: tuple[str, str | None]
    facts: dict[str, Any]
    label_names: list[str] | None = None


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
    tokenizer = Tokenizer.load(model_folder(given, weights=False)) if given else None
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

    data = (_masked if settings.task == "mlm" else _labelled)(settings, config, tokenizer)
    data.facts["prepare_seconds"] = time.perf_counter() - started
    if name:
        settings = dataclasses.replace(settings, model=model_folder(name))
    bert = _model(settings, config, data, backend, dtype)
    batches = Batches(data.train, settings.batch_size, settings.seed)
    epochs = settings.epochs or (math.inf if settings.max_steps else 1 if settings.task == "mlm" else 5)
    steps = int(min(epochs * batches.per_epoch, settings.max_steps or math.inf))
    identity = settings.fixed() | {
        "--dtype": dtype.name,
        "DATA": {"sha256": data.digests[0]},
        "--eval": data.digests[1] and {"sha256": data.digests[1]},
        "--tokenizer": {"sha256": data.tokenizer.digest},
        "--model": bert.source and {"sha256": digest_files(sorted(bert.source.glob("*.safetensors")))},
        "--config": dataclasses.asdict(config),
    }
    optimizer = _optimizer(settings, bert, steps)
    identity = json.loads(json.dumps(identity))  # as it will be read back
    return Job(settings, bert, optimizer, data.tokenizer, batches, data.held_out, steps, data.facts, identity)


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
    if not Path(settings.data or "").exists():
        raise InputError(f"{settings.data} does not exist")
    if settings.model or settings.config:
        return settings
    if settings.task == "mlm":
        return _with_defaults(settings, config="base")
    if Path(settings.data or "").is_dir():
        raise InputError(f"{settings.data} is a folder; name one labelled file, or pass --task mlm")
    return _with_defaults(settings, model=DEFAULT_MODEL)


def _default_dtype(backend: Backend) -> DType:
    if backend.name != "cuda":
        return FLOAT32
    import cupy

    device = cupy.cuda.Device(int(backend.spec.partition(":")[2]))
    return BFLOAT16 if int(device.compute_capability) >= 80 else FLOAT16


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
    return config_from_json(read_json(Path(name)), {})


def _with_padding(config: BertConfig, tokenizer: Tokenizer | None) -> BertConfig:
    """The padding token's embedding never learns, so a new model must agree with its tokenizer on it."""
    if tokenizer is None:
        return dataclasses.replace(config, pad_token_id=0)  # as in those that we train
    pad = tokenizer.special_id("pad")
    if pad is None and config.is_roberta:
        raise InputError(f"--tokenizer: got one with no padding token, which {config.model_type} needs")
    return dataclasses.replace(config, vocab_size=tokenizer.size, pad_token_id=pad)


def _labelled(settings: Settings, config: BertConfig, tokenizer: Tokenizer | None) -> _Data:
    assert settings.data and settings.max_length
    length = settings.max_length
    train, held_out, names = read_labelled(settings.data, settings)
    if tokenizer is None:
        texts = [f"{example.text} {example.pair or ''}" for example in train]
        tokenizer = Tokenizer.train(lambda: texts, settings.vocab_size or config.vocab_size)
    if settings.model:
        known = stored_labels(read_json(Path(settings.model, CONFIG)))
        if sorted(known) == sorted(names):  # in the model's order, so that its classifier is kept
            names = list(known)
    numbers = {name: number for number, name in enumerate(names)}
    facts = {"train_examples": len(train), "eval_examples": len(held_out), "truncated_examples": 0}

    def dataset(examples: list[Example]) -> LabelledTexts:
        encoded = tokenizer.encode(examples, length)
        facts["truncated_examples"] += encoded.cut
        labels = np.array([numbers[str(example.label)] for example in examples], np.int32)
        return LabelledTexts(encoded, labels, with_types=config.type_vocab_size > 1)

    train_set, held_out_set = dataset(train), dataset(held_out) if held_out else None
    if (unknown := train_set.share_of(tokenizer.special_id("unk"))) > 0.05:
        log.warning(f"{unknown:.0%} of the tokens are unknown to the tokenizer; try a multilingual --model")
    noun = "text" if train[0].pair is None else "pair"
    log.info(
        f"{counted(len(train), noun)} to train on and {len(held_out):,} to evaluate on, "
        f"with {len(names)} labels"
    )
    if facts["truncated_examples"]:
        log.warning(f"Cut {counted(facts['truncated_examples'], noun)} to {length} tokens")
    baseline = {}
    if held_out_set:
        commonest = np.bincount(train_set.labels).argmax()
        baseline["majority_accuracy"] = float(np.mean(held_out_set.labels == commonest))
    digests = (
        digest_files([Path(settings.data)]),
        digest_files([Path(settings.eval)]) if settings.eval else None,
    )
    return _Data(tokenizer, train_set, held_out_set, digests, facts | baseline, names)


def _masked(settings: Settings, config: BertConfig, tokenizer: Tokenizer | None) -> _Data:
    assert settings.data and settings.max_length and settings.cache_dir
    reading = settings.columns, settings.encoding
    others = [
        path for path in (settings.eval, settings.cache_dir, settings.model, settings.tokenizer) if path
    ]
    corpus = Corpus(settings.data, *reading, without=others)
    other = Corpus(settings.eval, *reading) if settings.eval else None
    cache = Path(settings.cache_dir)
    if tokenizer is None:
        tokenizer = cached_tokenizer(corpus, settings.vocab_size or config.vocab_size, cache)
    recipe = tokenizer, settings.max_length, settings.mask_rate
    stream = cached_tokens(corpus, tokenizer, cache)
    train = MaskedText(stream, *recipe)
    held_out = MaskedText(cached_tokens(other, tokenizer, cache), *recipe) if other else None
    share = 0.01 if settings.held_out is None else settings.held_out
    if not other and share:
        order = np.random.default_rng([settings.seed, SPLIT]).permutation(len(train))
        count = math.ceil(share * len(train))
        train, held_out = (
            MaskedText(stream, *recipe, np.sort(part)) for part in (order[count:], order[:count])
        )
    if not len(train):
        raise InputError(
            f"{corpus.path} has only {counted(len(stream), 'token')}; lower --max-length or pass --held-out 0"
        )
    facts = {"train_examples": len(train), "eval_examples": len(held_out or ()), "corpus_tokens": len(stream)}
    log.info(
        f"{len(stream):,} tokens: {counted(len(train), 'sequence')} of {settings.max_length} to train on "
        f"and {facts['eval_examples']:,} to evaluate on"
    )
    return _Data(tokenizer, train, held_out, (corpus.digest, other.digest if other else None), facts)


def _model(settings: Settings, config: BertConfig, data: _Data, backend: Backend, dtype: DType) -> Bert:
    sites = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")
    changes: dict[str, Any] = {} if settings.dropout is None else dict.fromkeys(sites, settings.dropout)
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
