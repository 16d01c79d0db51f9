"""The sub-commands and their flags."""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import rawkernels

from .._core.messages import explaining_memory, log, report
from .._tasks._settings import Settings, flag
from .._training.loop import Interrupted
from .._training.train import train
from .abbreviations import spelled_out
from .check import add_check_arguments, run_check
from .inference import add_inference_arguments, run_embed, run_evaluate, run_predict
from .info import describe
from .profiling import add_model_arguments, add_tuning_arguments, run_profile, run_tune

_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
_GROUPS = {
    "task": "data",
    "model": "model",
    "epochs": "optimization",
    "eval_every": "judging",
    "out": "output",
}  # by first flag
_SHARED = ("text_column", "pair_column", "header", "encoding", "max_length", "backend", "quiet")
_SETTINGS = {"predict": ("threshold",), "evaluate": ("label_column", "label_separator", "threshold")}


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(spelled_out(sys.argv[1:] if arguments is None else arguments)))
    command = options.pop("command")
    handler, level = logging.StreamHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if options.get("quiet") else logging.INFO)
    try:
        command(**options)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.number
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # whoever read our output has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        report(error)
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rawkernels", description="Train and use BERT-family encoders.")
    parser.add_argument("--version", action="version", version=f"rawkernels {rawkernels.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: Any, text: str) -> argparse.ArgumentParser:
        # Only what was typed is passed on, so the defaults live in one place.
        command = commands.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS)
        command.set_defaults(command=function)
        return command

    training = add("train", train, "Fine-tune or pretrain a model. With no DATA, train a small example.")
    training.add_argument(
        "data", nargs="?", default=None, metavar="DATA", help=_FIELDS["data"].metadata["help"]
    )
    for name in list(_FIELDS)[1:]:
        if name in _GROUPS:
            group = training.add_argument_group(_GROUPS[name])
        _add_setting(group, name)

    for name, function, text in (
        ("predict", run_predict, "Write a trained model's answer for each text of a file."),
        ("embed", run_embed, "Write a vector for each text of a file."),
        ("evaluate", run_evaluate, "Judge a trained model on a file that has the right answers."),
    ):
        command = add(name, function, text)
        add_inference_arguments(command, name)
        for setting in (*_SHARED, *_SETTINGS.get(name, ())):
            _add_setting(command, setting)
    sized = explaining_memory("a step", "lower --batch-size or --seq-length")
    add_model_arguments(add("profile", sized(run_profile), "Time each kernel of a step."))
    add_tuning_arguments(add("tune", sized(run_tune), "Store the fastest kernel for each product of a step."))
    add_check_arguments(add("check", run_check, "Check the kernels against NumPy, and time a step."))
    add("info", lambda: print(*describe(), sep="\n"), "List back ends, devices and what is missing.")
    return parser


def _add_setting(parser: Any, name: str) -> None:
    field = _FIELDS[name]
    kind, text = field.metadata["kind"], field.metadata["help"]
    if kind is bool:
        parser.add_argument(flag(name), action="store_true", help=text)
        return
    text += "" if field.default is None else f" (default: {field.default})"
    if isinstance(kind, tuple):
        parser.add_argument(flag(name), choices=kind, help=text)
    elif isinstance(kind, str):
        parser.add_argument(flag(name), metavar=kind, help=text)
    elif kind in (int, float):  # and what is left has no flag
        parser.add_argument(flag(name), type=kind, metavar={int: "N", float: "X"}[kind], help=text)
