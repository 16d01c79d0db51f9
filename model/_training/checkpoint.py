"""A checkpoint's file: groups of named arrays, the run's position, and a checksum of both."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from .._core.messages import InputError

FORMAT_VERSION = 1

Arrays = dict[str, NDArray[Any]]


def write_checkpoint(path: Path, groups: dict[str, Arrays], position: dict[str, Any]) -> None:
    arrays = {f"{group}/{name}": array for group, named in groups.items() for name, array in named.items()}
    about = {"format_version": str(FORMAT_VERSION), "position": json.dumps(position)}
    save_file(arrays, path, about | {"crc32": _checksum(arrays, about["position"])})


def read_checkpoint(path: Path) -> tuple[dict[str, Arrays], dict[str, Any]]:
    if not path.is_file():
        raise ValueError("it is not a regular file")
    with safe_open(path, "numpy") as file:
        about = file.metadata() or {}
        check_version(path, about.get("format_version"))
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
    position = about.get("position", "null")
    if "crc32" in about and about["crc32"] != _checksum(arrays, position):  # older files have none
        raise ValueError("its checksum does not match its contents")
    groups: dict[str, Arrays] = {"model": {}, "optimizer": {}}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = array
    return groups, json.loads(position)


def check_version(path: Path, version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format version {version}, but this rawkernels reads {FORMAT_VERSION}")


def _checksum(arrays: Arrays, position: str) -> str:
    checksum = zlib.crc32(position.encode())
    for key, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{key} {array.dtype.name} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
