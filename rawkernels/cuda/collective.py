"""Summing gradients over GPUs with NCCL, beside the backward pass that is still running."""

import weakref
from collections.abc import Callable

import cupy
from cupy.cuda import nccl

from .._backend import BackendUnavailableError
from .._records import Array
from .context import on_device


class NcclSum:
    """One rank of an all-reduce. `share` returns to every rank what rank 0 passed to it."""

    def __init__(self, device: int, rank: int, size: int, share: Callable[[bytes], bytes]) -> None:
        if not nccl.available:
            major = cupy.cuda.runtime.runtimeGetVersion() // 1000
            raise BackendUnavailableError(f"several GPUs need NCCL: pip install nvidia-nccl-cu{major}")
        self._device = device
        with on_device(device):
            # Making an id starts a listener for the ranks to meet at, so only one of them does.
            unique_id = share(nccl.get_unique_id() if rank == 0 else b"")
            self._communicator = nccl.NcclCommunicator(size, unique_id, rank)
            # CuPy would destroy it, which waits for the other ranks: for ever, if this one has failed.
            weakref.finalize(self, self._communicator.abort)
            # A high priority lets the few blocks of a reduction start between those of a large kernel.
            self._stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
            self._event = cupy.cuda.Event(disable_timing=True)

    def reduce(self, values: Array) -> None:
        """Sum contiguous float32 `values` over the ranks, in place, after the work queued so far."""
        with on_device(self._device):
            # A wait refers to the event's latest recording, so one event serves every hand-over.
            self._event.record(cupy.cuda.get_current_stream())
            self._stream.wait_event(self._event)
            address = values.data.ptr
            self._communicator.allReduce(
                address, address, values.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr
            )

    def wait(self) -> None:
        """Make work that is queued from now on see the sums. The host does not wait."""
        self._communicator.check_async_error()  # a broken link shows in no other call
        with on_device(self._device):
            self._event.record(self._stream)
            cupy.cuda.get_current_stream().wait_event(self._event)
