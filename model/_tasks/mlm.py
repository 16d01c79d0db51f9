"""Masked language modelling on unlabelled text."""

import math
from pathlib import Path
from typing import Self

import numpy as np

from rawkernels._cache import cache_root

from .._api.bert import Bert
from .._core.messages import InputError, counted, log
from .._data.batches import SPLIT, MaskedText
from .._data.columns import Reading
from .._data.corpus import Corpus
from .._data.tables import Source
from .._data.token_cache import cached_tokenizer, cached_tokens
from .._families import family_of
from ._evaluator import Evaluator
from ._settings import Settings
from ._task import Data, Evaluation, Report, Request, Task, Tokens


class MaskedLanguage(Task):
    head = "mlm"
    pretrains = True

    @classmethod
    def prepare(cls, request: Request) -> tuple[Self, Data]:
        settings, reading, config, tokenizer = request
        assert settings.max_length and settings.cache_dir
        family_of(config.model_type).masked_lm_head(
            config
        )  # if it has none, say so before reading the corpus
        others = settings.eval, settings.cache_dir, settings.model, settings.tokenizer
        corpus = Corpus(settings.data, reading, without=[p for p in others if isinstance(p, str | Path)])
        other = Corpus(settings.eval, reading) if settings.eval is not None else None
        cache = Path(settings.cache_dir)
        tokenizer = tokenizer or cached_tokenizer(corpus, settings.vocab_size or config.vocab_size, cache)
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
            tokens = counted(len(stream), "token")
            raise InputError(f"{corpus.name} has only {tokens}; lower --max-length or pass --held-out 0")
        facts = {
            "train_examples": len(train),
            "eval_examples": len(held_out or ()),
            "corpus_tokens": len(stream),
        }
        log.info(
            f"{len(stream):,} tokens: {counted(len(train), 'sequence')} of {settings.max_length} to train on "
            f"and {facts['eval_examples']:,} to evaluate on"
        )
        task = cls(Tokens(tokenizer, settings.max_length, config), folder=request.folder)
        digests = corpus.digest, other.digest if other else None
        return task, Data(train, Evaluation(held_out) if held_out else None, digests, facts)

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        if self.folder and bert.initialized:
            log.info("The model has no head for mlm, so it gets a new one")

    def tokenizer_files(self, bert: Bert) -> dict[str, bytes]:
        tokenizer, length = self.tokens.tokenizer, self.tokens.max_length
        if self.folder:  # it can still read what it could before
            length = max(length, tokenizer.max_length(bert.config.max_length))
        return tokenizer.files(length)

    def evaluation(self, source: Source, reading: Reading) -> Evaluation:
        tokenizer = self.tokens.tokenizer
        stream = cached_tokens(Corpus(source, reading), tokenizer, cache_root() / "data")
        return Evaluation(MaskedText(stream, tokenizer, self.tokens.max_length, Settings.mask_rate))

    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report:
        return Report({"loss": evaluator.mean_loss(evaluation.data)})


TASK = MaskedLanguage
