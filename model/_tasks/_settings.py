"""The settings of a training run. The command's flags and their help are made from these fields."""

# ruff: noqa: RUF009 (`_option` makes fields)

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rawkernels._backend import Backend
from rawkernels._checks import as_choice, as_flag, as_integer, as_number, check_hook

from .._data.columns import Reading
from .._data.files import PathLike
from .._data.sources import is_frame
from .._data.split import HeldOut
from .._data.tables import Source
from .._hub.tokenizer import SHORTEST
from . import TASK_NAMES

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

#: Layers and hidden size of the architectures that --config knows by name. Heads have 64 values.
SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


def _option(default: Any, kind: Any, text: str, *, free: bool = False, **limits: float) -> Any:
    """`kind` is a type, a tuple of choices, or what the help calls a string, such as "FILE".

    A `free` setting may change when a run is resumed.
    """
    about = {"kind": kind, "help": text, "free": free, "limits": limits}
    return dataclasses.field(default=default, metadata=about)


def flag(name: str) -> str:
    return "DATA" if name == "data" else "--" + name.replace("_", "-")


def _sizes(name: str, given: Any) -> tuple[int, ...]:
    """Largest first."""
    try:
        sizes = [int(size) for size in given.split(",")] if isinstance(given, str) else list(given)
    except (TypeError, ValueError):
        raise ValueError(f"{name}: got {given!r:.80}, expected sizes such as 256,64") from None
    return tuple(sorted({as_integer(name, size, 1) for size in sizes}, reverse=True))


