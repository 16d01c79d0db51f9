"""How a Sentence Transformers folder turns a text's hidden states into one vector."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawkernels._checks import as_choice, as_integer

from .._core.messages import InputError
from .folder import read_json
from .tokenizer import SHORTEST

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
    kept_values: int | None = None  # only the first so many of each vector

    @classmethod
    def load(cls, folder: Path) -> "Pooling":
        if not (folder / "modules.json").is_file():
            return cls()
        kinds, paths = _modules(folder / "modules.json")
        path = folder / paths[1] / "config.json"
        if not path.exists():
            raise InputError(f"{path} does not exist, but modules.json names it")
        pooling, text = _Options(path), _Options(folder / "sentence_bert_config.json")
        general = _Options(folder / "config_sentence_transformers.json")
        old_modes = [mode for mode, key in _OLD_KEYS.items() if pooling.get(f"pooling_mode_{key}", int)]
        modes = pooling.get("pooling_mode", str, list) or old_modes or "mean"
        prompt = (general.get("prompts", dict) or {}).get(general.get("default_prompt_name", str)) or ""
        if not isinstance(prompt, str):
            raise InputError(f"{general.path}: prompts: got {prompt!r:.80}, expected a string")
        if prompt and pooling.get("include_prompt", int) == 0:
            raise InputError(f"{path}: pooling that leaves out the prompt is not supported")
        return cls(
            tuple(
                as_choice(f"{path}: pooling_mode", mode, tuple(_POOLS))
                for mode in ([modes] if isinstance(modes, str) else modes)
            ),
            "Normalize" in kinds,
            text.size("max_seq_length", SHORTEST),
            bool(text.get("do_lower_case", int)),
            prompt,
            general.size("truncate_dim", 1),
        )

    def width(self, hidden_size: int) -> int:
        whole = hidden_size * len(self.modes)
        return min(whole, self.kept_values or whole)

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
        return vectors[:, : self.kept_values]


class _Options:
    """A JSON file of settings, which may be absent. So may each of them."""

    def __init__(self, path: Path) -> None:
        self.path, self._values = path, read_json(path) if path.exists() else {}

    def get(self, key: str, *kinds: type) -> Any:
        value = self._values.get(key)
        if value is not None and not isinstance(value, kinds):
            expected = " or ".join(kind.__name__ for kind in kinds)
            raise InputError(f"{self.path}: {key}: got {value!r:.80}, expected a value of type {expected}")
        return value

    def size(self, key: str, minimum: int) -> int | None:
        value = self._values.get(key)
        return None if value is None else as_integer(f"{self.path}: {key}", value, minimum)


def _modules(path: Path) -> tuple[list[str], list[Path]]:
    """The class and the sub-folder of each."""
    try:
        modules = json.loads(path.read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        folders = [Path(module["path"]) for module in modules]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged; expected a JSON list of each module's type and path") from None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        listed = ", ".join(kinds) or "nothing"
        raise InputError(f"{path} lists {listed}; expected Transformer, Pooling and perhaps Normalize")
    if folders[0] != Path():
        raise InputError(f"{path}: got the Transformer in {folders[0]}, expected it in the folder itself")
    if folders[1].is_absolute() or ".." in folders[1].parts:
        raise InputError(f"{path}: got the Pooling in {folders[1]}, expected it inside the folder")
    return kinds, folders
