"""From a run's files to its tokenizer and its data sets, for either task."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._api.config import BertConfig
from .._api.heads import stored_labels
from .._core.messages import InputError, counted, log
from .._data.batches import SPLIT, Dataset, LabelledTexts, MaskedText
from .._data.columns import Example, Reading
from .._data.corpus import Corpus
from .._data.labelled import read_labelled
from .._data.token_cache import cached_tokenizer, cached_tokens
from .._hub.folder import CONFIG, read_json
from .._hub.tokenizer import Tokenizer
from .settings import Settings


@dataclass
class Data:
    tokenizer: Tokenizer
    train: Dataset
    held_out: Dataset | None
    digests: tuple[str, str | None]
    facts: dict[str, Any]
    label_names: list[str] | None = None


def labelled_data(
    settings: Settings, reading: Reading, config: BertConfig, tokenizer: Tokenizer | None
) -> Data:
    assert settings.max_length
    length = settings.max_length
    split = read_labelled(settings.data, reading, settings.evaluation)
    train, held_out, names = split.train, split.held_out, split.names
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
    facts["pairs"] = train[0].pair is not None
    baseline = {}
    if held_out_set:
        commonest = np.bincount(train_set.labels).argmax()
        baseline["majority_accuracy"] = float(np.mean(held_out_set.labels == commonest))
    return Data(tokenizer, train_set, held_out_set, split.digests, facts | baseline, names)


def masked_data(
    settings: Settings, reading: Reading, config: BertConfig, tokenizer: Tokenizer | None
) -> Data:
    assert settings.max_length and settings.cache_dir
    others = [
        path
        for path in (settings.eval, settings.cache_dir, settings.model, settings.tokenizer)
        if isinstance(path, str | Path)
    ]
    corpus = Corpus(settings.data, reading, without=others)
    other = Corpus(settings.eval, reading) if settings.eval is not None else None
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
            f"{corpus.name} has only {counted(len(stream), 'token')}; lower --max-length or pass --held-out 0"
        )
    facts = {"train_examples": len(train), "eval_examples": len(held_out or ()), "corpus_tokens": len(stream)}
    log.info(
        f"{len(stream):,} tokens: {counted(len(train), 'sequence')} of {settings.max_length} to train on "
        f"and {facts['eval_examples']:,} to evaluate on"
    )
    return Data(tokenizer, train, held_out, (corpus.digest, other.digest if other else None), facts)
