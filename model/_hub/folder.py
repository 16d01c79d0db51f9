"""Hugging Face model folders: finding, reading and writing them. Their contents are not trusted."""

import glob
import json
import os
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rawkernels._files import replacing

from .download import download
from .pickled import PickledWeights

CONFIG, WEIGHTS, WEIGHTS_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLED = "pytorch_model.bin"  # read only where there are no safetensors
ADAPTER = "adapter_config.json"  # PEFT's
CHAT_TEMPLATE = "chat_template.jinja"

#: Nothing reads these where there is a tokenizer.json.
VOCABULARY_FILES = "vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model", "spm.model"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
    *VOCABULARY_FILES,
)
#: Sentence Transformers reads the first of these that has any setting.
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
SENTENCE_FILES = (  # what Sentence Transformers adds
    "modules.json",
    "config_sentence_transformers.json",
    *TRANSFORMER_FILES,
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LARGEST_FILE = 2**30  # of those that are read whole


class NotFiniteError(ValueError):
    """Weights that were not saved."""


def model_folder(name_or_folder: str | os.PathLike[str], weights: bool = True, **options: Any) -> Path:
    """A local folder as it is, or the Hub's model of that name, downloaded with the Hub's `options`."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"model: got {name_or_folder!r}, expected a folder or a name on the Hugging Face Hub")
    name, folder = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
    if name and folder.is_dir():
        return folder
    if folder.is_file():
        raise NotADirectoryError(f"model: got the file {name}, expected the folder that holds {CONFIG}")
    if not (isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name)):
        raise FileNotFoundError(f"model: got {name!r}, which is neither a folder nor a name on the Hub")

    patterns = [
        CONFIG,
        *TOKENIZER_FILES,
        *SENTENCE_FILES,
        *([WEIGHTS, WEIGHTS_INDEX, ADAPTER] if weights else []),
    ]
    folder = download(name, patterns, **options)
    if weights and (others := _other_weights(folder)):
        download(name, list(map(glob.escape, others)), **options | {"revision": folder.name})
    return folder


def _other_weights(folder: Path) -> list[str]:
    """What stands in for a model.safetensors that the model, or a Dense module of it, does not have."""
    names = [
        f"{each.name}/{PICKLED}" for each in folder.glob("[0-9]_Dense") if not (each / WEIGHTS).is_file()
    ]
    if not (folder / WEIGHTS).is_file():
        names += _shard_names(folder) if (folder / WEIGHTS_INDEX).is_file() else [PICKLED]
    return names


def _read(path: Path) -> bytes:
    if (size := path.stat().st_size) > _LARGEST_FILE:
        raise ValueError(f"{path}: got {size:,} bytes, expected at most {_LARGEST_FILE:,}")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent}: found no {path.name}, expected a Hugging Face model folder")
    text = _read(path)
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: got a damaged file ({error}), expected JSON") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path}: got a {type(contents).__name__}, expected a JSON object")
    return contents


def _is_the_models_own(folder: Path, path: Path) -> bool:
    """False for a link to some other file on this machine, which saving the model would give away."""
    folder, target = folder.resolve(), path.resolve()
    blobs = [parent / "blobs" for parent in folder.parents[1:3]]  # the Hub's cache links to these
    return target.name == path.name or any(map(target.is_relative_to, [folder, *blobs]))


def read_files(folder: Path, patterns: tuple[str, ...]) -> dict[Path, bytes]:
    files = {}
    for path in (path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
        if _is_the_models_own(folder, path):
            files[path.relative_to(folder)] = _read(path)
        else:
            warnings.warn(
                f"{path} links to {path.resolve()}, so it will not be saved with the model", stacklevel=3
            )
    return files


def _shard_names(folder: Path) -> list[str]:
    index = folder / WEIGHTS_INDEX
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{index}: got no 'weight_map', expected each tensor's file")
    for name in shards.values():
        if not (isinstance(name, str) and re.fullmatch(r"[^/\\:\0]+\.safetensors", name)):
            raise ValueError(f"{index}: got the shard {name!r}, expected a .safetensors file in this folder")
    return sorted(set(shards.values()))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / ADAPTER).is_file():  # Transformers would apply it
        raise ValueError(
            f"{folder / ADAPTER}: got a PEFT adapter, expected whole weights; "
            "save the result of PEFT's merge_and_unload() in another folder"
        )
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / WEIGHTS_INDEX).is_file():
        return [folder / name for name in _shard_names(folder)]
    if (folder / PICKLED).is_file():
        return [folder / PICKLED]
    raise FileNotFoundError(
        f"{folder}: found no {WEIGHTS} or {PICKLED}; Transformers' save_pretrained converts other forms"
    )


def open_weights(folder: Path) -> dict[str, Any]:
    """For each tensor's name, the open file that has it. Of safetensors, only the headers are read yet."""
    files: dict[str, Any] = {}
    for path in _weight_files(folder):
        if not path.is_file():
            raise FileNotFoundError(f"{folder}: found no {path.name}, which {WEIGHTS_INDEX} lists")
        if path.name == PICKLED:
            pickled = PickledWeights(path)
            return dict.fromkeys(pickled.keys(), pickled)
        try:
            # A mapped file that shrinks meanwhile would end the process.
            file: Any = safetensors.safe_open(path, framework="np", backend="pread")
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path}: got a damaged or partial file ({error}), expected safetensors"
            ) from None
        files |= dict.fromkeys(file.keys(), file)
    return files


def read_tensor(folder: Path, file: Any, name: str) -> NDArray[Any]:
    try:
        tensor: NDArray[Any] = file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise OSError(f"{folder}: {name} could not be read: {error}") from None
    return tensor


def _check_finite(tensors: Mapping[str, NDArray[Any]]) -> None:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise NotFiniteError(
                f"{name}: got values that are not finite in {tensor.dtype}, so nothing was saved"
            )


def tensor_bytes(tensors: dict[str, NDArray[Any]]) -> bytes:
    """A small file of weights, as one of `write_model`'s `files`."""
    _check_finite(tensors)
    return safetensors.numpy.save(tensors, metadata={"format": "pt"})


def write_model(
    folder: Path, config: Mapping[str, Any], tensors: dict[str, NDArray[Any]], files: Mapping[Path, bytes]
) -> None:
    """The configuration and the weights are both written before either replaces an older file."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder: got the file {folder}, expected a folder")
    _check_finite(tensors)
    with replacing(folder / CONFIG) as config_path, replacing(folder / WEIGHTS) as weights_path:
        config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        try:
            safetensors.numpy.save_file(tensors, weights_path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder / WEIGHTS}: could not be written: {error}") from None
        shutil.copymode(config_path, weights_path)  # safetensors leaves it readable by its owner alone
    for file, contents in files.items():
        with replacing(folder / file) as path:
            path.write_bytes(contents)
