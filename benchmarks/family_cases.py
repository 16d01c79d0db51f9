"""A training step of each encoder after BERT."""

from .family_models import BERT, DEBERTA, MODERNBERT, MPNET, QWEN3, Model
from .inputs import Shape
from .plan import Case, Row, faster, ours, peer

_KERNELS = "cudnn", "flash"


def _memory(title: str, at_most: float, *sides: str, name: str = "best PyTorch") -> Row:
    return Row(f"{title}, peak memory", "peak_gb", "ours", sides, name, "ratio", at_most=at_most)


def _modernbert(name: str, shape: Shape, target: float, memory: float | None = None) -> Case:
    model, title = MODERNBERT._replace(shape=shape), f"ModernBERT-base step, {shape}"
    sides = {kernel: peer("families:lean_step", 3, model=model, kernel=kernel) for kernel in _KERNELS}
    rows = faster(title, target, *_KERNELS), *([_memory(title, memory, *_KERNELS)] if memory else [])
    return Case(name, "families", {"ours": ours("families:step", model=model), **sides}, rows, 48, 90)


def _qwen3(kernel: str, name: str) -> Case:
    """The card has no room for both peers at once."""
    sides = {
        "ours": ours("families:step", model=QWEN3),
        kernel: peer("families:lean_step", 3, model=QWEN3, kernel=kernel),
    }
    row = faster("Qwen3-0.6B embed step, 16 pairs of 512", 1.2, kernel, name=f"best PyTorch with {name}")
    return Case(f"qwen3-{kernel}", "families", sides, (row,), 73, 90)


def _patched(name: str, title: str, model: Model) -> Case:
    sides = {
        "ours": ours("torch_adapter:family_step", model=model),
        "transformers": peer("families:transformers_step", model=model),
    }
    row = faster(f"Patched {title} step, {model.shape}", 2, "transformers", name="Transformers")
    return Case(f"torch-{name}", "families", sides, (row,), 50, 30)


_DEBERTA = Case(
    "deberta",
    "families",
    {
        "ours": ours("families:step", model=DEBERTA),
        "compiled": peer("families:transformers_step", 3, model=DEBERTA, compile_layers=True),
    },
    (
        faster(
            f"DeBERTa-v3-base classifier step, {DEBERTA.shape}", 3, "compiled", name="compiled Transformers"
        ),
        _memory("DeBERTa-v3-base classifier step", 0.5, "compiled", name="compiled Transformers"),
    ),
    gigabytes=36,
    prepare_seconds=90,
)

_MPNET = Case(
    "mpnet",
    "families",
    {"ours": ours("families:step", model=MPNET), "bert": ours("families:step", model=BERT)},
    (
        Row(
            f"MPNet-base classifier step, {MPNET.shape}",
            against=("bert",),
            against_name="our BERT-base",
            form="ratio",
            at_most=1.15,
        ),
    ),
    gigabytes=20,
)

FAMILY_CASES = (
    _modernbert("modernbert", Shape(32, 512), 1.5, memory=0.8),
    _modernbert("modernbert-long", Shape(2, 8192), 1.3),
    _DEBERTA,
    _MPNET,
    _qwen3("cudnn", "cuDNN"),
    _qwen3("flash", "Flash"),
    _patched("modernbert", "ModernBERT-base", MODERNBERT),
    _patched("deberta", "DeBERTa-v3-base", DEBERTA),
)
