"""What a Sentence Transformers folder does around its encoder, as a description that computes nothing.

Each setting that changes the vectors of `SentenceTransformer.encode` is either in it or refused by name.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawkernels._checks import as_choice

from .._core.messages import InputError
from .folder import CHAT_TEMPLATE, CONFIG, TOKENIZER_FILES, TRANSFORMER_FILES, open_weights, read_tensor
from .options import Options
from .tokenizer_files import SETTINGS, SHORTEST

Floats = NDArray[np.float32]

MODULES, GENERAL = "modules.json", "config_sentence_transformers.json"

#: The pooling modes in the order in which older folders join them, with the keys that those folders use.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU"  # of torch.nn
_TOKENIZER_SETTINGS = (
    *("model_max_length", "truncation_side", "model_input_names", "split_special_tokens", "do_lower_case"),
    *("strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
)
_LENGTH_KEYS = {"max_seq_length", "model_max_length", "max_length"}
#: For each `transformer_task`: what the model gives, and what the module calls it.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}


@dataclass(frozen=True, eq=False)
class Dense:
    """activation(x @ weight.T + bias), plus x @ residual.T if there is a residual."""

    path: Path  # its sub-folder
    weight: Floats  # [out, in]
    bias: Floats | None
    activation: str  # identity, tanh, relu, gelu or silu
    residual: Floats | None  # where it is square it is the identity, and no parameter


@dataclass(frozen=True)
class Normalize:
    """x / max(|x|, 1e-12)."""


@dataclass(frozen=True)
class TextSettings:
    """How the Transformer module has its texts tokenized."""

    max_length: int | None = None
    lower_case: bool = False
    tokenizer_settings: Mapping[str, Any] = field(default_factory=dict)  # which win over the tokenizer's

    @classmethod
    def load(cls, folder: Path, task: str = "feature-extraction") -> "TextSettings":
        text = _transformer_options(folder, task)
        tokenizer = text.part("tokenizer_args" if "tokenizer_args" in text.values else "processor_kwargs")
        tokenizer.require_only(*_TOKENIZER_SETTINGS, "padding_side", "use_fast", "trust_remote_code")
        return cls(
            _length_in_calls(text.part("processing_kwargs"))
            or tokenizer.size("model_max_length", SHORTEST)
            or text.size("max_seq_length", SHORTEST),
            text.flag("do_lower_case", False),
            {key: value for key, value in tokenizer.values.items() if key in _TOKENIZER_SETTINGS},
        )


@dataclass(frozen=True)
class SentenceModel:
    """A prompt goes before the text, the `modes` pool its hidden states, and the `steps` follow in order."""

    modes: tuple[str, ...] = ("mean",)  # their vectors are joined
    include_prompt: bool = True  # if not, pooling passes over the opening token and the prompt's
    steps: tuple[Dense | Normalize, ...] = ()
    kept_values: int | None = None  # only the first so many of each vector
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""

    @classmethod
    def load(cls, folder: Path, hidden_size: int) -> "SentenceModel":
        if not (folder / MODULES).is_file():
            return cls(_plain_modes(folder))
        general = Options.read(folder / GENERAL)
        general.require("model_type", "SentenceTransformer")
        _, pooler, *later = _checked(folder / MODULES, read_modules(folder / MODULES))
        pooling = _module_options(folder, pooler)
        modes = _pooling_modes(pooling)
        prompts, default_prompt = read_prompts(general)
        TextSettings.load(folder)  # which refuses a Transformer module that gives no hidden states
        return cls(
            modes=modes,
            include_prompt=pooling.flag("include_prompt", True),
            steps=_steps(folder, later, hidden_size * len(modes)),
            kept_values=general.size("truncate_dim", 1),
            prompts=prompts,
            default_prompt=default_prompt,
        )

    def width(self, hidden_size: int) -> int:
        widths = [len(step.weight) for step in self.steps if isinstance(step, Dense)]
        whole = widths[-1] if widths else hidden_size * len(self.modes)
        return min(whole, self.kept_values or whole)


def with_pooling_files(files: Mapping[Path, bytes], modes: Sequence[str], hidden: int) -> dict[Path, bytes]:
    """A plain model's `files`, and those from which any Sentence Transformers reads its pooling."""
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    pooling = {f"pooling_mode_{key}": mode in modes for mode, key in _MODES.items()}
    added = {MODULES: modules, f"1_Pooling/{CONFIG}": {"word_embedding_dimension": hidden} | pooling}
    # Without a list of modules, any other files of Sentence Transformers had no effect.
    kept = {path: content for path, content in files.items() if str(path) in TOKENIZER_FILES}
    return kept | {Path(name): json.dumps(value, indent=2).encode() for name, value in added.items()}


