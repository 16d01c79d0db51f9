"""The folder that a run writes: its record, its checkpoint and at last its model.

run.json                what the run is; written first
checkpoint.safetensors  while it is unfinished
metrics.json            comes with the model, so it marks a finished run

A run that overwrites a model works in the sub-folder `.new-run`, so that the old model and its record stay
as they are until the new ones replace them, all at once.
"""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from rawkernels._checks import as_number
from rawkernels._files import publish

from .._core.messages import InputError, TrainingError, explaining_writes, log
from .._data.files import PathLike
from .._hub.contents import files_that_loaders_read, model_files
from .._hub.folder import CONFIG, VOCABULARY_FILES, WEIGHTS, read_json
from .._hub.run_record import METRICS, RECORD
from .._tasks._settings import Settings, flag
from .checkpoint import FORMAT_VERSION, Arrays, check_version, read_checkpoint, write_checkpoint
from .switch import AREA, settle, switch

CHECKPOINT, HISTORY, PLOT = "checkpoint.safetensors", "metrics.jsonl", "training.png"
REPORT, CONFUSIONS = "report.json", "confusions.png"
_RUN_FILES = METRICS, CHECKPOINT, HISTORY, PLOT, RECORD, REPORT, CONFUSIONS
_EVENTS = "events.out.tfevents.*"  # TensorBoard's
_LOCK, _STAGING, _NEW_RUN = ".lock", ".staging", ".new-run"
_RUNS = Path("runs")


def new_folder(settings: Settings) -> Path:
    """Make one in runs/. Of two runs that start together, each gets its own."""
    name = "docstrings" if settings.data is None else "data"
    if isinstance(settings.data, str):
        name = Path(settings.data).resolve().name.partition(".")[0]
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
    if isinstance(settings.data, str) and path.resolve() == Path(settings.data).resolve():
        raise InputError(f"--out: {path} is the corpus; choose another folder")
    check_free(path, settings)


def check_free(path: Path, settings: Settings) -> None:
    if not path.is_dir() or all(entry.name in (_LOCK, _STAGING, AREA) for entry in path.iterdir()):
        return
    if settings.overwrite:
        _check_replaceable(path, settings)
    elif not any((each / RECORD).exists() for each in (path, path / _NEW_RUN)):
        raise InputError(f"--out: {path} is not empty and holds no run; choose another or pass --overwrite")
    elif not settings.resume:
        raise InputError(f"--out: {path} holds a run; pass --resume or --overwrite, or choose another")


def _check_replaceable(path: Path, settings: Settings) -> None:
    """Raise if the run would replace its own input, or if a file of the user's is in its way."""
    replaced = _run_files(path) | model_files(path)
    for name in "data", "eval":
        if isinstance(source := getattr(settings, name), str):
            for file in replaced:
                if (path / file).resolve() == Path(source).resolve():
                    raise InputError(f"--out: the run would replace {flag(name)}, {source}; choose another")
    needed = files_that_loaders_read(path) | {Path(name) for name in _RUN_FILES if (path / name).exists()}
    needed |= {Path(name) for name in (CONFIG, WEIGHTS) if (path / name).is_dir()}
    if others := sorted(needed - replaced - set(map(Path, VOCABULARY_FILES))):
        raise InputError(
            f"--out: {path / others[0]} belongs to no run or model there, and the new model needs its name; "
            "move it or choose another folder"
        )


def _run_files(path: Path) -> set[Path]:
    """Those of the run that is in the folder. Other programs use some of the same names."""
    present = {Path(name) for name in _RUN_FILES if (path / name).is_file()}
    if Path(RECORD) not in present:
        return set()
    try:
        is_ours = "format_version" in read_json(path / RECORD)
    except ValueError:  # damaged
        is_ours = len(present) > 1
    return present | {Path(events.name) for events in path.glob(_EVENTS)} if is_ours else set()


def recorded_settings(out: PathLike) -> dict[str, Any] | None:
    """What run.json says of the run that `--resume` would go on with, if there is one."""
    for folder in Path(out, _NEW_RUN), Path(out):
        if (folder / RECORD).exists():
            return _settings_in(folder)
    return None


