"""Where compiled kernels and tokenized text are kept."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    return Path(os.environ.get("RAWKERNELS_CACHE_DIR") or platformdirs.user_cache_path("rawkernels"))
