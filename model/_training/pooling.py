"""How a Sentence Transformers folder turns a text's hidden states into one vector."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .messages import InputError

Floats = NDArray[np.float32]

#: In the order in which older folders join them, under the keys that those folders use.
_OLD_KEYS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_POOLS: dict[str, Callable[[Floats], Any]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, axis=0, weights=np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}


@dataclass(frozen=True)
class Pooling:
    """The defaults are what Sentence Transformers does with a plain model folder."""

    modes: tuple[str, ...] = ("mean",)
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""

    @classmethod
    def load(cls, folder: Path) -> "Pooling":
        if not (folder / "modules.json").exists():
            return cls()
        paths = {
            module["type"].rpartition(".")[2]: module["path"] for module in _read(folder / "modules.json")
        }
        if list(paths) not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise InputError(
                f"{folder / 'modules.json'} lists {', '.join(paths)}; "
                "expected Transformer, Pooling and perhaps Normalize"
            )
        path = folder / paths["Pooling"] / "config.json"
        if not path.exists():
            raise InputError(f"{path} does not exist, but modules.json names it")
        pooling = _read(path)
        modes = pooling.get("pooling_mode") or [
            m for m, key in _OLD_KEYS.items() if pooling.get(f"pooling_mode_{key}")
        ]
        modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
        if unknown := set(modes) - set(_POOLS):
            raise InputError(
                f"{path}: got the pooling {unknown.pop()!r}, expected one of {', '.join(_POOLS)}"
            )
        general = _read(folder / "config_sentence_transformers.json")
        prompt = general.get("prompts", {}).get(general.get("default_prompt_name")) or ""
        if prompt and not pooling.get("include_prompt", True):
            raise InputError(f"{path}: pooling that leaves out the prompt is not supported")
        text = _read(folder / "sentence_bert_config.json")
        return cls(
            modes, "Normalize" in paths, text.get("max_seq_length"), bool(text.get("do_lower_case")), prompt
        )

    def prepare(self, text: str) -> str:
        text = (self.prompt + text).strip()
        return text.lower() if self.lower_case else text

    def __call__(self, hidden: Floats, lengths: NDArray[np.int32]) -> Floats:
        texts = np.split(hidden, np.cumsum(lengths)[:-1])
        vectors = np.array(
            [np.concatenate([_POOLS[m](text) for m in self.modes]) for text in texts], np.float32
        )
        if self.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
