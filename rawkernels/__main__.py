"""The `rawkernels` command, which is also `python -m rawkernels`."""

import atexit
import gc
import sys
from importlib import import_module


def main() -> int:
    # Most objects are modules or rows and last to the end, so searching them for cycles is wasted.
    gc.set_threshold(100_000)
    # Loaded by name, because this package otherwise knows nothing of the model layer.
    command = import_module("rawkernels.model._cli")
    gc.freeze()
    atexit.register(gc.freeze)
    return int(command.main())


if __name__ == "__main__":
    sys.exit(main())
