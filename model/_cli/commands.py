"""The sub-commands and their flags."""

import argparse
import dataclasses
import io
import itertools
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rawkernels
from rawkernels._files import writing

from .._core.messages import InputError, counted, explaining_memory, explaining_writes, log, report
from .._data.columns import Reading
from .._data.files import Origin, bounded_lines, encoding_named
from .._data.lines import doubt_lines
from .._inference.inference import Texts, embed, output_file, predict
from .._inference.predictions import write_predictions
from .._tasks._settings import Settings, flag
from .._training.loop import Interrupted
from .._training.train import train
from .abbreviations import spelled_out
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

    predicting = add("predict", _predict, "Label each text of a file with a trained classifier.")
    embedding = add("embed", _embed, "Write a vector for each text of a file.")
    for command in (predicting, embedding):
        command.add_argument("model", metavar="MODEL", help="a folder or hub name")
        command.add_argument("texts", metavar="FILE", help="a table or lines of text; - for standard input")
        if command is predicting:
            command.add_argument(
                "--out",
                type=Path,
                metavar="FILE",
                help="a .csv, .tsv or .jsonl file (default: CSV on stdout)",
            )
        else:
            command.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .npy file")
        command.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
        command.add_argument("--batch-size", type=int, metavar="N", help="texts at a time (default: 64)")
        command.add_argument(
            "--dtype", metavar="TYPE", help="fp32, or bf16 or fp16 for speed (default: fp32)"
        )
        for name in _SHARED:
            _add_setting(command, name)
    sized = explaining_memory("a step", "lower --batch-size or --seq-length")
    add_model_arguments(add("profile", sized(run_profile), "Time each kernel of a step."))
    add_tuning_arguments(add("tune", sized(run_tune), "Store the fastest kernel for each product of a step."))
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


@contextmanager
def _source(texts: str, options: dict[str, Any]) -> Iterator[Texts]:
    """The file, or for "-" standard input: its lines as they come, or a table if a flag names a column."""
    if texts != "-":
        yield texts
    elif options.keys() & {"text_column", "pair_column", "header", "keep"}:
        with tempfile.TemporaryDirectory() as folder:  # a table is read more than once
            with open(path := Path(folder, "stdin"), "wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            yield path
    else:
        encoding = options.pop("encoding", None)
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding=encoding_named(encoding or "utf-8"), errors="strict")
        yield _input_lines()


def _input_lines() -> Iterator[str]:
    origin = Origin("standard input")
    lines = bounded_lines(sys.stdin, origin)
    try:
        first = []
        for line in itertools.islice(
            lines, 5
        ):  # each goes on at once, since its writer may wait for an answer
            first.append(line)
            yield line.strip()
        doubt_lines(origin, first, Reading())
        yield from map(str.strip, lines)
    except UnicodeError as error:
        raise InputError(f"standard input cannot be read ({error}); see --encoding") from None


def _predict(
    model: str,
    texts: str,
    out: Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> None:
    with _source(texts, options) as source:
        if out is not None:
            out = output_file(out, (".csv", ".tsv", ".jsonl"), overwrite, source)
        predictions = predict(model, source, **options)
        if out is None:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")
            with explaining_writes("standard output", "--out"):
                count = write_predictions(predictions, sys.stdout, ".csv")
                sys.stdout.flush()
        else:
            with explaining_writes(out, "--out"), writing(out, "w") as file:
                count = write_predictions(predictions, file, out.suffix.lower())
    log.info(f"Labelled {counted(count, 'text')}" + (f" in {out}" if out else ""))


def _embed(model: str, texts: str, out: Path, quiet: bool = False, **options: Any) -> None:
    with _source(texts, options) as source:
        rows, width = embed(model, source, out=out, **options).shape
    log.info(f"Wrote {counted(rows, 'vector')} of {width} values to {out}")
