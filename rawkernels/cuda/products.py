"""Matrix products by name, and the stored choice of kernel for each."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .._files import writing
from .._records import Activation, Array, Attention, Dropout, HeadNorm, Norm
from .compiler import cache_folder

#: forward: a bᵀ;  grad_input: a b;  grad_weight: aᵀ b
Kind = Literal["forward", "grad_input", "grad_weight"]

#: Microseconds, by the names of product and kernel.
Times = dict[str, dict[str, float]]

_LOCK_SECONDS = 10

_SIZE, _TYPE = r"([1-9]\d*)", "(float32|float16|bfloat16)"
_NAME = re.compile(
    rf"(forward|grad_input|grad_weight) {_SIZE}x{_SIZE}x{_SIZE} {_TYPE}(?:>{_TYPE})?"
    "( bias)?( add)?(?: (gelu_tanh|gelu_erf|tanh|relu|silu))?( extra)?( dropout)?( norm)?"
    rf"( gated)?(?: rotary:{_SIZE})?( fp8)?"
)


class Product(NamedTuple):
    """All that the choice of kernel may depend on. The bare product is [rows, columns]."""

    kind: Kind
    rows: int
    columns: int
    inner: int
    dtype: str
    out_dtype: str
    bias: bool = False
    add: bool = False
    activation: Activation | None = None
    second_output: bool = False  # whether `Operands.second_output` is written; "extra" in a name
    dropout: bool = False
    norm: bool = False  # of rows, or with `rotary` of heads
    gated: bool = False  # forward then writes half as many columns, and grad_input twice as many
    rotary: int = 0  # the size of the heads that are turned
    fp8: bool = False  # whether the factors are codes, which lie as forward's do whatever the kind

    def __str__(self) -> str:
        types = self.dtype if self.dtype == self.out_dtype else f"{self.dtype}>{self.out_dtype}"
        parts = "bias" * self.bias, "add" * self.add, self.activation, "extra" * self.second_output
        last = "dropout" * self.dropout, "norm" * self.norm, "gated" * self.gated
        words = filter(
            None, (*parts, *last, f"rotary:{self.rotary}" if self.rotary else "", "fp8" * self.fp8)
        )
        return " ".join([self.kind, f"{self.rows}x{self.columns}x{self.inner}", types, *words])

    @classmethod
    def parse(cls, name: str) -> "Product":
        """The inverse of `str`."""
        match: Any = _NAME.fullmatch(" ".join(name.split()))
        if not match:
            raise ValueError(
                f"product: got {name!r}, expected such as 'forward 16384x2304x768 bfloat16 bias'"
            )
        kind, rows, columns, inner, dtype, out_dtype, bias, add, activation, *rest = match.groups()
        (second_output, dropout, norm, gated), (rotary, fp8) = map(bool, rest[:4]), rest[4:]
        parts = bool(bias), bool(add), activation, second_output, dropout, norm, gated, int(rotary or 0)
        return cls(kind, int(rows), int(columns), int(inner), dtype, out_dtype or dtype, *parts, bool(fp8))

    @property
    def residual(self) -> bool:
        """Whether it is `linear_add_norm`."""
        return self.kind == "forward" and self.add

    @property
    def unsized(self) -> "Product":
        """What a kernel is compiled for."""
        return self._replace(rows=0, columns=0, inner=0)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * self.inner


class Operands(NamedTuple):
    a: Array
    b: Array
    out: Array
    bias: Array | None = None
    add: Array | None = None
    preactivation: Array | None = None  # for an activation or `head_norm`: forward writes it for backward
    rebuilt: Array | None = None  # the activation's output, which grad_input writes
    dbias: Array | None = None
    accumulate: bool = False  # into `dbias`
    dropout: Dropout | None = None  # between `bias` and `add`, or after a gate
    norm: Norm | None = None  # from `out` to `normed`
    normed: Array | None = None
    stats: Array | None = None
    heads: Attention | None = None  # whose `rotary` turns q and k
    head_norm: HeadNorm | None = None
    scales: tuple[Array, Array] | None = None  # of `a` and `b`, if those are codes

    def with_codes(self, kind: Kind) -> "Operands":
        """In place of factors that are `Fp8`, those of their forms that run along the inner dimension."""
        a = self.a.transposed if kind == "grad_weight" else self.a.codes
        b = self.b.codes if kind == "forward" else self.b.transposed
        return self._replace(a=a, b=b, scales=(self.a.scale, self.b.scale))

    def second_input(self, kind: Kind) -> Array | None:
        """What an epilogue reads beside the product."""
        return self.add if self.add is not None or kind == "forward" else self.preactivation

    def second_output(self, kind: Kind) -> Array | None:
        """What an epilogue writes beside `out`."""
        return self.preactivation if kind == "forward" else self.rebuilt


class Choices:
    """Kernel names by product, in a JSON file for one kind of GPU and one version of cuBLASLt."""

    def __init__(self, setting: str) -> None:
        self.path: Path = cache_folder() / "products" / f"{re.sub(r'[^A-Za-z0-9]+', '-', setting)}.json"
        self.kernels = self._read()

    def _read(self) -> dict[str, str]:
        try:
            stored = json.loads(self.path.read_bytes())
            return {str(product): str(kernel) for product, kernel in stored.items()}
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return {}
        except (OSError, ValueError, AttributeError) as error:
            warnings.warn(f"Ignoring the tuned products in {self.path}: {error}", stacklevel=2)
            return {}

    def ignore(self, product: str) -> None:
        """For a stored name that is no kernel's, as after an upgrade that changed them."""
        kernel = self.kernels.pop(product)
        warnings.warn(f"Ignoring {kernel!r} for {product} in {self.path}: no such kernel", stacklevel=2)

    def store(self, product: str, kernel: str | None) -> None:
        """None returns the product to the fixed rule. What other processes store meanwhile stays."""
        from filelock import FileLock  # slow to import

        def changed(kernels: dict[str, str]) -> dict[str, str]:
            return {name: one for name, one in {**kernels, product: kernel}.items() if one is not None}

        self.kernels = changed(self.kernels)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), _LOCK_SECONDS), writing(self.path, "w") as file:
                json.dump(changed(self._read()), file, indent=2, sort_keys=True)
        except OSError as error:
            warnings.warn(f"Choices of kernels will last only as long as this process: {error}", stacklevel=2)
