"""The small records that operations take beside their arrays."""

import hashlib
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from ._dtypes import DType

#: A back end's own array: NumPy, CuPy or dpnp. Code above the back ends uses only `shape`, `ndim`,
#: `size`, `dtype` (a NumPy dtype), `reshape` and slices of the first axis.
Array: TypeAlias = Any

Activation: TypeAlias = Literal["gelu_tanh", "gelu_erf", "tanh", "relu", "silu"]

#: What models other than BERT need of `Operations`. A back end lists those that it has, and gets no others.
Feature: TypeAlias = Literal[
    "no_bias",  # None for a bias, a norm's shift, and their gradients
    "rms_norm",  # `Norm.centred`
    "silu",
    "gated",  # `linear_gated` and `linear_grad_gated`
    "rotary",  # `linear_rotary` and `Attention.rotary`
    "head_norm",  # `HeadNorm` and `head_norm_backward`
    "window",  # `Attention.window`
    "grouped_heads",  # `Attention.group`
    "distance_bias",  # `Attention.distance_bias`
    "distance_qk",  # `Attention.distance_qk`
]
FEATURES: frozenset[Feature] = frozenset(get_args(Feature))

#: Rows of a prepared mask are padded with -inf to a multiple of this, so that tiles need no bounds.
MASK_PADDING = 128


class Extent(NamedTuple):
    """The sizes that decide how much scratch memory one block of operations may need.

    Products in the block have at most `tokens` rows, and map between at most `hidden` and at most
    max(3 * hidden, inner) columns. So `hidden` covers all heads, and `inner` both halves of a gated product.
    """

    tokens: int
    sequences: int
    max_length: int
    hidden: int
    heads: int
    inner: int
    dtype: DType
    head_size: int = 0  # if it is not hidden / heads
    features: frozenset[Feature] = frozenset()  # those that the block uses
    fp8: bool = False  # whether its products take `Fp8`

    @property
    def head(self) -> int:
        return self.head_size or self.hidden // self.heads


class Dropout(NamedTuple):
    """One dropout site. `rawkernels.numpy.dropout` defines the bits that every back end must draw."""

    probability: float  # above 0 and below 1; operations take None for no dropout
    key: Array  # uint32[2] in device memory, so that a graph sees each step's own
    site: int

    @property
    def threshold(self) -> int:
        """The probability in units of 2⁻³²."""
        return min(round(self.probability * 2**32), 2**32 - 1)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.probability)


def dropout_key(seed: int, step: int) -> NDArray[np.uint32]:
    """The contents of `Dropout.key` for one forward pass."""
    digest = hashlib.blake2b(f"{seed} {step}".encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u4").copy()


class Rotary(NamedTuple):
    """Rotary positions, for heads of an even size d. For c < d / 2, and (u, w) = (x[c], x[c + d / 2]):

        (u, w) becomes (u cos a - w sin a, w cos a + u sin a),  a = position · frequencies[c]

    The angle is rounded to float32, as in Transformers. It is below 2²¹.
    """

    positions: Array  # int32[tokens]
    frequencies: Array  # float32[d / 2]


class HeadNorm(NamedTuple):
    """An RMS norm of each head of q and of k."""

    query_gain: Array  # [head size]
    key_gain: Array
    eps: float


class Attention(NamedTuple):
    """Who attends to whom among packed tokens.

    For query i and key j of a sequence, the two arrays by distance are read at row r = max_length + i - j.
    They have 2 · max_length rows and the activations' type. Buckets are thus the caller's affair, and a
    tile of scores needs one band of rows. Either comes without the other, `causal`, `window`, `group`
    and `rotary`.
    """

    offsets: Array  # int32[sequences + 1], from 0 to the number of tokens; sequences may be empty
    max_length: int  # no sequence is longer; it need not be reached
    heads: int
    causal: bool = False
    mask: Array | None = None  # from `Operations.prepare_mask`; all lengths then equal `max_length`
    dropout: Dropout | None = None
    window: int | None = None  # a query sees the keys with |i - j| ≤ window
    group: int = 1  # head h uses key-value head h // group
    rotary: Rotary | None = None  # by which `linear_rotary` turns q and k, and backward turns back
    distance_bias: Array | None = None  # [rows, heads], added to the scaled scores
    distance_qk: Array | None = None  # [rows, 2 · heads · d], Q and then K: see `Operations.attention`
    any_order: bool = False  # whether backward may sum in an order that changes from run to run

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    def head_size(self, qkv: Array) -> int:
        return int(qkv.shape[1]) // (self.heads + 2 * self.kv_heads)


class Norm(NamedTuple):
    """A LayerNorm over the last axis: biased variance, `eps` inside the root."""

    gain: Array
    shift: Array | None
    eps: float
    centred: bool = True  # otherwise the mean counts as 0, which makes it an RMS norm


#: Named as in Sentence Transformers. A mode's position is its code in kernels.
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
POOLING_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)


class Spans(NamedTuple):
    """The tokens that pooling sees: those of each sequence, less the first few."""

    offsets: Array  # as in `Attention`
    skipped: Array | None = None  # int32[sequences], such as a prompt's length; it may pass a sequence's end


CellLoss: TypeAlias = Literal["binary_cross_entropy", "squared_error"]

#: `Operations.l2_normalize` divides by no less, as in PyTorch.
LEAST_LENGTH = 1e-12

#: One tensor of a multi-tensor update, as addresses of `size` contiguous values; 0 means absent.
#: Addresses are aligned only to their item size. A `*_type` is a position in `_dtypes.FLOATS`.
TENSOR_ROW = np.dtype(
    [
        ("grad", "u8"),
        ("param", "u8"),
        ("m", "u8"),
        ("v", "u8"),
        ("v_max", "u8"),  # AMSGrad's running maximum of v, which then takes v's place in the update
        ("working", "u8"),  # receives a rounded copy of the new `param`
        ("step", "u8"),  # one float32: how many updates this tensor has had
        ("size", "i8"),
        ("grad_type", "u2"),
        ("param_type", "u2"),
        ("moment_type", "u2"),
        ("working_type", "u2"),
    ]
)


class Update(NamedTuple):
    """What Adam and LAMB share. The arrays are in device memory, and all but the last hold one value."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool = True
    step: int = 0  # the number of this update, for rows that have no counter of their own
    grad_factor: float = 1.0  # multiplies gradients; -1 maximizes
    lr_scale: Array | None = None  # float32, multiplies `lr`
    grad_scale: Array | None = None  # float32, divides gradients
    skip: Array | None = None  # any type; if any bit is set, nothing changes, counters included
    # Bytes, `_tables.blanks_size` of them, in which Adam may note the moments that are still zero, so as not
    # to move those. They belong to one table, whose working copies are up to date, and are zeroed at first
    # and whenever anything else writes its moments.
    blanks: Array | None = None


class LossScaling(NamedTuple):
    """The rule of a dynamic loss scale, which `Operations.check_gradients` applies."""

    window: int = 1000  # clean steps in a row after which the scale doubles
    hysteresis: int = 2  # overflows since the last doubling at which it starts to halve
    minimum: float = 1.0


#: Positions in the float32 array that `Operations.check_gradients` maintains.
LOSS_SCALE, GRAD_SCALE, SKIP, GRAD_NORM, CLEAN_STEPS, OVERFLOWS, SKIPPED_STEPS = range(7)
GRADIENT_STATE_SIZE = 8
