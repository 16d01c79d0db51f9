"""Every benchmark: its sides, its rows and their targets."""

from typing import Any

from .cards import CARD_CASES
from .family_cases import FAMILY_CASES
from .fp8_cases import FP8_CASES
from .inputs import BASE, LARGE, Shape
from .pipeline_cases import PIPELINE_CASES
from .plan import Case, Row, Side, faster, ours, peer
from .task_cases import TASK_CASES

LONG = Shape(2, 8192)
MEMORY_FLAGS = dict.fromkeys(("normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"), True)

UNMASKED = ("cudnn", "flash")
MASKED = ("cudnn", "efficient")  # PyTorch's Flash attention takes no mask


def _pytorch(function: str, kernels: tuple[str, ...], cores: int = 1, **arguments: Any) -> dict[str, Side]:
    return {kernel: peer(f"pytorch:{function}", cores, kernel=kernel, **arguments) for kernel in kernels}


def _ratio(work: str, side: str, other: str, name: str, **options: Any) -> Row:
    return Row(work, side=side, against=(other,), against_name=name, form="ratio", **options)


def _layer(name: str, shape: Shape, target: float, uneven: bool = False) -> Case:
    kernels = MASKED if uneven else UNMASKED
    sides = {"ours": ours("layers:layer", shape=shape, uneven=uneven)}
    sides |= _pytorch("layer", kernels, shape=shape, uneven=uneven)
    size = f"{shape.batch} sequences of {shape.length // 8} to {shape.length}" if uneven else shape
    other = "best PyTorch, padded" if uneven else "best PyTorch"
    row = faster(f"Layer, {size}, hidden {shape.hidden}", target, *kernels, name=other)
    return Case(f"layer-{name}", "layer", sides, (row,), 4 + shape.tokens // 4096, prepare_seconds=40)


def _layer_without_dropout(name: str, shape: Shape, target: float, stochastic_mode: bool = False) -> Case:
    sides = {"ours": ours("layers:layer", shape=shape, dropout=0.0, stochastic_mode=stochastic_mode)}
    sides |= _pytorch("layer", UNMASKED, shape=shape, dropout=0.0)
    row = faster(f"Layer without dropout, {shape}" + ", stochastic_mode" * stochastic_mode, target, *UNMASKED)
    return Case(f"layer-{name}", "layer", sides, (row,), 8, prepare_seconds=40)


def _attention(name: str, shape: Shape) -> Case:
    sides = {"ours": ours("layers:attention", shape=shape), **_pytorch("attention", UNMASKED, shape=shape)}
    row = faster(f"Attention with dropout, {shape}", 1.3, *UNMASKED, name="cuDNN or Flash")
    return Case(f"attention-{name}", "attention", sides, (row,), 5)


def _inference(name: str, shape: Shape, target: float) -> Case:
    sides = {"ours": ours("layers:inference", shape=shape), **_pytorch("inference", UNMASKED, shape=shape)}
    row = faster(f"12 layers, inference without dropout, {shape}", target, *UNMASKED)
    return Case(f"inference-{name}", "inference", sides, (row,), 4 + shape.tokens // 8192, prepare_seconds=45)


_LAYER_PACKED = Case(
    "layer-packed",
    "layer",
    {
        "ours": ours("layers:layer", shape=BASE, uneven=True, dropout=0.0),
        "packed": peer("pytorch:packed_layer", shape=BASE),
    },
    (faster("The same without dropout, both packed", 1.3, "packed", name="PyTorch with varlen_attn"),),
    gigabytes=6,
    prepare_seconds=40,
)

_LAYER_VARIANTS = Case(
    "layer-variants",
    "variants",
    {
        "ours": ours("layers:layer_with_memory", shape=BASE),
        "fp16": ours("layers:layer", shape=BASE, dtype="float16"),
        "post-ln": ours("layers:layer", shape=BASE, pre_layer_norm=False, gelu="erf"),
        "flags": ours("layers:layer_with_memory", shape=BASE, **MEMORY_FLAGS),
    },
    (
        _ratio("Layer in fp16", "fp16", "ours", "ours in bf16", at_most=1.05),
        _ratio("Layer, post-LN with erf", "post-ln", "ours", "ours pre-LN, tanh", at_most=1.05),
        Row("Layer, kept for backward", "kept_mb", at_most=430),
        _ratio("Three memory flags, kept", "flags", "ours", "our default", fact="kept_mb", at_most=0.5),
        _ratio("Three memory flags, time", "flags", "ours", "our default", at_most=1.15),
    ),
    gigabytes=20,
)

_STEP_BASE = Case(
    "step-base",
    "step",
    {
        "ours": ours("steps:masked_lm_step", shape=BASE),
        **_pytorch("masked_lm_step", UNMASKED, 3, shape=BASE),
    },
    (
        faster(f"BERT-base step, {BASE}", 1.55, *UNMASKED),
        faster("BERT-base step, over 20 s", 1.4, *UNMASKED, fact="sustained_ms"),
        Row("BERT-base step, peak memory", "peak_gb", "ours", UNMASKED, "best PyTorch", "ratio", at_most=0.9),
        Row("Warm step, allocations", "allocations", at_most=0),
        Row("Warm step, waits for the device", "waits", at_most=0),
    ),
    gigabytes=31,
    prepare_seconds=100,
    sustain_seconds=20,
)

_STEP_FROZEN = Case(
    "step-frozen",
    "step",
    {
        "ours": ours("steps:classifier_step", shape=BASE, frozen=9),
        "whole": ours("steps:classifier_step", shape=BASE),
    },
    (
        _ratio("BERT-base classifier, 9 layers frozen, step", "ours", "whole", "none frozen", at_most=0.6),
        _ratio("The same, workspace", "ours", "whole", "none frozen", fact="workspace_gb", at_most=0.5),
    ),
    gigabytes=14,
)

_PAIRS = Shape(2 * 256, 128)
_STEP_EMBED = Case(
    "step-embed",
    "step",
    # A second peer would not fit the card. At this length, layer-short shows Flash attention to be no faster.
    {"ours": ours("steps:embed_step", shape=_PAIRS), **_pytorch("embed_step", ("cudnn",), 3, shape=_PAIRS)},
    (faster("BERT-base embed step, 256 pairs of 128", 1.4, "cudnn", name="compiled PyTorch with cuDNN"),),
    gigabytes=54,
    prepare_seconds=100,
)

_STEP_EMBED_PARTS = Case(
    "step-embed-parts",
    "step",
    {"ours": ours("steps:embed_step_in_parts", shape=Shape(2 * 8192, 128), parts=64)},
    (Row("The same, 8,192 pairs in 64 parts"), Row("The same, peak memory", "peak_gb", at_most=16)),
    gigabytes=17,
)

_STEP_LARGE = Case(
    "step-large",
    "step",
    # A second peer would not fit the card.
    {
        "ours": ours("steps:masked_lm_step", shape=LARGE, fp32_twin=False),
        **_pytorch("masked_lm_step", ("cudnn",), 3, shape=LARGE),
    },
    (faster(f"BERT-large step, {LARGE}", 1.4, "cudnn", name="compiled PyTorch with cuDNN"),),
    gigabytes=58,
    prepare_seconds=200,
)

_START = Case(
    "start",
    "step",
    {"ours": ours("start:first_step")},
    (
        Row("Start to first step, empty cache", "cold_seconds", at_most=15),
        Row("Start to first step, warm cache", "warm_seconds", at_most=2),
    ),
    gigabytes=8,
)


_ADAM_BERT = Case(
    "adam-bert",
    "adam",
    {"ours": ours("adam:adam", tensors="bert"), "copy": ours("adam:copy")},
    (_ratio("AdamW, BERT-base", "ours", "copy", "a copy", fact="tb_per_second", at_least=0.93),),
    gigabytes=6,
)

_ADAM_SMALL = Case(
    "adam-small",
    "adam",
    {"ours": ours("adam:adam", tensors="small"), "fused": peer("pytorch:adam", tensors="small")},
    (faster("AdamW, 2,000 small tensors", 20, "fused", name="PyTorch fused"),),
    gigabytes=2,
)

_TORCH_LAYER = Case(
    "torch-layer",
    "adapters",
    {
        "ours": ours("torch_adapter:layer", shape=BASE),
        "standalone": ours("layers:layer", shape=BASE, dtype="float16", graph=False),
        "deepspeed": peer("deepspeed:layer", 8, shape=BASE),
    },
    (
        faster("Drop-in layer, eager, fp16", 2.2, "deepspeed", name="DeepSpeed"),
        _ratio("Drop-in layer, overhead", "ours", "standalone", "ours standalone", at_most=1.08),
    ),
    gigabytes=13,
    prepare_seconds=60,
)

_JAX_LAYER = Case(
    "jax-layer",
    "adapters",
    {
        "ours": ours("jax_adapter:layer", shape=BASE),
        "standalone": ours("layers:layer", shape=BASE, graph=False),
    },
    (_ratio("JAX layer, overhead", "ours", "standalone", "ours standalone", at_most=1.1),),
    gigabytes=14,
)


def _torch_adam(tensors: str, name: str, target: float) -> Case:
    sides = {
        "ours": ours("torch_adapter:adam", tensors=tensors),
        "fused": peer("pytorch:adam", tensors=tensors),
    }
    row = faster(f"FusedAdam, {name}", target, "fused", name="PyTorch fused")
    return Case(f"torch-adam-{tensors}", "adapters", sides, (row,), 6 if tensors == "bert" else 2)


_TORCH_STEP = Case(
    "torch-step",
    "adapters",
    {
        "ours": ours("torch_adapter:masked_lm_step", shape=BASE),
        "transformers": peer("transformers:masked_lm_step", shape=BASE),
    },
    (faster(f"Patched BERT-base step, {BASE}", 1.7, "transformers", name="Transformers"),),
    gigabytes=32,
    prepare_seconds=25,
)

_TORCH_LORA = Case(
    "torch-lora",
    "adapters",
    {
        "ours": ours("torch_adapter:lora_step", shape=BASE),
        "transformers": peer("transformers:lora_step", shape=BASE),
    },
    (faster(f"Patched BERT-base step with LoRA, {BASE}", 1.7, "transformers", name="Transformers"),),
    gigabytes=22,
    prepare_seconds=25,
)

_BANKING77 = Case(
    "banking77",
    "adapters",
    {"patched": ours("torch_adapter:banking77"), "transformers": peer("transformers:banking77")},
    (
        faster("Banking77, patched", 2, "transformers", name="Transformers", fact="seconds", side="patched"),
        # Seeds alone move this accuracy by about 0.3 points, so "the same" allows for half a point.
        Row(
            "Banking77, patched accuracy",
            "accuracy_percent",
            "patched",
            ("transformers",),
            "Transformers",
            "difference",
            at_least=-0.5,
        ),
    ),
    gigabytes=6,
    prepare_seconds=25,
)

_WIKITEXT2 = Case(
    "wikitext2",
    "training",
    {
        "ours": ours("command:wikitext2"),
        "bare": ours("steps:masked_lm_step", shape=BASE, fp32_twin=False),
        "pytorch": peer("pretraining:wikitext2"),
    },
    (
        _ratio(
            "WikiText-2, the command", "ours", "bare", "our bare step", fact="tokens_per_second", at_least=0.9
        ),
        _ratio(
            "WikiText-2, held-out loss",
            "ours",
            "pytorch",
            "PyTorch",
            fact="eval_loss",
            at_least=0.98,
            at_most=1.02,
        ),
    ),
    gigabytes=31,
    prepare_seconds=25,
)

CASES = (
    _layer("base", BASE, 1.57),
    _layer("large", Shape(16, 512, 1024, 16), 1.3),
    _layer("short", Shape(64, 128), 1.3),
    _layer("long", LONG, 1.3),
    _layer("small", Shape(8, 128), 1.2),
    _layer_without_dropout("plain", BASE, 1.42),
    _layer_without_dropout("stochastic", LONG, 1.2, stochastic_mode=True),
    _layer("uneven", BASE, 2, uneven=True),
    _LAYER_PACKED,
    _LAYER_VARIANTS,
    _attention("base", BASE),
    _attention("long", LONG),
    _STEP_BASE,
    _STEP_FROZEN,
    _STEP_EMBED,
    _STEP_EMBED_PARTS,
    _STEP_LARGE,
    _START,
    _inference("batch", Shape(64, 512), 1.15),
    _inference("single", Shape(1, 128), 1.0),
    _ADAM_BERT,
    _ADAM_SMALL,
    _TORCH_LAYER,
    _JAX_LAYER,
    _torch_adam("bert", "BERT-base", 1.0),
    _torch_adam("small", "2,000 small tensors", 1.5),
    _TORCH_STEP,
    _TORCH_LORA,
    _BANKING77,
    _WIKITEXT2,
    *TASK_CASES,
    *PIPELINE_CASES,
    *CARD_CASES,
    *FAMILY_CASES,
    *FP8_CASES,
)
