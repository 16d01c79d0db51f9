"""A BERT's weights: their shapes, their starting values, and their names in Transformers."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._dtypes import DType
from rawkernels._rounding import round_up

from .._hub.folder import CONFIG, open_weights, read_tensor
from .._layers.config import parameter_shapes
from .._layers.stack import layer_prefixes, stack_shapes
from .._network.config import BertConfig, Head, layer_config
from .._optim.state import ScaledParameters

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Weights: TypeAlias = Iterator[tuple[str, NDArray[Any]]]

TABLES = "embeddings.words", "embeddings.positions", "embeddings.types"
CLASSIFIER = "head.out_w", "head.out_b"

_CLASS_ALIGNMENT = 128  # kernels see the vocabulary and the labels padded to whole tiles
_GAINS = "norm_w", "attn_nw"

# Each of our names, less its last letter (w or b), and the modules that it joins.
_LAYER_MODULES = {
    "attn_qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attn_o": ("attention.output.dense",),
    "attn_n": ("attention.output.LayerNorm",),
    "inter_": ("intermediate.dense",),
    "output_": ("output.dense",),
    "norm_": ("output.LayerNorm",),
}
_HEAD_MODULES: dict[tuple[bool, Head], dict[str, str]] = {  # by whether the model is a RoBERTa
    (False, None): {"dense_": "pooler.dense"},
    (True, None): {"dense_": "pooler.dense"},
    (False, "classify"): {"dense_": "bert.pooler.dense", "out_": "classifier"},
    (True, "classify"): {"dense_": "classifier.dense", "out_": "classifier.out_proj"},
    (False, "mlm"): {
        "dense_": "cls.predictions.transform.dense",
        "norm_": "cls.predictions.transform.LayerNorm",
        "out_": "cls.predictions",
    },
    (True, "mlm"): {"dense_": "lm_head.dense", "norm_": "lm_head.layer_norm", "out_": "lm_head"},
}


def weight_shapes(config: BertConfig, head: Head, num_labels: int) -> Shapes:
    """Embeddings, layers and head, in that order. Without a head the pooler is kept, to be saved again."""
    hidden = config.hidden_size
    rows = config.vocab_size, config.max_position_embeddings, config.type_vocab_size
    shapes: dict[str, tuple[int, ...]] = {name: (n, hidden) for name, n in zip(TABLES, rows, strict=True)}
    shapes |= {"embeddings.norm_w": (hidden,), "embeddings.norm_b": (hidden,)}
    shapes |= stack_shapes(layer_config(config), layer_prefixes(config.num_hidden_layers))
    shapes |= {"head.dense_w": (hidden, hidden), "head.dense_b": (hidden,)}
    if head == "mlm":
        shapes |= {"head.norm_w": (hidden,), "head.norm_b": (hidden,), "head.out_b": (config.vocab_size,)}
    elif head == "classify":
        shapes |= {"head.out_w": (num_labels, hidden), "head.out_b": (num_labels,)}
    return shapes


def empty_parameters(backend: Backend, dtype: DType, shapes: Shapes) -> ScaledParameters:
    names = {TABLES[0], *CLASSIFIER} & shapes.keys()
    padded = {name: round_up(shapes[name][0], _CLASS_ALIGNMENT) for name in names}
    return ScaledParameters(backend, dtype, shapes, padded)


def starting_weights(shapes: Shapes, config: BertConfig, names: Collection[str], seed: int) -> Weights:
    """Transformers' initialisation. A tensor's values depend only on the seed and its name."""

    def draw(name: str) -> NDArray[Any]:
        shape = shapes[name]
        if len(shape) == 1:
            return np.full(shape, name.endswith(_GAINS), np.float32)
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
        values *= config.initializer_range
        if config.pad_token_id is not None and name in TABLES[: 1 + config.is_roberta]:
            values[config.pad_token_id] = 0
        return values

    with ThreadPoolExecutor() as pool:
        yield from zip(names, pool.map(draw, names), strict=True)


def transformers_names(config: BertConfig, head: Head) -> dict[str, tuple[str, ...]]:
    """For each of our names, the tensors of Transformers that it stacks."""
    body = "" if head is None else "roberta." if config.is_roberta else "bert."
    kinds = {"w": "weight", "b": "bias"}
    names: dict[str, tuple[str, ...]] = {
        ours: (f"{body}embeddings.{theirs}_embeddings.weight",)
        for ours, theirs in zip(TABLES, ("word", "position", "token_type"), strict=True)
    }
    for letter, kind in kinds.items():
        names[f"embeddings.norm_{letter}"] = (f"{body}embeddings.LayerNorm.{kind}",)
        for stem, module in _HEAD_MODULES[config.is_roberta, head].items():
            names[f"head.{stem}{letter}"] = (f"{module}.{kind}",)
    for depth, prefix in enumerate(layer_prefixes(config.num_hidden_layers)):
        for name in parameter_shapes(layer_config(config)):
            names[prefix + name] = tuple(
                f"{body}encoder.layer.{depth}.{module}.{kinds[name[-1]]}"
                for module in _LAYER_MODULES[name[:-1]]
            )
    return names


def to_transformers(
    arrays: Mapping[str, NDArray[Any]], config: BertConfig, head: Head
) -> dict[str, NDArray[Any]]:
    names = transformers_names(config, head)
    return {
        theirs: part
        for ours, array in arrays.items()
        for theirs, part in zip(names[ours], np.split(array, len(names[ours])), strict=True)
    }


def _plain(name: str) -> str:
    """A tensor's name without what differs between checkpoints of one architecture."""
    name = name.removeprefix("bert.").removeprefix("roberta.")
    return name.replace(".gamma", ".weight").replace(".beta", ".bias").replace(".decoder.bias", ".bias")


def _check_tensor(folder: Path, files: Mapping[str, Any], key: str, expected: list[int]) -> None:
    if key not in files:
        raise ValueError(f"{folder}: found no tensor {key}, which {CONFIG} calls for")
    header = files[key].get_slice(key)
    shape, dtype = header.get_shape(), header.get_dtype()
    if shape != expected:
        raise ValueError(f"{folder}: {key} has shape {shape}, expected {expected} from {CONFIG}")
    if dtype not in ("F32", "F16", "BF16", "F64"):
        raise ValueError(f"{folder}: {key} has type {dtype}, expected 16, 32 or 64-bit floats")


def stored_weights(
    folder: Path, shapes: Shapes, config: BertConfig, head: Head, skipped: Collection[str]
) -> Weights:
    """The folder's weights under our names. Only a head's may be absent.

    All headers are checked at once, so that nothing is allocated for sizes that the files do not bear out.
    """
    files = open_weights(folder)
    stored = {_plain(name): name for name in files}
    names, found = transformers_names(config, head), {}
    for ours, shape in shapes.items():
        keys = [stored.get(_plain(name), name) for name in names[ours]]
        if ours in skipped or (ours.startswith("head.") and keys[0] not in files):
            continue
        for key in keys:
            _check_tensor(folder, files, key, [shape[0] // len(keys), *shape[1:]])
        found[ours] = keys

    def read(keys: list[str]) -> NDArray[Any]:
        parts = [read_tensor(folder, files[key], key) for key in keys]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return ((ours, read(keys)) for ours, keys in found.items())
