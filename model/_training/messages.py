"""How the commands speak to their user."""

import logging

#: Warnings say what was assumed about the input; information says how a run is going.
log = logging.getLogger("rawkernels")


class InputError(ValueError):
    """A file or setting cannot be used. The message says where, why and what to do."""


class TrainingError(RuntimeError):
    """A run cannot go on. Its last checkpoint is untouched."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
