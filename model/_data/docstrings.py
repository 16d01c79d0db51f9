"""Real labelled text that every Python has: the standard library's docstrings, by package."""

import ast
import json
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from rawkernels._files import writing

from .._core.messages import InputError, explaining_writes

PACKAGES = (
    "asyncio",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "urllib",
    "xml",
)
_FEWEST_WORDS = 5


def docstring_file(cache: Path) -> Path:
    """A JSONL file of texts and labels, written into `cache` on first use."""
    path = cache / f"docstrings-{platform.python_version()}.jsonl"
    if not path.exists():
        # Each text appears once, so that none is both trained on and held out.
        labels = {text: package for package in PACKAGES for text in _docstrings(package)}
        if not labels:
            raise InputError("this Python has no source for its standard library; name a data file")
        with explaining_writes(cache, "--cache-dir"), writing(path, "w") as file:
            for text, label in labels.items():
                print(json.dumps({"text": text, "label": label}), file=file)
    return path


def _docstrings(package: str) -> Iterator[str]:
    folder = Path(sysconfig.get_path("stdlib"), package)
    for source in sorted(folder.rglob("*.py")):
        if "test" in source.relative_to(folder).parts:
            continue
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                words = (ast.get_docstring(node) or "").split()
                if len(words) >= _FEWEST_WORDS:
                    yield " ".join(words)
