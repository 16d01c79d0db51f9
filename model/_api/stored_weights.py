"""A model's weights under the names that Transformers stores them by."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.layout import Shapes
from .._families._family import Family, HeadKind
from .._hub.folder import CONFIG, open_weights, read_tensor


def to_transformers(
    arrays: Mapping[str, NDArray[Any]], family: Family, kind: HeadKind
) -> dict[str, NDArray[Any]]:
    tensors: dict[str, NDArray[Any]] = {}
    for ours, array in arrays.items():
        names = family.tensor_names(ours, kind)
        tensors |= zip(names, np.split(array, len(names)), strict=True)
    return tensors


def _plain(name: str, family: Family) -> str:
    """A tensor's name without what differs between checkpoints of one architecture."""
    for prefix in family.body, "bert.", "roberta.":  # some checkpoints have a relative's
        name = name.removeprefix(prefix)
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
    folder: Path, shapes: Shapes, family: Family, kind: HeadKind, skipped: Collection[str] = ()
) -> Iterator[tuple[str, NDArray[Any]]]:
    """The folder's weights under our names. Only a head's may be absent.

    All headers are checked at once, so that nothing is allocated for sizes that the files do not bear out.
    """
    files = open_weights(folder)
    stored, found = {_plain(name, family): name for name in files}, {}
    for ours, shape in shapes.items():
        keys = [stored.get(_plain(name, family), name) for name in family.tensor_names(ours, kind)]
        if ours in skipped or (ours.startswith("head.") and keys[0] not in files):
            continue
        for key in keys:
            _check_tensor(folder, files, key, [shape[0] // len(keys), *shape[1:]])
        found[ours] = keys

    def read(keys: list[str]) -> NDArray[Any]:
        parts = [read_tensor(folder, files[key], key) for key in keys]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return ((ours, read(keys)) for ours, keys in found.items())
