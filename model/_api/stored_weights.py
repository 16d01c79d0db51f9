"""A model's weights under the names that Transformers stores them by."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.layout import Shapes
from .._families import family_of
from .._families._config import Config, key_value_heads
from .._families._family import Family, HeadKind
from .._hub.folder import CONFIG, open_weights, read_tensor
from .._network.embeddings import WORDS
from .._network.steps import Scores


def _rows_of_parts(rows: int, parts: int, config: Config) -> list[int]:
    """Three parts are q, k and v, of which the last two may have fewer heads."""
    shares = [config.num_attention_heads, *[key_value_heads(config)] * 2] if parts == 3 else [1] * parts
    return [rows * share // sum(shares) for share in shares]


def to_transformers(
    arrays: Mapping[str, NDArray[Any]], config: Config, kind: HeadKind
) -> dict[str, NDArray[Any]]:
    tensors: dict[str, NDArray[Any]] = {}
    for ours, array in arrays.items():
        names = family_of(config.model_type).tensor_names(ours, kind)
        ends = np.cumsum(_rows_of_parts(len(array), len(names), config))
        tensors |= zip(names, np.split(array, ends[:-1]), strict=True)
    return tensors


def _plain(name: str, family: Family) -> str:
    """A tensor's name without what differs between checkpoints of one architecture."""
    for prefix in family.body, "bert.", "roberta.":  # some checkpoints have a relative's
        name = name.removeprefix(prefix)
    return name.replace(".gamma", ".weight").replace(".beta", ".bias").replace(".decoder.", ".")


def _check_tensor(folder: Path, files: Mapping[str, Any], key: str, expected: list[int]) -> None:
    if key not in files:
        raise ValueError(f"{folder}: found no tensor {key}, which {CONFIG} calls for")
    header = files[key].get_slice(key)
    shape, dtype = header.get_shape(), header.get_dtype()
    if shape != expected:
        raise ValueError(f"{folder}: {key} has shape {shape}, expected {expected} from {CONFIG}")
    if dtype not in ("F32", "F16", "BF16", "F64"):
        raise ValueError(f"{folder}: {key} has type {dtype}, expected 16, 32 or 64-bit floats")


def _check_tied(folder: Path, files: Mapping[str, Any], decoder: str, words: str) -> None:
    """Transformers unties a decoder that is stored with other values, whatever config.json says."""
    first, second = (read_tensor(folder, files[key], key) for key in (decoder, words))
    if not np.array_equal(first, second, equal_nan=True):
        raise ValueError(f"{folder}: {decoder} differs from {words}, expected a decoder that is tied to it")


def has_head(folder: Path, family: Family, kind: HeadKind) -> bool:
    """Whether the folder has any tensor of that head."""
    modules = tuple(f"{module}." for module in family.head_modules[kind].values())
    return any(name.startswith(modules) for name in open_weights(folder))


def stored_weights(
    folder: Path, shapes: Shapes, config: Config, kind: HeadKind, skipped: Collection[str] = ()
) -> Iterator[tuple[str, NDArray[Any]]]:
    """The folder's weights under our names. Only a head's may be absent.

    All headers are checked at once, so that nothing is allocated for sizes that the files do not bear out.
    """
    files, family = open_weights(folder), family_of(config.model_type)
    stored, found = {_plain(name, family): name for name in files}, {}
    decoder = None
    if kind == "masked_lm" and Scores.WEIGHT not in shapes:  # tied, so either name or both may be stored
        head, words = (_plain(family.tensor_names(name, kind)[0], family) for name in (Scores.WEIGHT, WORDS))
        if decoder := stored.get(head):
            stored.setdefault(words, decoder)
    for ours, shape in shapes.items():
        if ours in skipped:
            continue
        keys = [stored.get(_plain(name, family), name) for name in family.tensor_names(ours, kind)]
        if ours.startswith("head.") and keys[0] not in files:
            continue
        for key, rows in zip(keys, _rows_of_parts(shape[0], len(keys), config), strict=True):
            _check_tensor(folder, files, key, [rows, *shape[1:]])
        found[ours] = keys
    if decoder and WORDS in found and found[WORDS] != [decoder]:
        _check_tensor(folder, files, decoder, list(shapes[WORDS]))
        _check_tied(folder, files, decoder, found[WORDS][0])

    def read(keys: list[str]) -> NDArray[Any]:
        parts = [read_tensor(folder, files[key], key) for key in keys]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return ((ours, read(keys)) for ours, keys in found.items())
