"""One file for each task, found by its name. Files that start with _ are what they share."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._task import Task

TASK_NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")


def task_named(name: str) -> "type[Task]":
    task: type[Task] = importlib.import_module(f".{name}", __package__).TASK
    return task
