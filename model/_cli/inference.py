"""The commands that use a saved model: predict, embed and evaluate."""

import argparse
import io
import itertools
import json
import select
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rawkernels._files import writing

from .._core.messages import InputError, counted, escaped, explaining_writes, log
from .._data.columns import Reading
from .._data.files import Origin, bounded_lines, encoding_named
from .._data.lines import doubt_lines
from .._inference.inference import embed, evaluate
from .._inference.outputs import output_file, write_predictions
from .._inference.pipeline import LazyPipeline
from .._inference.predictions import fields_of
from .._inference.texts import Lines

_OUT = {
    "predict": "a .csv, .tsv or .jsonl file (default: CSV on stdout)",
    "embed": "a .npy file",
    "evaluate": "a .json file for the report, which is printed as well",
}


def add_inference_arguments(command: argparse.ArgumentParser, name: str) -> None:
    add, judges = command.add_argument, name == "evaluate"
    holds = "data as the model's task trains on" if judges else "a table or lines of text"
    add("model", metavar="MODEL", help="a folder or hub name")
    add("texts", metavar="FILE", help=f"{holds}; - for standard input")
    add("--out", type=Path, required=name == "embed", metavar="FILE", help=_OUT[name])
    add("--overwrite", action="store_true", help="replace --out if it exists")
    usual = "that of the model's run, or 32" if judges else "as many as suit the device"
    add("--batch-size", type=int, metavar="N", help=f"the most texts at a time (default: {usual})")
    add("--dtype", metavar="TYPE", help="fp32, or bf16 or fp16 for speed (default: fp32)")
    if name == "predict":
        add("--keep", metavar="COLUMNS", help="columns to copy to the output, such as ID,DATE")
        add("--top-k", type=int, metavar="N", help="add the probabilities of the N likeliest labels")
    if name == "embed":
        add("--prompt", metavar="NAME", help="put the model's prompt of this name, such as query, first")
        add("--truncate-dim", type=int, metavar="N", help="keep the first N values of each vector")


def run_predict(
    model: str,
    texts: str,
    out: Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    backend: str | None = None,
    dtype: str = "float32",
    **options: Any,
) -> None:
    with _source(texts, options) as source:
        if out is not None:
            out = output_file(out, (".csv", ".tsv", ".jsonl"), overwrite, source)
        progress = not quiet and (out is not None or not sys.stdout.isatty())
        answers = LazyPipeline(model, backend, dtype)._answers(source, progress=progress, **options)
        rows = (list(map(fields_of, result.examples, chunk)) for result, chunk in answers.chunks)
        with closing(answers.chunks), _output(out) as file:
            count = write_predictions(rows, answers.columns, file, out.suffix.lower() if out else ".csv")
    done = "Scored" if "score" in answers.columns and not answers.has_labels else "Labelled"
    log.info(f"{done} {counted(count, 'text')}" + (f" in {out}" if out else ""))


def run_embed(model: str, texts: str, out: Path, quiet: bool = False, **options: Any) -> None:
    with _source(texts, options) as source:
        rows, width = embed(model, source, out=out, progress=not quiet, **options).shape
    log.info(f"Wrote {counted(rows, 'vector')} of {width} values to {out}")


def run_evaluate(
    model: str,
    texts: str,
    out: Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> None:
    with _source(texts, options, is_table=True) as source:
        if out is not None:
            out = output_file(out, (".json",), overwrite, source)
        metrics = evaluate(model, source, progress=not quiet, **options)
    report = json.dumps(metrics, indent=2, ensure_ascii=False) + "\n"
    for place in (out, None) if out else (None,):
        with _output(place) as file:
            file.write(escaped(report) if file.isatty() else report)


@contextmanager
def _output(out: Path | None) -> Iterator[IO[str]]:
    """The file, or else standard output."""
    if out is not None:
        with explaining_writes(out, "--out"), writing(out, "w") as file:
            yield file
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with explaining_writes("standard output", "--out"):
        yield sys.stdout
        sys.stdout.flush()


@contextmanager
def _source(texts: str, options: dict[str, Any], is_table: bool = False) -> Iterator[Any]:
    """The file, or for "-" standard input: its lines as they come, or a table if a flag names a column."""
    if texts != "-":
        yield texts
    elif is_table or options.keys() & {"text_column", "pair_column", "header", "keep"}:
        with tempfile.TemporaryDirectory() as folder:  # a table is read more than once
            with open(path := Path(folder, "stdin"), "wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            yield path
    else:
        stdin, encoding = sys.stdin, options.pop("encoding", None)
        if isinstance(stdin, io.TextIOWrapper):
            if stdin is sys.__stdin__:
                stdin = io.TextIOWrapper(io.BufferedReader(_WakefulFile(stdin.fileno(), closefd=False)))
            stdin.reconfigure(encoding=encoding_named(encoding or "utf-8"), errors="strict", newline=None)
        lines = (line.rstrip("\r\n") for line in _input_lines(stdin))
        yield Lines(lines, _has_input)


class _WakefulFile(io.FileIO):
    """Python handles a signal that comes just before a read only after it, which for a pipe may be never."""

    def readinto(self, buffer: Any) -> int | None:
        with suppress(OSError):  # it is no file that the system can watch
            while not select.select([self], [], [], 0.2)[0]:
                pass
        return super().readinto(buffer)


def _has_input() -> bool:
    """It misses lines that are already buffered, which then only go in smaller batches."""
    try:
        return bool(select.select([sys.stdin], [], [], 0)[0])
    except OSError:  # it is no file that the system can watch
        return False


def _input_lines(stdin: IO[str]) -> Iterator[str]:
    origin = Origin("standard input")
    lines = bounded_lines(stdin, origin)
    try:
        first = []
        for line in itertools.islice(lines, 5):  # each goes on at once, since its writer may be waiting
            first.append(line)
            yield line
        if first and "\0" in first[0]:
            origin.warn(1, "this holds NUL characters; if it is UTF-16, pass --encoding")
        doubt_lines(origin, first, Reading())
        yield from lines
    except UnicodeError as error:
        raise InputError(f"standard input cannot be read ({error}); see --encoding") from None