def save_max_length(folder: Path, length: int) -> None:
    """In each place of a saved model's files from which `TextSettings` may take it."""

    def with_length(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | dict.fromkeys(settings.keys() & _LENGTH_KEYS, length)

    for path in filter(Path.is_file, map(folder.joinpath, TRANSFORMER_FILES)):
        path.write_text(json.dumps(json.loads(path.read_bytes(), object_hook=with_length), indent=2))


def save_cosine(folder: Path) -> None:
    """Make `SentenceTransformer.similarity` the cosine, which is also its default."""
    general = Options.read(folder / GENERAL).values
    if general.get("similarity_fn_name") not in (None, "cosine"):
        (folder / GENERAL).write_text(json.dumps({**general, "similarity_fn_name": "cosine"}, indent=2))


class Module(NamedTuple):
    kind: str  # the name of one of Sentence Transformers' classes, or the full name of another's
    path: Path


def read_modules(path: Path) -> list[Module]:
    try:
        modules = [Module(_kind(each["type"]), Path(each["path"])) for each in json.loads(path.read_bytes())]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged; expected a JSON list of each module's type and path") from None
    for module in modules:
        if module.path.is_absolute() or ".." in module.path.parts:
            raise InputError(f"{path}: got the {module.kind} in {module.path}, expected it inside the folder")
    return modules


def _kind(name: str) -> str:
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _checked(path: Path, modules: list[Module]) -> list[Module]:
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize", "Dropout"} >= set(kinds[2:]):
        listed = ", ".join(kinds) or "nothing"
        raise InputError(f"{path} lists {listed}; expected Transformer, Pooling, then Dense or Normalize")
    if modules[0].path != Path():
        raise InputError(
            f"{path}: got the Transformer in {modules[0].path}, expected it in the folder itself"
        )
    return modules


def _module_options(folder: Path, module: Module) -> Options:
    path = folder / module.path / CONFIG
    if module.kind != "Normalize" and not path.exists():
        raise InputError(f"{path} does not exist, but {MODULES} names it")
    options = Options.read(path)
    for key in "module_input_name", "module_output_name":
        options.require(key, "sentence_embedding")
    return options


def refuse_chat_template(folder: Path) -> None:
    """In a folder that it did not save, Sentence Transformers puts each text through the template."""
    Options.read(folder / SETTINGS).require("chat_template")
    if (folder / CHAT_TEMPLATE).exists():
        raise InputError(f"{folder / CHAT_TEMPLATE}: a chat_template is not supported")


def _plain_modes(folder: Path) -> tuple[str, ...]:
    """What Sentence Transformers does with a folder that it did not save."""
    refuse_chat_template(folder)
    config = Options.read(folder / CONFIG)
    architecture = str((config.get("architectures", list) or [""])[0])
    return (
        "lasttoken" if architecture.endswith("ForCausalLM") and config.flag("is_causal", True) else "mean",
    )


def _pooling_modes(pooling: Options) -> tuple[str, ...]:
    old_modes = [mode for mode, key in _MODES.items() if pooling.flag(f"pooling_mode_{key}", False)]
    modes = pooling.get("pooling_mode", str, list) or old_modes or "mean"
    return tuple(
        as_choice(f"{pooling.source}: pooling_mode", mode, tuple(_MODES))
        for mode in ([modes] if isinstance(modes, str) else modes)
    )


def read_prompts(general: Options) -> tuple[dict[str, str], str]:
    """All of them by name, and the default one's text."""
    named = general.part("prompts")
    prompts = {"query": "", "document": ""} | {name: named.get(name, str) or "" for name in named.values}
    general.require("default_prompt_name", *prompts)
    return prompts, prompts.get(general.get("default_prompt_name", str), "")


def _transformer_options(folder: Path, task: str) -> Options:
    files = [Options.read(folder / name) for name in TRANSFORMER_FILES]
    text = next((file for file in files if file.values), files[0])
    output, name = _OUTPUTS[task]
    text.require("transformer_task", task)
    text.require("modality_config", {"text": {"method": "forward", "method_output_name": output}})
    text.require("module_output_name", name)
    for key in "model_args", "model_kwargs", "config_args", "config_kwargs":
        text.part(key).require_only("trust_remote_code", "attn_implementation", "dtype", "torch_dtype")
    text.require_only(
        *("transformer_task", "modality_config", "module_output_name", "max_seq_length", "do_lower_case"),
        *("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"),
        *("processing_kwargs", "unpad_inputs", "backend"),
        *("query_length", "document_length", "query_expansion"),  # only for encode_query and encode_document
    )
    return text


def _length_in_calls(processing: Options) -> int | None:
    """`processing_kwargs` go to each call of the tokenizer. Padding changes no vector."""
    length = None
    for arguments in processing.part("text"), processing.part("common"):
        arguments.require("truncation", True, "longest_first")
        arguments.require("add_special_tokens", True)
        arguments.require_only(
            "max_length", "truncation", "add_special_tokens", "padding", "pad_to_multiple_of"
        )
        length = arguments.size("max_length", SHORTEST) or length
    return length


def _steps(folder: Path, modules: list[Module], width: int) -> tuple[Dense | Normalize, ...]:
    steps: list[Dense | Normalize] = []
    for module in modules:
        if module.kind == "Dense":
            steps.append(dense := _dense(folder, module, width))
            width = len(dense.weight)
        elif module.kind == "Normalize":
            _module_options(folder, module)
            steps.append(Normalize())
    return tuple(steps)


def _dense(folder: Path, module: Module, width: int) -> Dense:
    options, place = _module_options(folder, module), folder / module.path
    options.require("in_features", width)
    outputs = options.size("out_features", 1)
    if outputs is None:
        raise options.refusal("out_features", "a number")
    activation = options.get("activation_function", str) or "torch.nn.Tanh"
    if not activation.startswith("torch.nn.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise options.refusal("activation_function", f"one of torch.nn's {', '.join(_ACTIVATIONS)}")
    files = open_weights(place)

    def tensor(name: str, *shape: int) -> Floats:
        array = read_tensor(place, files[name], name) if name in files else None
        if array is None or array.shape != shape:
            found = "no such tensor" if array is None else f"the shape {list(array.shape)}"
            raise InputError(f"{place}: {name}: got {found}, expected the shape {list(shape)}")
        return array.astype(np.float32)

    residual = None
    if options.flag("use_residual", False):
        square = outputs == width
        residual = np.eye(width, dtype=np.float32) if square else tensor("residual.weight", outputs, width)
    return Dense(
        path=module.path,
        weight=tensor("linear.weight", outputs, width),
        bias=tensor("linear.bias", outputs) if options.flag("bias", True) else None,
        activation=activation.rpartition(".")[2].lower(),
        residual=residual,
    )
