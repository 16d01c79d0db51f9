"""`rawkernels train` as a Python call."""

import dataclasses
import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._core.messages import counted, log
from .._data.tables import Source
from .._tasks._settings import Settings, flag
from .job import prepare
from .loop import Interrupted, Loop
from .run_folder import RunFolder, check_free, check_out, new_folder
from .team import Team, join_team


def train(data: Source = None, **settings: Any) -> dict[str, Any]:
    """Train a model as `rawkernels train` does. Each flag is a keyword: `--batch-size` is `batch_size`.

    Returns the contents of metrics.json, with the folder that was written under "out".
    """
    team = join_team()
    with ExitStack() as stack:
        if team.rank > 0:  # the leader speaks for all
            stack.callback(setattr, log, "disabled", log.disabled)
            log.disabled = True
        try:
            return _train(Settings(data, **settings), team, stack)
        except Interrupted:
            raise
        except BaseException as error:
            team.abandon(error)
            raise


def _show_settings() -> None:
    """In the signature of `train` and in its help, from the fields that make the flags too."""
    signature, fields = inspect.signature(train), dataclasses.fields(Settings)
    data, others = signature.parameters.values()
    keywords = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for field in fields[1:]
    ]
    vars(train)["__signature__"] = signature.replace(parameters=[data, *keywords, others])
    lines = (f"    {field.name}: {field.metadata['help']}\n" for field in fields)
    train.__doc__ = f"{inspect.getdoc(train)}\n\n{''.join(lines)}"


_show_settings()


def _train(settings: Settings, team: Team, stack: ExitStack) -> dict[str, Any]:
    if team.rank == 0:
        check_out(settings)
    job = prepare(settings, team.open_backend(settings.backend))
    pauses = {flag(name): getattr(settings, name) for name in ("save_every", "eval_every")}
    job.reserve(team.size)
    # No rank passes this until all are ready, and until then nothing but the cache has been written.
    team.require_same("data and settings", job.identity | pauses)
    folder = RunFolder(Path(settings.out or team.share(new_folder(settings) if team.rank == 0 else "")))
    if team.rank == 0:
        stack.enter_context(folder.locked())
        check_free(folder.path, settings)  # another run may have come and gone while this one prepared
        folder.begin(job.identity, settings.resume)
    folder.work = team.share(folder.work)
    metrics = team.share(folder.finished() if team.rank == 0 else None)
    if metrics:
        log.info(f"The run in {folder.path} has already finished")
    else:
        bert, ranks = job.bert, f", {team.size} ranks" if team.size > 1 else ""
        log.info(
            f"{counted(job.steps, 'step')} at learning rate {job.settings.lr:g}: "
            f"{bert.params.count:,} parameters in {bert.dtype.name} "
            f"on {bert.backend.name} ({bert.backend.device}){ranks}"
        )
        metrics = Loop(job, team, folder).run()
    for line in _summary(metrics, bool(settings.keep_best)):
        log.info(line)
    log.info(f"The model, metrics.json and training.png are in {folder.path}")
    return metrics | {"out": str(folder.path)}


def _summary(metrics: dict[str, Any], kept_best: bool) -> list[str]:
    lines = [
        f"Trained for {metrics['train_seconds']:.1f} s at {metrics['tokens_per_second']:,.0f} tokens a "
        f"second, to a loss of {metrics['train_loss']:.3f}"
    ]
    if metrics["skipped_steps"]:
        lines.append(f"Skipped {counted(metrics['skipped_steps'], 'step')} whose gradients were not finite")
    if kept_best and "best_step" in metrics:
        lines.append(f"Kept the weights of the best evaluation, after step {metrics['best_step']}")
    if metrics.keys() >= {"eval_accuracy", "majority_accuracy", "eval_macro_f1", "eval_loss"}:
        lines.append(
            f"Held-out accuracy {metrics['eval_accuracy']:.1%} "
            f"(majority baseline {metrics['majority_accuracy']:.1%}), "
            f"macro F1 {metrics['eval_macro_f1']:.3f}, loss {metrics['eval_loss']:.3f}"
        )
    elif "eval_loss" in metrics:
        names = (key for key in metrics if key.startswith("eval_") and key != "eval_examples")
        scores = (f"{name[5:].replace('_', ' ').replace('f1', 'F1')} {metrics[name]:,.3f}" for name in names)
        lines.append(f"Held-out {', '.join(scores)}")
    return lines
