"""The stream on which another library works on its array."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ._backend import Backend


def callers_stream(backend: Backend, array: Any) -> AbstractContextManager[object]:
    """Queue work where the owner of `array` does. DLPack orders only the hand-over, not our writes."""
    if getattr(array, "is_cuda", False):
        return backend.on_stream(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
    if getattr(array, "is_xpu", False):
        sys.modules["torch"].xpu.synchronize(array.device)
    return nullcontext()
