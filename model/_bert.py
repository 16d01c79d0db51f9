"""BERT, RoBERTa and XLM-R, with no head or one for classification or masked language modelling."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import as_choice, as_compute_dtype, as_flag, as_integer
from rawkernels._dtypes import FLOATS, as_dtype, wide
from rawkernels._records import Array, dropout_key
from rawkernels._select import get_backend

from . import _hub as hub
from ._bert_batch import Batch, Goal, Rows, all_rows, first_rows, pack, scored_rows
from ._bert_config import (
    BertConfig,
    Head,
    checked_labels,
    config_from_json,
    config_to_json,
    default_labels,
    stored_head,
    stored_labels,
)
from ._bert_pass import BertPass, Network
from ._bert_runner import Bound, Runner
from ._bert_weights import CLASSIFIER, empty_parameters, starting_weights, stored_weights, to_transformers

_HEADS: tuple[Head, ...] = (None, "classify", "mlm")
_OUTDATED_KEYS = "id2label", "label2id", "num_labels", "torch_dtype", "transformers_version", "_name_or_path"


class Bert:
    """A new model has random weights and is in training mode.

    Calls take `input_ids` [B, S] with an optional `attention_mask`, or packed `input_ids` [tokens]
    with `lengths`. Indices are best given on the host, since those on the device are waited for.
    Results are arrays of the back end that stay valid.
    """

    def __init__(
        self,
        config: BertConfig,
        head: Head = None,
        *,
        num_labels: int | None = None,
        label_names: Sequence[str] | None = None,
        backend: Backend | str | None = None,
        dtype: object = "float32",
        seed: int = 0,
    ) -> None:
        self._set_up(config, head, checked_labels(head, num_labels, label_names), backend, dtype, seed, None)

    def _set_up(
        self,
        config: BertConfig,
        head: Head,
        label_names: tuple[str, ...],
        backend: Backend | str | None,
        dtype: object,
        seed: int,
        load: Callable[[], Iterable[tuple[str, NDArray[Any]]]] | None,
    ) -> None:
        if not isinstance(config, BertConfig):
            raise TypeError(f"config: got a {type(config).__name__}, expected a BertConfig")
        self.config, self.head, self.label_names = config, as_choice("head", head, _HEADS), label_names
        self.backend = get_backend(backend)
        self.dtype = as_compute_dtype(self.backend, dtype)
        self.seed = as_integer("seed", seed, 0)
        self.passes = 0  # forward passes with dropout so far; with `seed`, it decides the next one's bits
        self.training = True
        self.source: Path | None = None
        self._stored_config: dict[str, Any] = {}
        self._stored_files: dict[Path, bytes] = {}

        self.params = empty_parameters(self.backend, self.dtype, config, head, len(label_names))
        self.grads = self.params.grads
        unset = self.params.views(self.params.flat_master)
        self._fill(unset, load() if load else ())
        self.initialized = tuple(unset)  # the weights that no checkpoint gave
        self._fill(unset, starting_weights(self.params, config, self.initialized, self.seed))
        self.params.refresh(force=True)
        self._runner = Runner(Network(config, head, self.params))
        self._awaiting_backward: tuple[BertPass, bool] | None = None

    def _fill(self, unset: dict[str, Array], weights: Iterable[tuple[str, NDArray[Any]]]) -> None:
        for name, values in weights:
            self.backend.upload(values.astype(wide(self.dtype), copy=False), unset.pop(name))

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        head: Head | Literal["auto"] = "auto",
        *,
        num_labels: int | None = None,
        label_names: Sequence[str] | None = None,
        backend: Backend | str | None = None,
        dtype: object = "float32",
        seed: int = 0,
        **overrides: Any,
    ) -> Self:
        """A Hugging Face model, in evaluation mode. `overrides` replace fields of its `BertConfig`.

        By default it has the checkpoint's own head. A head that the checkpoint lacks, or a classifier
        for other labels, starts from `seed`; `initialized` names those weights.
        """
        stored = hub.read_json(hub.model_folder(name_or_folder, weights=False) / hub.CONFIG)
        config = config_from_json(stored, overrides)
        labelled = num_labels is not None or label_names is not None
        if head == "auto":
            head = "classify" if labelled else stored_head(stored)
        chosen = as_choice("head", head, _HEADS)
        if chosen == "mlm" and not stored.get("tie_word_embeddings", True):
            raise ValueError(f"tie_word_embeddings: got false in {hub.CONFIG}, expected true for head='mlm'")

        labels, keeps_classifier = checked_labels(chosen, num_labels, label_names), False
        if chosen == "classify" and stored_head(stored) == "classify":
            known = stored_labels(stored)
            if label_names is None and num_labels in (None, len(known)):
                labels = known
            keeps_classifier = known in (labels, default_labels(len(labels)))
        skipped = CLASSIFIER if chosen == "classify" and not keeps_classifier else ()

        folder = hub.model_folder(name_or_folder)
        self = cls.__new__(cls)

        def load() -> Iterable[tuple[str, NDArray[Any]]]:
            return stored_weights(folder, self.params, config, chosen, skipped)

        self._set_up(config, chosen, labels, backend, dtype, seed, load)
        outdated = _OUTDATED_KEYS if keeps_classifier else (*_OUTDATED_KEYS, "problem_type")
        self._stored_config = {key: value for key, value in stored.items() if key not in outdated}
        self._stored_files = hub.read_files(
            folder, hub.TOKENIZER_FILES + (() if chosen else hub.SENTENCE_FILES)
        )
        self.source = folder
        return self.eval()

    def save_pretrained(self, folder: str | os.PathLike[str], dtype: object = None) -> None:
        """Write a folder that Transformers opens, with the tokenizer files that the model came with.

        The weights are the masters, unless `dtype` names a type to round them to.
        """
        saved = wide(self.dtype) if dtype is None else as_choice("dtype", as_dtype(dtype), FLOATS)
        weights = {name: array.astype(saved, copy=False) for name, array in self.state_dict().items()}
        config = self._stored_config | config_to_json(self.config, self.head, self.label_names)
        tensors = to_transformers(weights, self.config, self.head)
        hub.write_model(
            Path(folder).expanduser(), config | {"dtype": saved.name}, tensors, self._stored_files
        )

    def __repr__(self) -> str:
        config = self.config
        head = f"{self.num_labels} labels" if self.head == "classify" else self.head or "no head"
        return (
            f"Bert({config.model_type}, {config.num_hidden_layers} layers of {config.hidden_size}, {head}, "
            f"{self.params.count:,} parameters, {self.dtype} on {self.backend.spec}, "
            f"{'training' if self.training else 'evaluation'})"
        )

    @property
    def num_labels(self) -> int:
        return len(self.label_names)

    def train(self, mode: bool = True) -> Self:
        """Turn dropout on."""
        self.training = as_flag("mode", mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        return self.params.state_dict()

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> None:
        self.params.load_state_dict(state, strict)

    def workspace_size(
        self, batch_size: int, seq_length: int, scored: int | None = None, tokens: int | None = None
    ) -> int:
        """Bytes to train on such batches, or without a head to encode them.

        `tokens` is the most real tokens in a batch, and `scored` the most that have a masked-LM label;
        by default all, and a fifth of those.
        """
        sequences, longest = as_integer("batch_size", batch_size, 0), as_integer("seq_length", seq_length, 0)
        count = sequences * longest if tokens is None else as_integer("tokens", tokens, 0)
        if self.head is None:
            return self._runner.size_for("hidden", count, sequences, longest, sequences * longest)
        rows = count // 5 if scored is None else as_integer("scored", scored, 0)
        rows = rows if self.head == "mlm" else sequences
        return self._runner.size_for("gradients", count, sequences, longest, rows)

    def reserve(
        self, batch_size: int, seq_length: int, scored: int | None = None, tokens: int | None = None
    ) -> None:
        """Allocate `workspace_size` now, so that no later batch moves the workspace and its graphs."""
        size = self.workspace_size(batch_size, seq_length, scored, tokens)
        if size > self._runner.workspace.size:
            self._awaiting_backward = None
            self._runner.workspace.reserve(size)

    def _pack(self, input_ids: object, mask: object, token_type_ids: object, lengths: object) -> Batch:
        return pack(self.backend, self.config, input_ids, mask, token_type_ids, lengths)

    def _score(self, batch: Batch, labels: object, loss_weight: object) -> Rows:
        return scored_rows(self.backend, batch, self.head, self._runner.network.classes, labels, loss_weight)

    def _load(self, goal: Goal, batch: Batch, rows: Rows, dropping: bool) -> Bound:
        self._awaiting_backward = None
        bound = self._runner.load(goal, batch, rows, dropout_key(self.seed, self.passes))
        self.passes += dropping
        if goal == "gradients":
            self.params.scale_in_use = self.params.initial_scale
        return bound

    def _run(self, goal: Goal, batch: Batch, rows: Rows, dropping: bool) -> BertPass:
        work = self._load(goal, batch, rows, dropping).work
        work.forward(dropping)
        return work

    def encode(
        self,
        input_ids: object,
        attention_mask: object = None,
        *,
        token_type_ids: object = None,
        lengths: object = None,
    ) -> Array:
        """The last layer's hidden states, [B, S, H] or [tokens, H], with zeros at padding."""
        batch = self._pack(input_ids, attention_mask, token_type_ids, lengths)
        out = self.backend.empty((*batch.given_shape, self.config.hidden_size), self.dtype)
        if out.size:
            rows = all_rows(batch)
            work, count = self._run("hidden", batch, rows, self.training), len(rows.tokens)
            with self.backend.operations() as ops:
                ops.take_rows(work.buffers["y"], work.inputs["rows"][:count], out.reshape(count, -1))
        return out

    def logits(
        self,
        input_ids: object,
        attention_mask: object = None,
        *,
        token_type_ids: object = None,
        lengths: object = None,
    ) -> Array:
        """The head's scores in float32: [B, labels], or one row over the vocabulary for each token."""
        if self.head is None:
            raise ValueError("head: got None, expected 'classify' or 'mlm' for logits; encode needs none")
        batch = self._pack(input_ids, attention_mask, token_type_ids, lengths)
        rows = all_rows(batch) if self.head == "mlm" else first_rows(batch)
        count, classes = len(rows.tokens), self._runner.network.classes
        leading = batch.given_shape if self.head == "mlm" else (count,)
        out = self.backend.empty((*leading, classes), wide(self.dtype))
        if count:
            work = self._run("logits", batch, rows, self.training)
            with self.backend.operations() as ops:
                ops.copy(work.buffers["logits"][:count, :classes], out.reshape(count, classes))
        return out

    def evaluate(
        self,
        input_ids: object,
        attention_mask: object = None,
        labels: object = None,
        *,
        token_type_ids: object = None,
        lengths: object = None,
        loss_weight: float | None = None,
    ) -> Array:
        """The loss of `forward`, without dropout and without keeping anything for `backward`."""
        batch = self._pack(input_ids, attention_mask, token_type_ids, lengths)
        return self._runner.keep_loss(
            self._run("loss", batch, self._score(batch, labels, loss_weight), False)
        )

    def forward(
        self,
        input_ids: object,
        attention_mask: object = None,
        labels: object = None,
        *,
        token_type_ids: object = None,
        lengths: object = None,
        loss_weight: float | None = None,
    ) -> Array:
        """The cross-entropy as a 0-d array; without labels, the logits or the hidden states.

        Labels of -100 are not scored. The loss is `loss_weight` times the sum over the others, and by
        default their mean. Micro-batches and ranks give the whole batch's mean with 1 / its count.
        """
        if labels is None:
            predict = self.logits if self.head else self.encode
            return predict(input_ids, attention_mask, token_type_ids=token_type_ids, lengths=lengths)
        batch = self._pack(input_ids, attention_mask, token_type_ids, lengths)
        work = self._run("gradients", batch, self._score(batch, labels, loss_weight), self.training)
        self._awaiting_backward = work, self.training
        return self._runner.keep_loss(work)

    __call__ = forward

    def backward(
        self, accumulate: bool = False, on_gradients: Callable[[Array], object] | None = None
    ) -> None:
        """Write the last loss's gradients to `grads`, or add them. They carry the loss scale, if any.

        `on_gradients` gets each slice of the flat gradient once the work that finishes it is queued.
        """
        accumulate = as_flag("accumulate", accumulate)
        if self._awaiting_backward is None:
            raise RuntimeError("backward: expected forward with labels as the call just before it")
        (work, dropping), self._awaiting_backward = self._awaiting_backward, None
        for stage in work.backward_stages(dropping, accumulate):
            stage.run()
            if on_gradients is not None:
                on_gradients(stage.gradients)
