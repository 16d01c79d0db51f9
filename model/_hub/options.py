"""Settings from a model folder's JSON files, checked as they are asked for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rawkernels._checks import as_integer

from .._core.messages import InputError
from .folder import read_json


class Options:
    """Any of them may be absent. `source` starts each message."""

    def __init__(self, source: object, values: Mapping[str, Any]) -> None:
        self.source, self.values = source, values

    @classmethod
    def read(cls, path: Path) -> "Options":
        """The file may be absent too."""
        return cls(path, read_json(path) if path.exists() else {})

    def get(self, key: str, *kinds: type) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kinds):
            raise self.refusal(key, f"a value of type {' or '.join(kind.__name__ for kind in kinds)}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, int)) if key in self.values else default

    def size(self, key: str, minimum: int) -> int | None:
        value = self.values.get(key)
        return None if value is None else as_integer(f"{self.source}: {key}", value, minimum)

    def part(self, key: str) -> "Options":
        return Options(f"{self.source}: {key}", self.get(key, dict) or {})

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that is given, and is none of those that we compute."""
        if self.values.get(key) not in (None, "", [], {}, *allowed):
            raise self.refusal(key, " or ".join(map(repr, allowed)) or "none, as it is not supported")

    def require_only(self, *known: str) -> None:
        for key in self.values:
            if key not in known:
                self.require(key)

    def refusal(self, key: str, expected: str) -> InputError:
        return InputError(f"{self.source}: {key}: got {self.values.get(key)!r:.80}, expected {expected}")
