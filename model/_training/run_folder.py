"""The folder that a run writes: its record, its checkpoint and at last its model.

run.json                what the run is; written first
checkpoint.safetensors  while it is unfinished
metrics.json            written last, so it marks a finished run
"""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rawkernels._checks import as_number
from rawkernels._files import publish

from .._core.messages import InputError, TrainingError, explaining_writes
from .._hub.folder import TOKENIZER_FILES, WEIGHTS, read_json
from .._tasks.settings import Settings

FORMAT_VERSION = 1
RECORD, CHECKPOINT, METRICS = "run.json", "checkpoint.safetensors", "metrics.json"
HISTORY, PLOT = "metrics.jsonl", "training.png"
_LOCK, _STAGING = ".lock", ".staging"
_RUNS = Path("runs")

Arrays = dict[str, NDArray[Any]]


def new_folder(settings: Settings) -> Path:
    """Make one in runs/. Of two runs that start together, each gets its own."""
    name = Path(settings.data).resolve().name.partition(".")[0] if settings.data else "docstrings"
    with explaining_writes(_RUNS, "--out"):
        _RUNS.mkdir(exist_ok=True)
        for number in itertools.count(1):
            path = _RUNS / f"{name}-{number}"
            with suppress(FileExistsError):
                path.mkdir()
                break
    return path


def check_out(settings: Settings) -> None:
    """Raise if writing to `--out` would overwrite something unasked."""
    if not settings.out:
        return
    path = Path(settings.out)
    if path.exists() and not path.is_dir():
        raise InputError(f"--out: {path} is a file, expected a folder")
    for source in (settings.model, settings.tokenizer):
        if source and Path(source).expanduser().resolve() == path.resolve():
            raise InputError(f"--out: {path} is what this run starts from; choose another folder")
    if settings.data and path.resolve() == Path(settings.data).resolve():
        raise InputError(f"--out: {path} is the corpus; choose another folder")
    check_free(path, settings)


def check_free(path: Path, settings: Settings) -> None:
    occupied = path.is_dir() and any(entry.name not in (_LOCK, _STAGING) for entry in path.iterdir())
    if occupied and not settings.overwrite:
        if not (path / RECORD).exists():
            raise InputError(
                f"--out: {path} is not empty and holds no run; choose another or pass --overwrite"
            )
        if not settings.resume:
            raise InputError(f"--out: {path} holds a run; pass --resume or --overwrite, or choose another")


def trained_columns(model: object) -> tuple[str, ...]:
    """The text columns that were named when the model in this folder was trained."""
    path = Path(str(model), RECORD).expanduser()
    settings = read_json(path).get("settings") if path.is_file() else None
    if not isinstance(settings, dict):
        return ()
    names = settings.get("--text-column"), settings.get("--pair-column")
    return tuple(name for name in names if name and isinstance(name, str)) if names[0] else ()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other runs out of it."""
        with explaining_writes(self.path, "--out"):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                held = FileLock(self.path / _LOCK).acquire(timeout=0)
            except Timeout:
                raise InputError(f"--out: another run is writing to {self.path}") from None
        with held:
            yield
        with suppress(OSError):
            (self.path / _LOCK).unlink()

    def begin(self, identity: dict[str, Any], resume: bool) -> None:
        """Check that this is the run that the folder holds, or else make it a new run's."""
        if resume and any((self.path / name).exists() for name in (CHECKPOINT, METRICS, WEIGHTS)):
            self._check_record(identity)
            return
        with self.staging() as staged:
            write_json(staged / RECORD, {"format_version": FORMAT_VERSION, "settings": identity})
            for name in (METRICS, CHECKPOINT, HISTORY, PLOT):
                (self.path / name).unlink(missing_ok=True)

    def finished(self) -> dict[str, Any] | None:
        """The metrics of the run, if it has ended."""
        path = self.path / METRICS
        if not path.exists():
            return None
        metrics = read_json(path)
        scores = [key for key in metrics if key.startswith(("eval_", "majority_"))]
        for key in "train_loss", "train_seconds", "tokens_per_second", "skipped_steps", *scores:
            as_number(f"{path}: {key}", metrics.get(key))
        return metrics

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a write that fails, as on a full disk."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            advice = "make room or choose another --out"
            if (self.path / CHECKPOINT).exists():
                advice = "the last checkpoint is whole, so make room and add --resume"
            raise TrainingError(f"cannot write to {self.path} ({cause}); {advice}") from None

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder to write into. Its files replace ours only once all of them are whole."""
        staged = self.path / _STAGING
        shutil.rmtree(staged, ignore_errors=True)  # what a killed run left
        try:
            with self.writing():
                staged.mkdir()
                yield staged
                for file in sorted(staged.iterdir()):
                    publish(file, self.path / file.name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def save_checkpoint(self, groups: dict[str, Arrays], position: dict[str, Any]) -> None:
        arrays = {
            f"{group}/{name}": array for group, named in groups.items() for name, array in named.items()
        }
        about = {"format_version": str(FORMAT_VERSION), "position": json.dumps(position)}
        with self.staging() as staged:
            save_file(arrays, staged / CHECKPOINT, about)

    def load_checkpoint(self) -> tuple[dict[str, Arrays], dict[str, Any]] | None:
        path = self.path / CHECKPOINT
        if not path.exists():
            return None
        groups: dict[str, Arrays] = {"model": {}, "optimizer": {}}
        with self.reading_checkpoint():
            if not path.is_file():
                raise ValueError("it is not a regular file")
            with safe_open(path, "numpy") as file:
                about = file.metadata() or {}
                _check_version(path, about.get("format_version"))
                for key in file.keys():  # noqa: SIM118 (it is no mapping)
                    group, _, name = key.partition("/")
                    groups.setdefault(group, {})[name] = file.get_tensor(key)
            return groups, json.loads(about.get("position", "null"))

    @contextmanager
    def reading_checkpoint(self) -> Iterator[None]:
        """Blames the checkpoint for what is refused within."""
        try:
            yield
        except InputError:
            raise
        except (SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            path = self.path / CHECKPOINT
            raise InputError(f"{path} is damaged ({error}); pass --overwrite to start again") from None

    def drop_other_tokenizer_files(self, staged: Path) -> None:
        """An overwritten model's vocabulary must not stay beside the new one's."""
        for name in TOKENIZER_FILES:
            if not (staged / name).exists():
                (self.path / name).unlink(missing_ok=True)

    def finish(self, metrics: dict[str, Any]) -> None:
        with self.staging() as staged:
            write_json(staged / METRICS, metrics)
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def _check_record(self, identity: dict[str, Any]) -> None:
        path = self.path / RECORD
        record = read_json(path)
        _check_version(path, record.get("format_version"))
        if not isinstance(before := record.get("settings"), dict):
            raise InputError(f"{path} is damaged (it has no settings); pass --overwrite to start again")
        if keys := [key for key in identity if before.get(key) != identity[key]]:
            changes = "; ".join(_change(key, before.get(key), identity[key]) for key in keys)
            raise InputError(f"cannot resume {self.path}: {changes}")


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def _check_version(path: Path, version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format version {version}, but this rawkernels reads {FORMAT_VERSION}")


def _change(name: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) or isinstance(now, dict):
        return f"{name} has changed"
    before, now = ("not set" if value is None else value for value in (before, now))
    return f"{name} was {before} and is now {now}"
