"""Training in FP8: its speed against the faster of PyTorch in bf16 and with torchao, and its quality."""

from .inputs import BASE, LARGE
from .plan import Case, Row, faster, ours, peer

_PEERS = "best PyTorch, bf16 or FP8"
_BF16 = ("bf16",), "ours in bf16"

_STEP_BASE = Case(
    "fp8-base",
    "fp8",
    {
        "ours": ours("fp8:masked_lm_step", shape=BASE),
        "bf16": ours("steps:masked_lm_step", shape=BASE, fp32_twin=False),
        "cudnn": peer("pytorch:masked_lm_step", 3, shape=BASE, kernel="cudnn"),
        "flash": peer("pytorch:masked_lm_step", 3, shape=BASE, kernel="flash"),
        "torchao": peer("torchao:masked_lm_step", 3, shape=BASE, kernel="cudnn"),
    },
    (
        faster(f"FP8, BERT-base step, {BASE}", 1.75, "cudnn", "flash", "torchao", name=_PEERS),
        faster(
            "FP8, BERT-base step, over 20 s",
            1.7,
            "cudnn",
            "flash",
            "torchao",
            name=_PEERS,
            fact="sustained_ms",
        ),
        Row(f"FP8, BERT-base step, {BASE}", "ms", "ours", *_BF16, "speed-up"),
        Row("FP8, BERT-base step, peak memory", "peak_gb", "ours", *_BF16, "ratio", at_most=1),
    ),
    gigabytes=50,
    prepare_seconds=150,
    sustain_seconds=20,
)


def _step_large(name: str, module: str, against: str) -> Case:
    """The card has no room for both peers at once."""
    sides = {
        "ours": ours("fp8:masked_lm_step", shape=LARGE),
        "peer": peer(f"{module}:masked_lm_step", 3, shape=LARGE, kernel="cudnn"),
    }
    row = faster(f"FP8, BERT-large step, {LARGE}", 1.6, "peer", name=against)
    return Case(name, "fp8", sides, (row,), gigabytes=58, prepare_seconds=200)


_BANKING77 = Case(
    "fp8-banking77",
    "fp8",
    {"ours": ours("fp8:banking77", fp8=True), "bf16": ours("fp8:banking77", fp8=False)},
    (Row("FP8, Banking77's accuracy", "accuracy_percent", "ours", *_BF16, "difference", at_least=-0.3),),
    gigabytes=4,
    prepare_seconds=40,
)

_WIKITEXT2 = Case(
    "fp8-wikitext2",
    "fp8",
    {"ours": ours("fp8:wikitext2", fp8=True), "bf16": ours("fp8:wikitext2", fp8=False)},
    (
        Row(
            "FP8, WikiText-2's held-out loss after 1,000 steps",
            "eval_loss",
            "ours",
            *_BF16,
            "ratio",
            at_most=1.01,
        ),
    ),
    gigabytes=18,
    prepare_seconds=60,
)

FP8_CASES = (
    _STEP_BASE,
    _step_large("fp8-large", "pytorch", "compiled PyTorch with cuDNN"),
    _step_large("fp8-large-torchao", "torchao", "the same with torchao's FP8"),
    _BANKING77,
    _WIKITEXT2,
)
