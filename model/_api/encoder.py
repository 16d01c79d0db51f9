"""The public layer and stack of layers: checks, copies where needed, and the workspace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawkernels import _checks as checks
from rawkernels._backend import Backend
from rawkernels._dtypes import FLOATS, wide
from rawkernels._host import storage_of
from rawkernels._records import Array, dropout_key
from rawkernels._tables import hand_back

from .._core.guards import Awaiting, exclusive, fixed
from .._core.limits import FOR_A_RESULT, FOR_INFERENCE, FOR_TRAINING, MAX_LAYERS, allocate, check_batch
from .._core.model import Model
from .._core.parameters import Parameters
from .._core.planner import Buffer, Plan
from .._core.spares import Spares
from .._core.workspace import Workspace
from .._layers.config import LayerConfig, block_of, initial_weights
from .._layers.context import Tokens
from .._layers.fp8 import Scales, check_fp8, scales_shape
from .._layers.masks import MaskForm, mask_form
from .._layers.memory import Sizes
from .._layers.stack import EMBED, EMBED_BACKWARD, Stack, StackPlan, layer_prefixes, stack_shapes
from .._layers.weights import Tensors

_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)
_OFFSETS_AT = 4  # one upload carries the dropout key and, from this aligned position, the offsets


class _Shape(NamedTuple):
    tokens: int
    sequences: int
    max_length: int
    mask: tuple[int, ...]  # prepared
    training: bool


class _Bound(NamedTuple):
    stack: Stack
    header: Array
    key: Array
    offsets: Array
    mask: Array


class _Pending(NamedTuple):
    """What backward needs of the last forward pass. An empty batch has no stack."""

    x: Array
    run: tuple[Stack, Tokens] | None
    lender: object = None  # the user's array, if `x` is on its memory
    storage: object = None  # the lender's at that time


@fixed("config", "num_layers")
class Encoder(Model):
    """A stack of `num_layers` transformer layers. Parameters are named `layers.<depth>.<name>`.

    It starts in training mode, with weights drawn from `seed`. Dropout is a function of `seed` and
    `passes`, the number of training passes so far; set both to repeat or resume a run.
    A CUDA graph that is captured around `forward` replays that one pass's dropout, and is valid until
    a larger batch moves the workspace.
    """

    _CONNECTED = "_turns", "_blocks", "_weights", "_workspace", "_spares", "_awaiting"

    def __init__(
        self,
        config: LayerConfig,
        num_layers: int = 12,
        backend: str | Backend | None = None,
        dtype: object = "float32",
        seed: int = 0,
        *,
        initializer_range: float = 0.02,
        adjust_init_range: bool = False,
    ) -> None:
        if not isinstance(config, LayerConfig):
            raise TypeError(f"config: got a {type(config).__name__}, expected a LayerConfig")
        super().__init__(backend, dtype, seed)
        self.config = config
        self.num_layers = checks.as_integer("num_layers", num_layers, 1, MAX_LAYERS)
        deviation = checks.as_number("initializer_range", initializer_range, 0)
        depth = self.num_layers * checks.as_flag("adjust_init_range", adjust_init_range)

        if config.fp8:
            check_fp8(self.backend, block_of(config), self.dtype)

        prefixes, random = self._prefixes(), np.random.default_rng(self.seed)
        self.params = Parameters(
            self.backend, self.dtype, stack_shapes([block_of(config)] * self.num_layers, prefixes)
        )
        self.params.fill(
            (prefix + name, values)
            for prefix in prefixes
            for name, values in initial_weights(config, random, deviation, depth).items()
        )
        if config.fp8:
            # With no copies of the weights: a captured `forward` could not see that they are stale.
            self.params.start_fp8(scales_shape(self.num_layers), {})
        self._connect()

    def _connect(self) -> None:
        self._turns = self.params.turns
        block, tensors = block_of(self.config), Tensors(self.params.kernel_weights, self.params.kernel_grads)
        self._blocks = [block] * self.num_layers
        self._weights = [tensors.block(block, prefix) for prefix in self._prefixes()]
        self._workspace: Workspace[_Bound] = Workspace(self.backend)
        self._spares = Spares(self.backend)
        self._awaiting: Awaiting[_Pending] = Awaiting(
            self._turns, "a forward pass in training mode before each call"
        )

    def _prefixes(self) -> list[str]:
        return layer_prefixes(self.num_layers)

    def __repr__(self) -> str:
        config, layers = self.config, f"{self.num_layers} layer{'s' * (self.num_layers > 1)}"
        return (
            f"<{type(self).__name__}: {layers}, hidden {config.hidden_size}, {config.num_heads} heads,"
            f" {'pre' if config.pre_layer_norm else 'post'}-LN, {self.params.count:,} parameters,"
            f" {self.dtype}{' with FP8' * config.fp8} on {self.backend.spec},"
            f" {'training' if self.training else 'eval'} mode>"
        )

    def workspace_size(self, batch_size: int, seq_length: int) -> int:
        """Bytes of workspace for this batch in the current mode, with at most a mask of keys."""
        batch = checks.as_integer("batch_size", batch_size, 0)
        length = checks.as_integer("seq_length", seq_length, 0)
        return (
            self._plan(self._shape(batch * length, batch, length, None, self.training))[0].size
            if batch * length
            else 0
        )

    @exclusive
    def forward(
        self, x: object, mask: object = None, *, lengths: Sequence[int] | None = None, out: object = None
    ) -> Array:
        """The output for `x`: [batch, sequence, hidden], or [tokens, hidden] packed by `lengths`.

        A bool or integer `mask` says which keys to keep ([batch, sequence] or 4-D); a 4-D float one is
        added to the scores. In training mode `x` is kept, not copied: leave it as it is until `backward`.
        """
        backend, spares, hidden, training = self.backend, self._spares, self.config.hidden_size, self.training
        axes = ("batch", "sequence", hidden) if lengths is None else ("tokens", hidden)
        source, on_device = self._checked("x", x, axes)
        tokens = source.size // hidden
        sizes, longest = self._checked_lengths(source.shape, lengths, mask)
        form = None
        if mask is not None:
            given, mask_on_device = checks.locate(backend, "mask", mask)
            form = mask_form(
                "mask", given.shape, given.dtype in FLOATS, self._blocks[0].attention, len(sizes), longest
            )
        result = self._result(out, source.shape)
        self._awaiting.drop()
        if not tokens:
            if training:
                self._awaiting.keep(_Pending(source, None))
            return result

        bound = self._bind(self._shape(tokens, len(sizes), longest, form, training))
        header = np.zeros(bound.header.size, _INT32)
        np.cumsum(sizes, out=header[_OFFSETS_AT + 1 :])
        if training:
            header[:2] = dropout_key(self.seed, self.passes).view(_INT32)
        backend.upload(header, bound.header)
        if form is not None:
            self._prepare_mask(given, mask_on_device, form, longest, bound.mask)
        shared = Tokens(bound.offsets, longest, bound.mask if form else None, bound.key if training else None)
        self.params.refresh()
        if training and self.config.fp8:
            self._turns.rescalings += 1

        overwritten = on_device and (
            self.params.among_gradients(source)
            or (out is not None and checks.may_overlap(backend, source, result))
        )
        kept = spares.plain("x", source, on_device, overwritten)
        target = result if out is None or checks.is_plain(backend, result) else spares.like("out", result)
        bound.stack.forward(
            self._weights, shared, kept.reshape(tokens, hidden), target.reshape(tokens, hidden)
        )
        spares.copy(target, result)
        hand_back(backend, x, mask, out)
        if training:
            self.passes += 1
            lender = x if on_device and kept is source else None
            self._awaiting.keep(_Pending(kept, (bound.stack, shared), lender, storage_of(lender)))
        return result

    __call__ = forward

    @exclusive
    def backward(self, dy: object, *, out: object = None, accumulate: bool = False) -> Array:
        """The gradient of the last `forward`'s input. `grads` are overwritten, or added to."""
        backend, spares = self.backend, self._spares
        x, run, lender, storage = self._awaiting.get()
        if storage_of(lender) != storage:
            raise RuntimeError("backward: x has been resized or given other memory; run forward again")
        source, on_device = self._checked("dy", dy, x.shape)
        accumulate = checks.as_flag("accumulate", accumulate)
        result = target = self._result(out, x.shape)
        if run is None:
            self._awaiting.finish()
            if not accumulate:
                with backend.operations() as ops:
                    ops.zero(self.params.flat_grad)
            return result

        source = spares.plain("dy", source, on_device, on_device and self.params.among_gradients(source))
        if out is not None and (
            not checks.is_plain(backend, result)
            or checks.may_overlap(backend, result, source)
            or checks.may_overlap(backend, result, x)
        ):
            target = spares.like("out", result)
        self._awaiting.finish()
        (stack, shared), rows = run, (-1, self.config.hidden_size)
        stack.backward(
            self._weights, shared, x.reshape(rows), source.reshape(rows), target.reshape(rows), accumulate
        )
        spares.copy(target, result)
        hand_back(backend, lender, dy, out)
        return result

    # Checks

    def _checked(self, name: str, value: object, shape: Sequence[int | str]) -> tuple[Array, bool]:
        array, on_device = checks.locate(self.backend, name, value)
        if isinstance(value, list | tuple):  # plain numbers have no type to get wrong
            array = array.astype(self.dtype)
        checks.check_shape(name, array, shape)
        checks.check_dtype(name, array, self.dtype)
        return array, on_device

    def _checked_lengths(
        self, shape: Sequence[int], lengths: object, mask: object
    ) -> tuple[NDArray[Any], int]:
        """Each sequence's length and the longest, for an `x` of this shape."""
        if lengths is None:
            check_batch("x", self.config.num_heads, shape[0] * shape[1], shape[0], shape[1])
            return np.full(shape[0], shape[1]), shape[1]
        if mask is not None:
            raise ValueError(
                "mask: got one together with lengths, expected none: packed tokens have no padding"
            )
        sizes = checks.as_lengths(self.backend, lengths, shape[0], "x")
        longest = int(sizes.max(initial=0))
        check_batch("x", self.config.num_heads, shape[0], len(sizes), longest)
        return sizes, longest

    def _result(self, out: object, shape: Sequence[int]) -> Array:
        if out is None:
            return allocate(self.backend, shape, self.dtype, FOR_A_RESULT)
        array = checks.writable(self.backend, "out", out)
        checks.check_shape("out", array, shape)
        checks.check_dtype("out", array, self.dtype)
        if self.params.among_weights(array) or self.params.among_gradients(array):
            raise ValueError("out: got a view of this model's params or grads, expected a separate array")
        return array

    # The workspace

    def _prepare_mask(self, mask: Array, on_device: bool, form: MaskForm, length: int, out: Array) -> None:
        if form.given[3] != length:  # one value for all keys, which is too rare to deserve a kernel
            host = self.backend.to_numpy(mask) if on_device else mask
            mask, on_device = np.broadcast_to(host, (*form.given[:3], length)), False
        if not on_device:
            mask = self._spares.plain("mask", mask, False)
        with self.backend.operations() as ops:
            ops.prepare_mask(mask.reshape(*form.given[:3], length), form.causal, out)

    def _shape(
        self, tokens: int, sequences: int, longest: int, form: MaskForm | None, training: bool
    ) -> _Shape:
        """A dense batch always has room for a mask of keys, so that giving one moves nothing."""
        if form is None and tokens == sequences * longest:
            form = mask_form(
                "mask", (sequences, longest), False, self._blocks[0].attention, sequences, longest
            )
        return _Shape(tokens, sequences, longest, form.prepared if form else (0,), training)

    def _plan(self, shape: _Shape) -> tuple[Plan, StackPlan]:
        sizes = Sizes(shape.tokens, shape.sequences, shape.max_length, self.dtype)
        blocks = [block._replace(fp8=block.fp8 and shape.training) for block in self._blocks]
        stack = StackPlan(self.backend, blocks, sizes, self.num_layers if shape.training else 0)
        header = Buffer("header", (_OFFSETS_AT + shape.sequences + 1,), _INT32, EMBED, EMBED_BACKWARD)
        mask = Buffer("mask", shape.mask, wide(self.dtype), EMBED, EMBED_BACKWARD)
        return Plan([*stack.buffers, header, mask]), stack

    def _bind(self, shape: _Shape) -> _Bound:
        if (bound := self._workspace.get(shape)) is not None:
            return bound
        plan, stack = self._plan(shape)
        self._workspace.reserve(plan.size, FOR_TRAINING if shape.training else FOR_INFERENCE)

        def build(views: dict[str, Array]) -> _Bound:
            header = views["header"]
            key = self.backend.view(header, 0, (2,), _UINT32)
            bound = Stack(stack, views, Scales(self.params.fp8_scales))
            return _Bound(bound, header, key, header[_OFFSETS_AT:], views["mask"])

        return self._workspace.bind(shape, plan, build)


class TransformerLayer(Encoder):
    """One transformer layer, with DeepSpeed's twelve parameter names and layouts. See `Encoder`."""

    def __init__(
        self,
        config: LayerConfig,
        backend: str | Backend | None = None,
        dtype: object = "float32",
        seed: int = 0,
        *,
        initializer_range: float = 0.02,
    ) -> None:
        super().__init__(
            config, 1, backend=backend, dtype=dtype, seed=seed, initializer_range=initializer_range
        )

    def _prefixes(self) -> list[str]:
        return [""]