@dataclass(frozen=True)
class Settings:
    # Data. Files are compared by their contents, so their paths are free.
    data: Source = _option(
        None, "DATA", "a CSV, TSV, JSONL, Parquet or xlsx file, or a folder; for mlm also text", free=True
    )
    task: str = _option("classify", TASK_NAMES, "what to learn; docs/tasks.md shows each one's data")
    eval: Source = _option(None, "FILE", "data to evaluate on, in place of a held-out part", free=True)
    held_out: float | None = _option(
        None, float, "the share of DATA to evaluate on (default: 0.1, for mlm 0.01)", minimum=0, below=1
    )
    text_column: str | None = _option(None, "COLUMN", "the column or key of the texts")
    pair_column: str | None = _option(None, "COLUMN", "the column or key of the second text of each pair")
    label_column: str | None = _option(None, "COLUMN", "the column or key of the labels")
    label_separator: str | None = _option(None, "TEXT", "what stands between the labels of a multilabel cell")
    header: str | None = _option(None, "COLUMNS", "column names for a file that has none, such as label,text")
    encoding: str | None = _option(
        None, "ENCODING", "the files' encoding (default: Unicode, or else a guess)"
    )
    max_length: int | None = _option(
        None, int, "tokens in a sequence (default: the model's limit)", minimum=SHORTEST
    )
    mask_rate: float = _option(0.15, float, "the share of tokens that mlm predicts", above=0, maximum=1)

    # Model
    model: PathLike | None = _option(
        None,
        "FOLDER",
        f"a folder or hub name to start from (default, but for mlm: {DEFAULT_MODEL})",
        free=True,
    )
    config: PathLike | None = _option(
        None,
        "SIZE|FILE",
        f"train from scratch: {', '.join(SIZES)} or a config.json (default for mlm: base)",
        free=True,
    )
    tokenizer: PathLike | None = _option(
        None,
        "FOLDER",
        "a folder or hub name (default: the model's; from scratch, one trained on DATA)",
        free=True,
    )
    vocab_size: int | None = _option(
        None, int, "the most tokens in a trained tokenizer (default: 30522)", minimum=32
    )
    dropout: float | None = _option(None, float, "at every site (default: the model's)", minimum=0, below=1)
    freeze_layers: int | None = _option(
        None, int, "do not train the embeddings and so many of the lowest layers", minimum=0
    )
    keep_labels: bool = _option(False, bool, "keep the labels of --model that DATA lacks")

    # Optimization
    epochs: int | None = _option(None, int, "default: 5, for mlm 1, or what --max-steps needs", minimum=1)
    max_steps: int | None = _option(
        None, int, "end the run and its schedule after this many steps", minimum=1
    )
    batch_size: int = _option(32, int, "examples in a step, over all ranks and parts", minimum=1)
    accumulate: int = _option(
        1, int, "split each batch into this many parts, to save memory", free=True, minimum=1
    )
    optimizer: str = _option("adam", ("adam", "lamb"), "AdamW or LAMB")
    lr: float | None = _option(None, float, "the peak learning rate (default: by the model's width)", above=0)
    warmup: float = _option(0.1, float, "the share of steps over which the rate rises", minimum=0, maximum=1)
    decay: Literal["linear", "cosine", "constant"] = _option(
        "linear", ("linear", "cosine", "constant"), "how the rate then falls"
    )
    weight_decay: float = _option(0.01, float, "on matrices only", minimum=0)
    max_grad_norm: float = _option(1.0, float, "clip gradients to this norm; 0 for no clipping", minimum=0)
    class_weights: str | Mapping[str, float] | None = _option(
        None, "WEIGHTS", "balanced, or a weight for labels by name, such as spam=5,ham=1"
    )
    matryoshka: str | Sequence[int] | None = _option(
        None, "SIZES", "for embed, also train the vectors' first so many values, such as 256,64"
    )
    seed: int = _option(0, int, "decides the start, the split, the order, masks and dropout", minimum=0)
    backend: str | Backend | None = _option(
        None, "BACKEND", "cuda, cuda:1, sycl or numpy (default: the best one present)", free=True
    )
    dtype: Any = _option(
        None, "TYPE", "bf16, fp16 or fp32 (default: bf16 on CUDA, fp16 before sm_80, else fp32)"
    )
    fp8: bool = _option(False, bool, "give the layers' products 8-bit operands; for sm_89 and later")

    # Judging
    eval_every: int | None = _option(
        None,
        int,
        "steps between evaluations (default: at the end; with the next two, each epoch)",
        free=True,
        minimum=1,
    )
    keep_best: str | None = _option(
        None, "METRIC", "save the weights of the best evaluation by loss, accuracy, ..."
    )
    patience: int | None = _option(
        None, int, "stop after so many evaluations without a better one", minimum=1
    )
    threshold: float | None = _option(
        None,
        float,
        "the probability from which multilabel gives a label (default: 0.5)",
        minimum=0,
        maximum=1,
    )

    # Output
    out: PathLike | None = _option(
        None, "FOLDER", "the folder to write (default: a new one in runs/)", free=True
    )
    resume: bool = _option(False, bool, "go on from the checkpoint in --out, if there is one", free=True)
    overwrite: bool = _option(False, bool, "replace the run or model in --out", free=True)
    save_every: int | None = _option(
        None, int, "steps between checkpoints (default: every ten minutes)", free=True, minimum=1
    )
    cache_dir: PathLike | None = _option(None, "FOLDER", "where tokenized corpora are kept", free=True)
    tensorboard: bool = _option(False, bool, "also write TensorBoard's event files", free=True)
    callback: Callable[[dict[str, Any]], object] | None = _option(
        None, Callable, "a function that gets each record of metrics.jsonl", free=True
    )
    quiet: bool = _option(False, bool, "show no progress", free=True)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind, name = getattr(self, field.name), field.metadata["kind"], flag(field.name)
            if isinstance(kind, str) or kind is Callable or (value is None and field.default is None):
                continue
            if isinstance(kind, tuple):
                value = as_choice(name, value, kind)
            else:
                check: Any = {int: as_integer, float: as_number, bool: as_flag}[kind]
                value = check(name, value, **field.metadata["limits"])
            object.__setattr__(self, field.name, value)
        for name in "data", "eval", "model", "config", "tokenizer", "out", "cache_dir":
            if (path := getattr(self, name)) is not None:
                if name in ("data", "eval") and is_frame(path):
                    continue
                if not isinstance(path, str | os.PathLike) or not os.fspath(path):
                    raise TypeError(f"{flag(name)}: got {path!r:.80}, expected a path")
                if name not in ("model", "tokenizer"):  # for those, a string may name a model on the hub
                    object.__setattr__(self, name, os.path.expanduser(path))
        check_hook("callback", self.callback)
        if isinstance(self.keep_best, str):
            object.__setattr__(
                self, "keep_best", self.keep_best.lower().replace("-", "_").removeprefix("eval_")
            )
        if isinstance(self.class_weights, Mapping):
            named = {
                str(name): as_number(f"--class-weights: {name}", w) for name, w in self.class_weights.items()
            }
            object.__setattr__(self, "class_weights", json.dumps(named, sort_keys=True))
        if self.matryoshka is not None:
            object.__setattr__(self, "matryoshka", _sizes("--matryoshka", self.matryoshka))
        for first, second in _EXCLUSIVE:
            if (is_frame(value := getattr(self, first)) or value) and getattr(self, second):
                raise ValueError(f"{flag(first)} and {flag(second)}: got both, expected at most one")
        if self.accumulate > self.batch_size:
            raise ValueError(
                f"--accumulate: got {self.accumulate}, expected at most --batch-size, {self.batch_size}"
            )
        if self.resume and not self.out:
            raise ValueError("--resume: expected --out to say which run")

    @property
    def reading(self) -> Reading:
        return Reading(
            self.text_column,
            self.pair_column,
            self.label_column,
            self.header,
            self.encoding,
            self.label_separator,
        )

    @property
    def evaluation(self) -> HeldOut:
        return HeldOut(self.eval, self.held_out, self.seed)

    def fixed(self) -> dict[str, Any]:
        """The settings that a resumed run must repeat, by flag.

        One that is off is None, as it is to a record from before that setting came.
        """
        names = (field.name for field in dataclasses.fields(self) if not field.metadata["free"])
        return {flag(name): None if getattr(self, name) is False else getattr(self, name) for name in names}


#: Settings that only some tasks take. Each task names its own in `options`.
TASK_OPTIONS = "label_separator", "keep_labels", "class_weights", "matryoshka", "threshold"

_EXCLUSIVE = (
    ("model", "config"),
    ("eval", "held_out"),
    ("resume", "overwrite"),
    ("vocab_size", "tokenizer"),
    ("vocab_size", "model"),
)