def has_first_tokens(settings: Settings) -> bool:
    """Whether the run to resume read its tokenizer as the first release did, and so must go on doing."""
    recorded = recorded_settings(settings.out) if settings.resume and settings.out else None
    tokenizer = (recorded or {}).get("--tokenizer")
    return isinstance(tokenizer, dict) and "files" not in tokenizer


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path  # where the run's files are until it has finished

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
            with self.writing():
                settle(self.path)  # what a killed run left
            yield
        with suppress(OSError):
            (self.path / _LOCK).unlink()

    def begin(self, identity: dict[str, Any], resume: bool) -> None:
        """Check that this is the run that the folder holds, or else make it a new run's."""
        beside = self.path / _NEW_RUN
        begun = [beside] if (beside / RECORD).exists() else []
        if any((self.path / name).exists() for name in (CHECKPOINT, METRICS, WEIGHTS)):
            begun.append(self.path)
        if resume and begun:
            self.work = self._run_among(begun, identity)
            return
        with self.writing():
            self._drop_new_run()
            if model_files(self.path):
                self.work = beside
                beside.mkdir()
                log.info(
                    f"The model in {self.path} stays until the new one is whole; progress is in {beside}"
                )
        with self.staging() as staged:
            write_json(staged / RECORD, {"format_version": FORMAT_VERSION, "settings": identity})
            for name in _run_files(self.work) - {Path(RECORD)}:
                (self.work / name).unlink()

    def finished(self) -> dict[str, Any] | None:
        """The metrics of the run, if it has ended."""
        path = self.work / METRICS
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
            if (self.work / CHECKPOINT).exists():
                advice = "the last checkpoint is whole, so make room and add --resume"
            raise TrainingError(f"cannot write to {self.path} ({cause}); {advice}") from None

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder to write the run's files into. Each replaces ours only once all of them are whole."""
        with self._scratch() as staged:
            yield staged
            for file in sorted(staged.iterdir()):
                publish(file, self.work / file.name)

    @contextmanager
    def finishing(self, metrics: dict[str, Any]) -> Iterator[Path]:
        """A folder to write the model into. With the run's files, it then replaces what was here."""
        with self._scratch() as staged:
            yield staged
            write_json(staged / METRICS, metrics)
            for path in self.work / RECORD, self.work / HISTORY, *self.work.glob(_EVENTS):
                shutil.copyfile(path, staged / path.name)
            replaced = _run_files(self.path) | model_files(self.path)
            for name in VOCABULARY_FILES:
                if (self.path / name).exists() and Path(name) not in replaced:  # the user's own
                    (staged / name).unlink(missing_ok=True)
            switch(self.path, staged, replaced, last=(Path(CONFIG), Path(METRICS)))
            self._drop_new_run()

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        staged = self.path / _STAGING
        shutil.rmtree(staged, ignore_errors=True)  # what a killed run left
        try:
            with self.writing():
                staged.mkdir()
                yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def save_checkpoint(self, groups: dict[str, Arrays], position: dict[str, Any]) -> None:
        with self.staging() as staged:
            write_checkpoint(staged / CHECKPOINT, groups, position)

    def load_checkpoint(self) -> tuple[dict[str, Arrays], dict[str, Any]] | None:
        if not (self.work / CHECKPOINT).exists():
            return None
        with self.reading_checkpoint():
            return read_checkpoint(self.work / CHECKPOINT)

    @contextmanager
    def reading_checkpoint(self) -> Iterator[None]:
        """Blames the checkpoint for what is refused within."""
        try:
            yield
        except InputError:
            raise
        except (SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            path = self.work / CHECKPOINT
            raise InputError(f"{path} is damaged ({error}); pass --overwrite to start again") from None

    def _drop_new_run(self) -> None:
        beside = self.path / _NEW_RUN
        if beside.is_symlink():
            beside.unlink()
        elif beside.exists():
            (beside / RECORD).unlink(missing_ok=True)  # first, so that half of it is no run to resume
            shutil.rmtree(beside)

    def _run_among(self, folders: list[Path], identity: dict[str, Any]) -> Path:
        """The first whose record is that of this run."""
        refusals: list[str] = []
        for folder in folders:
            if refusals and not _run_files(folder):  # a model that something else saved
                continue
            before = _settings_in(folder)
            keys = [key for key in identity if _differs(before.get(key), identity[key])]
            if not keys:
                return folder
            refusals.append("; ".join(_change(key, before.get(key), identity[key]) for key in keys))
        raise InputError(f"cannot resume {self.path}: {refusals[0]}")


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


def _settings_in(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    record = read_json(path)
    check_version(path, record.get("format_version"))
    if not isinstance(settings := record.get("settings"), dict):
        raise InputError(f"{path} is damaged (it has no settings); pass --overwrite to start again")
    return settings


def _differs(before: Any, now: Any) -> bool:
    """Within a description, what an older version did not yet record is no change."""
    if before and isinstance(before, dict) and isinstance(now, dict):
        return any(now.get(key) != value for key, value in before.items())
    return bool(before != now)


def _change(name: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) or isinstance(now, dict):
        return f"{name} has changed"
    before, now = ("not set" if value is None else value for value in (before, now))
    return f"{name} was {before} and is now {now}"
