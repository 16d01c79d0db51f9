"""Threads for work beside the caller's."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


class Pool(ThreadPoolExecutor):
    """Once the main thread has ended, Python refuses work for a pool. The caller then does it."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        if threading.main_thread().is_alive():
            return super().submit(work, *arguments, **options)
        return done(work(*arguments, **options))
