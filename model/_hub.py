"""Hugging Face model folders: finding, reading and writing them."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rawkernels._files import replacing

CONFIG, WEIGHTS, WEIGHTS_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
)
SENTENCE_FILES = (  # what Sentence Transformers adds
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_folder(name_or_folder: str | os.PathLike[str], weights: bool = True) -> Path:
    """A local folder as it is, or the hub's model of that name, downloaded into the hub's cache."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"model: got {name_or_folder!r}, expected a folder or a name on the Hugging Face Hub")
    name, folder = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
    if name and folder.is_dir():
        return folder
    if folder.is_file():
        raise NotADirectoryError(f"model: got the file {name}, expected the folder that holds {CONFIG}")
    if not (isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name)):
        raise FileNotFoundError(f"model: got {name!r}, which is neither a folder nor a name on the Hub")

    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    patterns = [CONFIG, *TOKENIZER_FILES, *SENTENCE_FILES]
    if weights:
        patterns += [WEIGHTS, WEIGHTS_INDEX, "model-*.safetensors"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's own errors and its HTTP library's share no base class
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise OSError(
            f"model: {name!r} is not a folder, and could not be fetched from the Hugging Face Hub: {cause}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent}: found no {path.name}, expected a Hugging Face model folder")
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: got a damaged file ({error}), expected JSON") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path}: got a {type(contents).__name__}, expected a JSON object")
    return contents


def read_files(folder: Path, patterns: tuple[str, ...]) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for glob in patterns for path in folder.glob(glob)}


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / WEIGHTS_INDEX).is_file():
        raise FileNotFoundError(
            f"{folder}: found no {WEIGHTS}. Pickled weights such as pytorch_model.bin are not read; "
            "Transformers' save_pretrained converts them"
        )
    shards = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{folder / WEIGHTS_INDEX}: got no 'weight_map', expected each tensor's file")
    return [folder / Path(name).name for name in sorted(set(map(str, shards.values())))]


def open_weights(folder: Path) -> dict[str, Any]:
    """For each tensor's name, the open file that has it. Nothing is read yet but the headers."""
    files: dict[str, Any] = {}
    for path in _weight_files(folder):
        if not path.is_file():
            raise FileNotFoundError(f"{folder}: found no {path.name}, which {WEIGHTS_INDEX} lists")
        try:
            file: Any = safetensors.safe_open(path, framework="np")
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path}: got a damaged or partial file ({error}), expected safetensors"
            ) from None
        files |= dict.fromkeys(file.keys(), file)
    return files


def write_model(
    folder: Path, config: Mapping[str, Any], tensors: dict[str, NDArray[Any]], files: Mapping[Path, bytes]
) -> None:
    """The configuration and the weights are both written before either replaces an older file."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder: got the file {folder}, expected a folder")
    with replacing(folder / CONFIG) as config_path, replacing(folder / WEIGHTS) as weights_path:
        config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        try:
            safetensors.numpy.save_file(tensors, weights_path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder / WEIGHTS}: could not be written: {error}") from None
        shutil.copymode(config_path, weights_path)  # safetensors leaves it readable by its owner alone
    for name, contents in files.items():
        with replacing(folder / name) as path:
            path.write_bytes(contents)
