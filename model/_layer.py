"""The public layer and stack of layers: checks, copies where needed, and the workspace."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rawkernels import _checks as checks
from rawkernels._backend import Backend
from rawkernels._dtypes import FLOATS, DType, wide
from rawkernels._records import Array, dropout_key
from rawkernels._select import get_backend

from ._layer_config import LayerConfig, initial_weights
from ._layer_core import Tokens
from ._layer_memory import BYTE, layer_extent
from ._masks import MaskForm, mask_form
from ._parameters import Parameters
from ._planner import Buffer, Plan
from ._stack import EMBED, EMBED_BACKWARD, Stack, StackPlan, layer_prefixes, per_layer, stack_shapes
from ._workspace import Workspace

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


class Encoder:
    """A stack of `num_layers` transformer layers. Parameters are named `layers.<depth>.<name>`.

    It starts in training mode, with weights drawn from `seed`. Dropout is a function of `seed` and
    `passes`, the number of training passes so far; set both to repeat or resume a run.
    A CUDA graph that is captured around `forward` replays that one pass's dropout.
    """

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
        self.config = config
        self.num_layers = checks.as_integer("num_layers", num_layers, 1)
        self.backend = get_backend(backend)
        self.dtype = checks.as_compute_dtype(self.backend, dtype)
        self.seed, self.passes, self.training = checks.as_integer("seed", seed, 0), 0, True
        deviation = checks.as_number("initializer_range", initializer_range, 0)
        depth = self.num_layers * checks.as_flag("adjust_init_range", adjust_init_range)

        prefixes, random = self._prefixes(), np.random.default_rng(self.seed)
        self.params = Parameters(self.backend, self.dtype, stack_shapes(config, prefixes))
        for prefix in prefixes:
            weights = initial_weights(config, random, deviation, depth)
            self.params.load_state_dict({prefix + name: w for name, w in weights.items()}, strict=False)
        self._weights = per_layer(self.params.kernel_weights, config, prefixes)
        self._grads = per_layer(self.params.kernel_grads, config, prefixes)
        self._workspace: Workspace[_Bound] = Workspace(self.backend)
        self._spares: dict[str, Array] = {}
        self._pending: _Pending | None = None

    def _prefixes(self) -> list[str]:
        return layer_prefixes(self.num_layers)

    def __repr__(self) -> str:
        config, layers = self.config, f"{self.num_layers} layer{'s' * (self.num_layers > 1)}"
        return (
            f"<{type(self).__name__}: {layers}, hidden {config.hidden_size}, {config.num_heads} heads,"
            f" {'pre' if config.pre_layer_norm else 'post'}-LN, {self.params.count:,} parameters,"
            f" {self.dtype} on {self.backend.spec}, {'training' if self.training else 'eval'} mode>"
        )

    @property
    def grads(self) -> Mapping[str, Array]:
        """The gradients by name, as views that `backward` overwrites. They are float32 in a 16-bit model."""
        return self.params.grads

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the master weights, as NumPy arrays."""
        return self.params.state_dict()

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> None:
        """Set the weights from floating-point arrays of any library. On an error none has changed."""
        self.params.load_state_dict(state, strict)

    def train(self, mode: bool = True) -> Self:
        self.training = checks.as_flag("mode", mode)
        return self

    def eval(self) -> Self:
        """Turn dropout off, and keep nothing for backward."""
        return self.train(False)

    def workspace_size(self, batch_size: int, seq_length: int) -> int:
        """Bytes of workspace for this batch in the current mode, with at most a mask of keys."""
        batch = checks.as_integer("batch_size", batch_size, 0)
        length = checks.as_integer("seq_length", seq_length, 0)
        return self._plan(self._shape(batch * length, batch, length, None))[0].size if batch * length else 0

    def forward(
        self, x: object, mask: object = None, *, lengths: Sequence[int] | None = None, out: object = None
    ) -> Array:
        """The output for `x`: [batch, sequence, hidden], or [tokens, hidden] packed by `lengths`.

        A bool or integer `mask` says which keys to keep ([batch, sequence] or 4-D); a 4-D float one is
        added to the scores. In training mode `x` is kept, not copied: leave it as it is until `backward`.
        """
        backend, hidden = self.backend, self.config.hidden_size
        axes = ("batch", "sequence", hidden) if lengths is None else ("tokens", hidden)
        source, on_device = self._checked("x", x, axes)
        tokens = source.size // hidden
        sizes = (
            np.full(*source.shape[:2]) if lengths is None else self._checked_lengths(lengths, mask, tokens)
        )
        longest = source.shape[1] if lengths is None else int(sizes.max(initial=0))
        form = None
        if mask is not None:
            given, mask_on_device = checks.locate(backend, "mask", mask)
            form = mask_form("mask", given.shape, given.dtype in FLOATS, self.config, len(sizes), longest)
        result = self._result(out, source.shape)
        self._pending = None
        if not tokens:
            self._pending = _Pending(source, None) if self.training else None
            return result

        bound = self._bind(self._shape(tokens, len(sizes), longest, form))
        header = np.zeros(bound.header.size, _INT32)
        np.cumsum(sizes, out=header[_OFFSETS_AT + 1 :])
        if self.training:
            header[:2] = dropout_key(self.seed, self.passes).view(_INT32)
            self.passes += 1
        backend.upload(header, bound.header)
        if form is not None:
            self._prepare_mask(given, mask_on_device, form, longest, bound.mask)
        shared = Tokens(
            bound.offsets, longest, bound.mask if form else None, bound.key if self.training else None
        )
        self.params.refresh()

        overwritten = out is not None and on_device and checks.may_overlap(backend, source, result)
        source = self._plain("x", source, on_device, overwritten)
        target = result if out is None or checks.is_plain(backend, result) else self._spare("out", result)
        bound.stack.forward(shared, source.reshape(tokens, hidden), target.reshape(tokens, hidden))
        self._copy(target, result)
        if self.training:
            self._pending = _Pending(source, (bound.stack, shared))
        return result

    __call__ = forward

    def backward(self, dy: object, *, out: object = None, accumulate: bool = False) -> Array:
        """The gradient of the last `forward`'s input. `grads` are overwritten, or added to."""
        if self._pending is None:
            raise RuntimeError("backward: expected a forward pass in training mode before each call")
        backend, (x, run) = self.backend, self._pending
        source, on_device = self._checked("dy", dy, x.shape)
        accumulate = checks.as_flag("accumulate", accumulate)
        result = self._result(out, x.shape)
        self._pending = None
        if run is None:
            if not accumulate:
                with backend.operations() as ops:
                    ops.zero(self.params.flat_grad)
            return result

        source, target = self._plain("dy", source, on_device), result
        if out is not None and (
            not checks.is_plain(backend, result)
            or checks.may_overlap(backend, result, source)
            or checks.may_overlap(backend, result, x)
        ):
            target = self._spare("out", result)
        (stack, shared), rows = run, (-1, self.config.hidden_size)
        stack.backward(
            shared, x.reshape(rows), source.reshape(rows), target.reshape(rows), self._grads, accumulate
        )
        self._copy(target, result)
        return result

    # Checks

    def _checked(self, name: str, value: object, shape: Sequence[int | str]) -> tuple[Array, bool]:
        array, on_device = checks.locate(self.backend, name, value)
        if isinstance(value, list | tuple):  # plain numbers have no type to get wrong
            array = array.astype(self.dtype)
        checks.check_shape(name, array, shape)
        checks.check_dtype(name, array, self.dtype)
        return array, on_device

    def _checked_lengths(self, lengths: object, mask: object, tokens: int) -> NDArray[Any]:
        if mask is not None:
            raise ValueError(
                "mask: got one together with lengths, expected none: packed tokens have no padding"
            )
        sizes = checks.host_integers(self.backend, "lengths", lengths).astype(np.int64)
        checks.check_shape("lengths", sizes, ("sequences",))
        if sizes.min(initial=0) < 0:
            raise ValueError(f"lengths: got {sizes.min()}, expected no negative length")
        if sizes.sum() != tokens or sizes.max(initial=0) > tokens:
            raise ValueError(
                f"lengths: got a sum of {sum(sizes.tolist())}, expected the {tokens} tokens of x"
            )
        return sizes

    def _result(self, out: object, shape: Sequence[int]) -> Array:
        if out is None:
            return self.backend.empty(shape, self.dtype)
        array = checks.writable(self.backend, "out", out)
        checks.check_shape("out", array, shape)
        checks.check_dtype("out", array, self.dtype)
        return array

    # Arrays that kernels cannot take as they are go through spares, which are kept for the next call.

    def _spare(self, role: str, like: Array) -> Array:
        dtype: DType = like.dtype
        size = math.prod(like.shape) * dtype.itemsize
        if role not in self._spares or self._spares[role].size < size:
            self._spares[role] = self.backend.empty(size, BYTE)
        return self.backend.view(self._spares[role], 0, like.shape, dtype)

    def _copy(self, source: Array, target: Array) -> None:
        if source is not target:
            with self.backend.operations() as ops:
                ops.copy(source, target)

    def _plain(self, role: str, array: Array, on_device: bool, force_copy: bool = False) -> Array:
        if on_device and not force_copy and checks.is_plain(self.backend, array):
            return array
        spare = self._spare(role, array)
        if on_device:
            self._copy(array, spare)
        else:
            self.backend.upload(np.ascontiguousarray(array), spare)
        return spare

    def _prepare_mask(self, mask: Array, on_device: bool, form: MaskForm, length: int, out: Array) -> None:
        if form.given[3] != length:  # one value for all keys, which is too rare to deserve a kernel
            host = self.backend.to_numpy(mask) if on_device else mask
            mask, on_device = np.broadcast_to(host, (*form.given[:3], length)), False
        if not on_device:
            mask = self._plain("mask", mask, False)
        with self.backend.operations() as ops:
            ops.prepare_mask(mask.reshape(*form.given[:3], length), form.causal, out)

    # The workspace

    def _shape(self, tokens: int, sequences: int, longest: int, form: MaskForm | None) -> _Shape:
        """A dense batch always has room for a mask of keys, so that giving one moves nothing."""
        if form is None and tokens == sequences * longest:
            form = mask_form("mask", (sequences, longest), False, self.config, sequences, longest)
        return _Shape(tokens, sequences, longest, form.prepared if form else (0,), self.training)

    def _plan(self, shape: _Shape) -> tuple[Plan, StackPlan]:
        extent = layer_extent(self.config, self.dtype, shape.tokens, shape.sequences, shape.max_length)
        stack = StackPlan(self.backend, self.config, self.num_layers, extent, shape.training)
        header = Buffer("header", (_OFFSETS_AT + shape.sequences + 1,), _INT32, EMBED, EMBED_BACKWARD)
        mask = Buffer("mask", shape.mask, wide(self.dtype), EMBED, EMBED_BACKWARD)
        return Plan([*stack.buffers, header, mask]), stack

    def _bind(self, shape: _Shape) -> _Bound:
        if (bound := self._workspace.get(shape)) is not None:
            return bound
        plan, stack = self._plan(shape)

        def build(views: dict[str, Array]) -> _Bound:
            header = views["header"]
            key = self.backend.view(header, 0, (2,), _UINT32)
            return _Bound(
                Stack(stack, views, self._weights), header, key, header[_OFFSETS_AT:], views["mask"]
            )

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
