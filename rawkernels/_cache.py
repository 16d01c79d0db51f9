"""Where compiled kernels and tokenized text are kept."""

import functools
import os
import tempfile
from pathlib import Path

import platformdirs


@functools.cache
def _for_this_process() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rawkernels-")


def cache_root() -> Path:
    try:
        return Path(os.environ.get("RAWKERNELS_CACHE_DIR") or platformdirs.user_cache_path("rawkernels"))
    except RuntimeError:  # a user without a home, as in many containers
        return Path(_for_this_process().name)
