"""An encoder of any family, with no head or with one of those in heads.py."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from rawkernels._backend import Backend, require_features
from rawkernels._checks import as_choice, as_flag, as_integer, check_hook, check_shape, locate
from rawkernels._dtypes import FLOATS, as_dtype, wide
from rawkernels._records import Array, dropout_key
from rawkernels._tables import hand_back

from .._core.guards import Awaiting, exclusive, fixed
from .._core.limits import FOR_A_RESULT, MAX_TOKENS, allocate, check_batch
from .._core.model import Model
from .._core.spares import Spares
from .._families import family_of
from .._hub.folder import write_model
from .._hub.sentence import SentenceModel
from .._layers.fp8 import check_fp8, start_fp8
from .._layers.stack import layer_prefixes
from .._network.architecture import Architecture
from .._network.batch import Batch, Goal, Rows
from .._network.losses import Loss
from .._network.network import Network
from .._network.packing import pack
from .._network.passes import Pass
from .._network.runner import Bound, Runner
from .._optim.state import ScaledParameters
from .config import BertConfig
from .embedding import embedding_head, embedding_loss, module_weights, sentence_files
from .heads import HEADS, HeadName, checked_labels
from .pretrained import config_to_json, open_pretrained
from .stored_weights import stored_weights, to_transformers


class _Pending(NamedTuple):
    """What backward needs of the last forward pass."""

    work: Pass
    dropping: bool
    output_shape: tuple[int, ...] | None = None  # if backward starts from the user's gradient


@fixed("config", "head", "label_names")
class Bert(Model):
    """A new model has random weights and is in training mode.

    Calls take `input_ids` [B, S] with an optional `attention_mask`, or packed `input_ids` [tokens]
    with `lengths`. Indices are best given on the host, since those on the device are waited for.
    Results are arrays of the back end that stay valid.
    """

    params: ScaledParameters
    _chosen_loss: Loss | None = None
    _PARAMETERS: type[Any] = ScaledParameters
    _sentence: SentenceModel | None = None  # what the "embed" head does
    _CONNECTED = "_turns", "_runner", "_spares", "_awaiting"

    def __init__(
        self,
        config: BertConfig,
        head: HeadName = None,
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
        head = as_choice("head", head, tuple(HEADS))
        self._set_up(config, head, checked_labels(head, num_labels, label_names))

    def _set_up(
        self,
        config: BertConfig,
        head: HeadName,
        label_names: tuple[str, ...],
        source: Path | None = None,
        skipped: tuple[str, ...] = (),
        sentence: SentenceModel | None = None,
    ) -> None:
        """The weights come from the folder `source`, but for those that it lacks and the `skipped`."""
        self.config, self.head, self.label_names, self.source = config, head, label_names, source
        self._stored_config: dict[str, Any] = {}
        self._stored_files: dict[Path, bytes] = {}
        self._sentence = sentence or (SentenceModel() if head == "embed" else None)
        architecture = self._architecture()
        require_features(self.backend, architecture.features)
        for block in architecture.blocks if config.fp8 else ():
            check_fp8(self.backend, block, self.dtype)
        shapes, of_modules = architecture.shapes, module_weights(sentence) if sentence else {}
        skipped = (*skipped, *of_modules)
        stored = stored_weights(source, shapes, config, HEADS[head].kind, skipped) if source else None
        self.params = self._PARAMETERS(self.backend, self.dtype, shapes, architecture.padded_rows)
        if config.fp8:
            start_fp8(self.params, layer_prefixes(len(architecture.blocks)))
        loaded = set(self.params.fill(itertools.chain(stored or (), of_modules.items())))
        self.initialized = tuple(name for name in shapes if name not in loaded)
        self.params.fill(architecture.starting_weights(self.initialized, self.seed))
        self._connect()

    def _twin(self, backend: Backend) -> "Bert":
        """One that does the same work on random weights."""
        twin = Bert.__new__(Bert)
        Model.__init__(twin, backend, self.dtype, 0)
        twin._chosen_loss = self._chosen_loss
        twin._set_up(self.config, self.head, self.label_names, sentence=self._sentence)
        return twin._set_frozen(self.params.frozen).train(self.training)

    def _architecture(self) -> Architecture:
        config, family = self.config, family_of(self.config.model_type)
        head = family.head(config, HEADS[self.head].kind, self.num_labels)
        return family.architecture(config, embedding_head(self._sentence, head) if self._sentence else head)

    def _connect(self) -> None:
        architecture, make_loss = self._architecture(), HEADS[self.head].loss
        loss = self._chosen_loss or (make_loss and make_loss(architecture.head.columns))
        self._turns = self.params.turns
        self.params.set_frozen(self.params.frozen.union(architecture.head.idle_shapes))
        self._runner = Runner(Network(architecture, loss, self.params))
        self._spares = Spares(self.backend)
        self._awaiting: Awaiting[_Pending] = Awaiting(
            self._turns, "forward with labels, or with for_backward=True, as the call just before it"
        )

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        head: HeadName | Literal["auto"] = "auto",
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
        found = open_pretrained(name_or_folder, head, num_labels, label_names, overrides)
        self._set_up(found.config, found.head, found.label_names, found.folder, found.skipped, found.sentence)
        self._stored_config, self._stored_files = found.settings, found.files
        return self.eval()

    def save_pretrained(self, folder: str | os.PathLike[str], dtype: object = None) -> None:
        """Write a folder that Transformers opens, with the tokenizer files that the model came with.

        With the "embed" head, Sentence Transformers opens it too.
        The weights are the masters, unless `dtype` names a type to round them to.
        """
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"folder: got {folder!r}, expected a path")
        saved = wide(self.dtype) if dtype is None else as_choice("dtype", as_dtype(dtype), FLOATS)
        weights = {name: array.astype(saved, copy=False) for name, array in self.params.snapshot().items()}
        config = config_to_json(self.config, self.head, self.label_names, self._stored_config)
        files = self._stored_files
        if self._sentence:
            of_modules = {name: weights.pop(name) for name in module_weights(self._sentence)}
            files = sentence_files(self._sentence, self.config.hidden_size, of_modules, files)
        tensors = to_transformers(weights, self.config, HEADS[self.head].kind)
        write_model(Path(folder).expanduser(), config | {"dtype": saved.name}, tensors, files)

    def __repr__(self) -> str:
        config = self.config
        head = f"{self.num_labels} labels" if self.head == "classify" else self.head or "no head"
        return (
            f"Bert({config.model_type}, {config.num_hidden_layers} layers of {config.hidden_size}, {head}, "
            f"{self.params.count:,} parameters, {self.dtype}{' with FP8' * config.fp8} on "
            f"{self.backend.spec}, {'training' if self.training else 'evaluation'})"
        )

    @property
    def num_labels(self) -> int:
        return len(self.label_names)

    @property
    def frozen(self) -> tuple[str, ...]:
        """The names of the weights that do not train."""
        return tuple(name for name in self.params if name in self.params.frozen)

    @exclusive
    def freeze(self, *parts: str) -> Self:
        """Stop training the weights in these parts, such as "embeddings" or "layers.0", or else all.

        They get no gradient, no decay and no share in the clipping norm. Backward stops at the lowest
        layer that still trains, and the layers below it keep nothing.
        """
        return self._set_frozen(self.params.frozen | self.params.names_in(parts))

    @exclusive
    def unfreeze(self, *parts: str) -> Self:
        """Train these parts again, or else all."""
        return self._set_frozen(self.params.frozen - self.params.names_in(parts))

    def _set_frozen(self, names: frozenset[str]) -> Self:
        architecture, loss = self._network.architecture, self._network.loss
        if (names := names.union(architecture.head.idle_shapes)) != self.params.frozen:
            self.params.set_frozen(names)
            self._awaiting.drop()
            self._runner.change(Network(architecture, loss, self.params))
        return self

    def set_loss(self, loss: Literal["ranking", "cosent"], *, matryoshka: Sequence[int] = ()) -> Self:
        """Choose the "embed" head's loss, and the sizes of the vectors' prefixes whose losses are added.

        With "ranking", as at first, an anchor's label is the row of its positive. Positives and negatives
        have -100. With "cosent", rows 2i and 2i + 1 are a pair, and label i is its score.
        """
        if self.head != "embed":
            raise ValueError(f"head: got {self.head!r}, expected 'embed' for set_loss")
        with self._turns:
            self._use_loss(embedding_loss(loss, matryoshka, self._network.architecture.head.columns))
        return self

    def _use_loss(self, loss: Loss) -> None:
        """In place of the head's usual one, for a task that has options."""
        self._chosen_loss = loss
        self._connect()

    @property
    def _network(self) -> Network:
        return self._runner.network

    def workspace_size(
        self,
        batch_size: int,
        seq_length: int,
        scored: int | None = None,
        tokens: int | None = None,
        *,
        for_backward: bool = False,
    ) -> int:
        """Bytes to train on such batches, or without a head to encode them.

        `tokens` is the most real tokens in a batch, and `scored` the most that have a label of their own.
        By default those are all, but for masked LM a fifth. `for_backward` sizes it for a loss of your own.
        """
        sequences, longest = as_integer("batch_size", batch_size, 0), as_integer("seq_length", seq_length, 0)
        count = sequences * longest if tokens is None else as_integer("tokens", tokens, 0)
        check_batch("batch", self.config.num_attention_heads, count, sequences, longest)
        per_token = self._network.architecture.head.readout.per_token
        if as_flag("for_backward", for_backward):  # its outputs have rows for the padding too
            rows = sequences * longest if per_token else sequences
            return self._runner.size_for("own_loss", count, sequences, longest, rows)
        if self.head is None:
            return self._runner.size_for(
                "hidden", count, sequences, longest, sequences * longest, self.training
            )
        usual = count // 5 if self.head == "mlm" else count
        rows = usual if scored is None else as_integer("scored", scored, 0, MAX_TOKENS)
        return self._runner.size_for("gradients", count, sequences, longest, rows if per_token else sequences)

    @exclusive
    def reserve(
        self,
        batch_size: int,
        seq_length: int,
        scored: int | None = None,
        tokens: int | None = None,
        *,
        for_backward: bool = False,
    ) -> None:
        """Allocate `workspace_size` now, so that no later batch moves the workspace and its graphs."""
        size = self.workspace_size(batch_size, seq_length, scored, tokens, for_backward=for_backward)
        if size > self._runner.workspace.size:
            self._awaiting.drop()
            self._runner.reserve(size, for_backward=for_backward or self.head is not None)

    def _pack(
        self, ids: object, mask: object, types: object, lengths: object, prompt_lengths: object = None
    ) -> Batch:
        if prompt_lengths is not None and self.head != "embed":
            raise ValueError(f"prompt_lengths: got some for head={self.head!r}, expected head='embed'")
        return pack(self.backend, self._network.architecture, ids, mask, types, lengths, prompt_lengths)

    def _load(self, goal: Goal, batch: Batch, rows: Rows, dropping: bool) -> Bound:
        self._awaiting.drop()
        bound = self._runner.load(goal, batch, rows, dropout_key(self.seed, self.passes), dropping)
        self.passes += dropping
        if bound.work.shape.for_backward:
            self.params.scale_in_use, self.params.rescaled_by = self.params.initial_scale, None
        return bound

    def _run(self, goal: Goal, batch: Batch, rows: Rows, dropping: bool) -> Pass:
        work = self._load(goal, batch, rows, dropping).work
        work.forward(dropping)
        return work

    def _outputs(self, batch: Batch, for_backward: bool) -> Array:
        """The head's, or without one the hidden states."""
        head, dropping = self._network.architecture.head, self.training
        rows, shape = Rows(head.readout.tokens(batch)), (*head.leading_shape(batch), head.columns)
        out = allocate(self.backend, shape, wide(self.dtype) if self.head else self.dtype, FOR_A_RESULT)
        if out.size or for_backward:
            work = self._run("own_loss" if for_backward else "outputs", batch, rows, dropping)
            if count := len(rows.tokens):
                with self.backend.operations() as ops:
                    ops.copy(work.outputs(dropping)[:count, : head.columns], out.reshape(count, -1))
            if for_backward:
                self._awaiting.keep(_Pending(work, dropping, shape))
        return out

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
            work = self._run("hidden", batch, Rows(batch.each_token()), self.training)
            work.read_hidden(out.reshape(-1, self.config.hidden_size))
        return out

    @exclusive
    def logits(
        self,
        input_ids: object,
        attention_mask: object = None,
        *,
        token_type_ids: object = None,
        lengths: object = None,
        prompt_lengths: object = None,
    ) -> Array:
        """The head's scores in float32: [B, labels], or for "tag" and "mlm" a row for each token.

        For "embed" they are the vectors. `prompt_lengths`, one number or one for each sequence, counts the
        tokens up to the end of a prompt. A model whose `include_prompt` is false does not pool them.
        """
        if self.head is None:
            raise ValueError("head: got None, expected one such as 'classify' for logits; encode needs none")
        return self._outputs(
            self._pack(input_ids, attention_mask, token_type_ids, lengths, prompt_lengths), False
        )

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
        prompt_lengths: object = None,
    ) -> Array:
        """The loss of `forward`, without dropout and without keeping anything for `backward`."""
        batch = self._pack(input_ids, attention_mask, token_type_ids, lengths, prompt_lengths)
        rows = self._network.scored_rows(batch, labels, loss_weight)
        return self._runner.keep_loss(self._run("loss", batch, rows, False).buffers)

    def forward(
        self,
        input_ids: object,
        attention_mask: object = None,
        labels: object = None,
        *,
        token_type_ids: object = None,
        lengths: object = None,
        loss_weight: float | None = None,
        for_backward: bool = False,
        prompt_lengths: object = None,
    ) -> Array:
        """The loss as a 0-d array; without labels, the logits or the hidden states.

        Labels of -100 are not scored. The loss is `loss_weight` times the sum over the others, and by
        default their mean. Micro-batches and ranks give the whole batch's mean with 1 / its count.
        For a loss of your own, give no labels but `for_backward=True`, and then `backward(d_output=...)`.
        """
        if labels is None and not as_flag("for_backward", for_backward):
            given = {"token_type_ids": token_type_ids, "lengths": lengths}
            if self.head is None and prompt_lengths is None:
                return self.encode(input_ids, attention_mask, **given)
            return self.logits(input_ids, attention_mask, **given, prompt_lengths=prompt_lengths)
        batch = self._pack(input_ids, attention_mask, token_type_ids, lengths, prompt_lengths)
        return self._forward_for_backward(batch, labels, loss_weight)

    __call__ = forward

    @exclusive
    def _forward_for_backward(self, batch: Batch, labels: object, loss_weight: object) -> Array:
        if labels is None:
            if loss_weight is not None:
                raise ValueError("loss_weight: got one without labels, expected it to be part of d_output")
            return self._outputs(batch, for_backward=True)
        rows, dropping = self._network.scored_rows(batch, labels, loss_weight), self.training
        work = self._run("gradients", batch, rows, dropping)
        self._awaiting.keep(_Pending(work, dropping))
        return self._runner.keep_loss(work.buffers)

    @exclusive
    def backward(
        self,
        accumulate: bool = False,
        on_gradients: Callable[[Array], object] | None = None,
        *,
        d_output: object = None,
    ) -> None:
        """Write the last loss's gradients to `grads`, or add them. They carry the loss scale, if any.

        After `forward(..., for_backward=True)`, `d_output` is your loss's gradient for what that returned.
        `on_gradients` gets each slice of the flat gradient once the work that finishes it is queued.
        """
        if getattr(accumulate, "ndim", 0):  # where a layer's backward takes its gradient
            raise TypeError("accumulate: got an array, expected True or False; give a gradient as d_output=")
        accumulate = as_flag("accumulate", accumulate)
        check_hook("on_gradients", on_gradients)
        work, dropping, output_shape = self._awaiting.get()
        self._network.check_trains("backward")
        if output_shape is not None:
            self._place_gradient(d_output, output_shape, work.outputs(dropping))
        elif d_output is not None:
            raise ValueError(
                "d_output: got one after a forward pass with labels, whose loss is the model's own"
            )
        self._awaiting.finish()
        for stage in work.backward_stages(dropping, accumulate):
            stage.run()
            if on_gradients is not None:
                on_gradients(stage.gradients)

    def _place_gradient(self, d_output: object, shape: tuple[int, ...], outputs: Array) -> None:
        """Put the user's gradient, times the loss scale, where a loss would have left its own."""
        if d_output is None:
            raise ValueError(f"d_output: got None after for_backward=True, expected an array {list(shape)}")
        array, on_device = locate(self.backend, "d_output", d_output)
        check_shape("d_output", array, shape)
        if isinstance(d_output, list | tuple) or (not on_device and array.dtype in FLOATS):
            array = array.astype(wide(self.dtype), copy=False)
        if array.dtype not in FLOATS:
            raise TypeError(f"d_output: got dtype {array.dtype}, expected a floating-point type")
        rows = self._spares.plain("d_output", array, on_device).reshape(-1, shape[-1]) if array.size else None
        with self.backend.operations() as ops:
            ops.zero(outputs)
            if rows is not None:
                ops.copy(rows, outputs[: rows.shape[0], : shape[-1]], self.params.loss_scale)
        hand_back(self.backend, d_output)
