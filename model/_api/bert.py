"""BERT, RoBERTa and XLM-R, with no head or one for classification or masked language modelling."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from rawkernels._backend import Backend
from rawkernels._checks import as_choice, as_flag, as_integer, check_hook
from rawkernels._dtypes import FLOATS, as_dtype, wide
from rawkernels._records import Array, dropout_key

from .._core.guards import Awaiting, exclusive, fixed
from .._core.limits import FOR_A_RESULT, MAX_TOKENS, allocate, check_batch
from .._core.model import Model
from .._hub import folder as hub
from .._hub.contents import travelling_files
from .._hub.download import HUB_OPTIONS
from .._network.batch import Batch, Goal, Rows, all_rows, first_rows, pack, scored_rows
from .._network.config import (
    BertConfig,
    Head,
    checked_labels,
    config_from_json,
    config_to_json,
    default_labels,
    stored_head,
    stored_labels,
)
from .._network.passes import BertPass, Network
from .._network.runner import Bound, Runner
from .._optim.state import ScaledParameters
from .weights import (
    CLASSIFIER,
    empty_parameters,
    starting_weights,
    stored_weights,
    to_transformers,
    weight_shapes,
)

_HEADS: tuple[Head, ...] = (None, "classify", "mlm")
_OUTDATED_KEYS = "id2label", "label2id", "num_labels", "torch_dtype", "transformers_version", "_name_or_path"


@fixed("config", "head", "label_names")
class Bert(Model):
    """A new model has random weights and is in training mode.

    Calls take `input_ids` [B, S] with an optional `attention_mask`, or packed `input_ids` [tokens]
    with `lengths`. Indices are best given on the host, since those on the device are waited for.
    Results are arrays of the back end that stay valid.
    """

    params: ScaledParameters
    _CONNECTED = "_turns", "_runner", "_awaiting"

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
        if not isinstance(config, BertConfig):
            raise TypeError(f"config: got a {type(config).__name__}, expected a BertConfig")
        super().__init__(backend, dtype, seed)
        self._set_up(config, as_choice("head", head, _HEADS), checked_labels(head, num_labels, label_names))

    def _set_up(
        self,
        config: BertConfig,
        head: Head,
        label_names: tuple[str, ...],
        source: Path | None = None,
        skipped: tuple[str, ...] = (),
    ) -> None:
        """The weights come from the folder `source`, but for those that it lacks and the `skipped`."""
        self.config, self.head, self.label_names, self.source = config, head, label_names, source
        self._stored_config: dict[str, Any] = {}
        self._stored_files: dict[Path, bytes] = {}
        shapes = weight_shapes(config, head, len(label_names))
        stored = stored_weights(source, shapes, config, head, skipped) if source else None
        self.params = empty_parameters(self.backend, self.dtype, shapes)
        loaded = set(self.params.fill(stored) if stored else ())
        self.initialized = tuple(name for name in shapes if name not in loaded)
        self.params.fill(starting_weights(shapes, config, self.initialized, self.seed))
        self._connect()

    def _connect(self) -> None:
        self._turns = self.params.turns
        self._runner = Runner(Network(self.config, self.head, self.params))
        self._awaiting: Awaiting[tuple[BertPass, bool]] = Awaiting(
            self._turns, "forward with labels as the call just before it"
        )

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
        """A Hugging Face model, in evaluation mode.

        `overrides` replace fields of its `BertConfig`, but for the Hub's own `revision`, `token`,
        `cache_dir` and `local_files_only`. By default it has the checkpoint's own head. A head that the
        checkpoint lacks, or a classifier for other labels, starts from `seed`; `initialized` names those.
        """
        self = cls.__new__(cls)
        Model.__init__(self, backend, dtype, seed)
        options = {name: overrides.pop(name) for name in HUB_OPTIONS if name in overrides}
        folder = hub.model_folder(name_or_folder, weights=False, **options)
        stored = hub.read_json(folder / hub.CONFIG)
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

        # A download's folder is named after its commit, and the branch may have moved meanwhile.
        options["revision"] = folder.name
        folder = hub.model_folder(name_or_folder, **options)
        files = travelling_files(folder, chosen)
        self._set_up(config, chosen, labels, folder, skipped)
        outdated = _OUTDATED_KEYS if keeps_classifier else (*_OUTDATED_KEYS, "problem_type")
        self._stored_config = {key: value for key, value in stored.items() if key not in outdated}
        self._stored_files = files
        return self.eval()

    def save_pretrained(self, folder: str | os.PathLike[str], dtype: object = None) -> None:
        """Write a folder that Transformers opens, with the tokenizer files that the model came with.

        The weights are the masters, unless `dtype` names a type to round them to.
        """
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"folder: got {folder!r}, expected a path")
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

    def workspace_size(
        self, batch_size: int, seq_length: int, scored: int | None = None, tokens: int | None = None
    ) -> int:
        """Bytes to train on such batches, or without a head to encode them.

        `tokens` is the most real tokens in a batch, and `scored` the most that have a masked-LM label;
        by default all, and a fifth of those.
        """
        sequences, longest = as_integer("batch_size", batch_size, 0), as_integer("seq_length", seq_length, 0)
        count = sequences * longest if tokens is None else as_integer("tokens", tokens, 0)
        check_batch("batch", self.config.num_attention_heads, count, sequences, longest)
        if self.head is None:
            return self._runner.size_for("hidden", count, sequences, longest, sequences * longest)
        rows = count // 5 if scored is None else as_integer("scored", scored, 0, MAX_TOKENS)
        rows = rows if self.head == "mlm" else sequences
        return self._runner.size_for("gradients", count, sequences, longest, rows)

    @exclusive
    def reserve(
        self, batch_size: int, seq_length: int, scored: int | None = None, tokens: int | None = None
    ) -> None:
        """Allocate `workspace_size` now, so that no later batch moves the workspace and its graphs."""
        size = self.workspace_size(batch_size, seq_length, scored, tokens)
        if size > self._runner.workspace.size:
            self._awaiting.drop()
            self._runner.reserve("gradients" if self.head else "hidden", size)

    def _pack(self, input_ids: object, mask: object, token_type_ids: object, lengths: object) -> Batch:
        return pack(self.backend, self.config, input_ids, mask, token_type_ids, lengths)

    def _score(self, batch: Batch, labels: object, loss_weight: object) -> Rows:
        return scored_rows(self.backend, batch, self.head, self._runner.network.classes, labels, loss_weight)

    def _load(self, goal: Goal, batch: Batch, rows: Rows, dropping: bool) -> Bound:
        self._awaiting.drop()
        bound = self._runner.load(goal, batch, rows, dropout_key(self.seed, self.passes))
        self.passes += dropping
        if goal == "gradients":
            self.params.scale_in_use, self.params.rescaled_by = self.params.initial_scale, None
        return bound

    def _run(self, goal: Goal, batch: Batch, rows: Rows, dropping: bool) -> BertPass:
        work = self._load(goal, batch, rows, dropping).work
        work.forward(dropping)
        return work

    @exclusive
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
        out = allocate(self.backend, (*batch.given_shape, self.config.hidden_size), self.dtype, FOR_A_RESULT)
        if out.size:
            rows = all_rows(batch)
            work, count = self._run("hidden", batch, rows, self.training), len(rows.tokens)
            with self.backend.operations() as ops:
                ops.take_rows(work.buffers["y"], work.inputs["rows"][:count], out.reshape(count, -1))
        return out

    @exclusive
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
        out = allocate(self.backend, (*leading, classes), wide(self.dtype), FOR_A_RESULT)
        if count:
            work = self._run("logits", batch, rows, self.training)
            with self.backend.operations() as ops:
                ops.copy(work.buffers["logits"][:count, :classes], out.reshape(count, classes))
        return out

    @exclusive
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
        return self._loss_for_backward(batch, self._score(batch, labels, loss_weight))

    __call__ = forward

    @exclusive
    def _loss_for_backward(self, batch: Batch, rows: Rows) -> Array:
        dropping = self.training
        work = self._run("gradients", batch, rows, dropping)
        self._awaiting.keep((work, dropping))
        return self._runner.keep_loss(work)

    @exclusive
    def backward(
        self, accumulate: bool = False, on_gradients: Callable[[Array], object] | None = None
    ) -> None:
        """Write the last loss's gradients to `grads`, or add them. They carry the loss scale, if any.

        `on_gradients` gets each slice of the flat gradient once the work that finishes it is queued.
        """
        accumulate = as_flag("accumulate", accumulate)
        check_hook("on_gradients", on_gradients)
        work, dropping = self._awaiting.get()
        self._awaiting.finish()
        for stage in work.backward_stages(dropping, accumulate):
            stage.run()
            if on_gradients is not None:
                on_gradients(stage.gradients)
