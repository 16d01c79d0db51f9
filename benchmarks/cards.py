"""The kernels of other cards, forced on this one, against the attention that PyTorch has for those cards.

Both sides use this card's cuBLAS and memory, so they compare kernels, and give no figures for those cards.
"""

from typing import Any

from .inputs import Shape
from .plan import Case, Row, Side, faster, ours, peer

_SHAPES = {"base": Shape(32, 512), "short": Shape(64, 128)}
_PEER_NAMES = {"flash": "PyTorch with Flash", "efficient": "PyTorch with memory-efficient attention"}


def _ours(function: str, architecture: int | None, **arguments: Any) -> Side:
    return ours("cards:forced", side=ours(function, **arguments), architecture=architecture)


def _side_name(architecture: int | None) -> str:
    return f"sm_{architecture}" if architecture else "own"


def _layer(size: str, dtype: str, kernel: str, targets: dict[int | None, float | None]) -> Case:
    """`targets` has the architectures to force; None is this card's own."""
    shape = _SHAPES[size]
    sides = {_side_name(one): _ours("layers:layer", one, shape=shape, dtype=dtype) for one in targets}
    rows = tuple(
        Row(
            f"Layer, {shape}, {dtype}, {_side_name(one)} kernels",
            side=_side_name(one),
            against=(kernel,),
            against_name=_PEER_NAMES[kernel],
            form="speed-up",
            at_least=target,
        )
        for one, target in targets.items()
    )
    sides[kernel] = peer("pytorch:layer", 2, kernel=kernel, shape=shape, dtype=dtype)
    return Case(f"cards-{dtype}-{size}", "cards", sides, rows, len(sides) * (1 + shape.tokens // 8192), 40)


def _attention() -> Case:
    shape = _SHAPES["base"]
    sides = {
        "ours": _ours("layers:attention", 80, shape=shape),
        "flash": peer("pytorch:attention", kernel="flash", shape=shape),
    }
    work = f"Attention with dropout, {shape}, bfloat16, sm_80 kernels"
    return Case("cards-attention", "cards", sides, (faster(work, 1.3, "flash", name="Flash"),), 4)


def _products() -> Case:
    sides, rows = {"mma": _ours("cards:mma_rate", 80)}, []
    for kind, work in ("forward", "Product with GELU"), ("grad_input", "Product with its slope"):
        sides[kind] = _ours("cards:product", 80, shape=_SHAPES["base"], kind=kind, kernel="mma:128x128")
        sides[f"{kind}-apart"] = _ours(
            "cards:product", 80, shape=_SHAPES["base"], kind=kind, kernel="cublaslt:0"
        )
        rows += [
            Row(f"{work}, sm_80 kernel", "ms", kind, (f"{kind}-apart",), "cuBLASLt and a pass", "speed-up"),
            Row(f"{work}, sm_80 kernel, rate", "tflops", kind, ("mma",), "bare mma", "ratio"),
        ]
    return Case("cards-products", "cards", sides, tuple(rows), 6)


_BANKING77 = Case(
    "cards-banking77",
    "cards",
    {"ours": _ours("cards:banking77", 75, dtype="float16", seeds=3)},
    (Row("Banking77, float16, sm_75 kernels, mean of three seeds", "accuracy_percent", at_least=92.2),),
    gigabytes=2,
)

CARD_CASES = (
    *(_layer(size, "float16", "efficient", {75: 1.2}) for size in _SHAPES),
    *(_layer(size, "bfloat16", "flash", {80: 1.25, 86: None}) for size in _SHAPES),
    *(_layer(size, "float32", "efficient", {None: 1.05, 86: None, 75: None}) for size in _SHAPES),
    _attention(),
    _products(),
    _BANKING77,
)
