"""What the run that made a model left beside it, as far as those who use the model need it."""

from pathlib import Path
from typing import Any, NamedTuple

from .folder import read_json

RECORD, METRICS = "run.json", "metrics.json"


class TrainedOn(NamedTuple):
    columns: tuple[str, ...]  # of the texts, if they were named
    pairs: bool | None  # None if that is not known
    label: str | None = None  # these five as they were given
    label_separator: str | None = None
    threshold: float | None = None
    batch_size: int | None = None
    task: str | None = None


def trained_on(model: object) -> TrainedOn:
    folder = Path(str(model)).expanduser()
    settings = _contents(folder / RECORD).get("settings")
    if not isinstance(settings, dict):
        return TrainedOn((), None)
    text, pair = settings.get("--text-column"), settings.get("--pair-column")
    text, pair = (name if isinstance(name, str) else "" for name in (text, pair))
    columns = (text, pair) if pair else (text,) if text else ()
    pairs = _contents(folder / METRICS).get("pairs")
    if not isinstance(pairs, bool):  # older runs tell only by the columns that they named
        pairs = bool(pair) if text or pair else None
    kinds = {"--label-column": str, "--label-separator": str, "--threshold": float, "--batch-size": int}
    kinds["--task"] = str
    given: list[Any] = [
        settings[key] if type(settings.get(key)) is kind else None for key, kind in kinds.items()
    ]
    return TrainedOn(columns, pairs, *given)


def _contents(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
