"""What keeps a model's memory in order, whichever threads call it and in whatever sequence."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from rawkernels._backend import Backend

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


class Turns:
    """One caller at a time on a set of weights, for their model and its optimizers together.

    As a context manager it is for reading, which a hook may do in the middle of a pass.
    """

    def __init__(self, backend: Backend) -> None:
        self.updates = 0  # how often the weights have been set or stepped
        self.rescalings = 0  # how often their FP8 scales have been loaded, or given to a forward pass
        self.busy = False  # whether an `exclusive` call is under way
        self._backend, self._stream = backend, backend.follow(None)
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self._stream = self._backend.follow(self._stream)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def exclusive(method: Method) -> Method:
    """For a method that writes weights or workspace, of an object that has `_turns`."""

    @functools.wraps(method)
    def in_turn(self: Any, *arguments: Any, **options: Any) -> Any:
        turns: Turns = self._turns
        with turns:
            if turns.busy:
                raise RuntimeError(
                    f"{type(self).__name__}: got a call from within another on the same weights, as from a"
                    " hook, expected that one to return first"
                )
            try:
                turns.busy = True
                return method(self, *arguments, **options)
            finally:
                turns.busy = False

    return cast(Method, in_turn)


class Awaiting(Generic[T]):
    """What the last forward pass left for backward. Any thread may take it, but not in place of its own."""

    def __init__(self, turns: Turns, expected: str) -> None:
        self._turns, self._expected = turns, expected
        self._left: T | None = None
        self._thread, self._updates, self._rescalings = threading.current_thread(), 0, 0
        # Threads whose pass another thread's has replaced. Not their numbers, which new threads inherit.
        self._overtaken: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def keep(self, left: T) -> None:
        self._left, self._thread = left, threading.current_thread()
        self._updates, self._rescalings = self._turns.updates, self._turns.rescalings
        self._overtaken.discard(self._thread)

    def drop(self) -> None:
        """The workspace is about to be used for something else."""
        if self._left is not None and self._thread is not threading.current_thread():
            self._overtaken.add(self._thread)
        self._left = None

    def get(self) -> T:
        if threading.current_thread() in self._overtaken:
            raise RuntimeError(
                "backward: another thread has used this model since this one's forward pass; expected a"
                " model for each thread, or a lock around both calls"
            )
        if self._left is None:
            raise RuntimeError(f"backward: expected {self._expected}")
        if self._updates != self._turns.updates:
            raise RuntimeError("backward: the weights have changed since the forward pass; run it again")
        if self._rescalings != self._turns.rescalings:  # the codes that it kept would be misread
            raise RuntimeError(
                "backward: the FP8 scales have changed since the forward pass, by an optimizer's"
                " load_state_dict or a pass of a model that shares these weights; run it again"
            )
        return self._left

    def finish(self) -> None:
        self._left = None


class _Fixed:
    """It has no `__get__`, so reading the attribute costs nothing."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, owner: object, value: object) -> None:
        if vars(owner).setdefault(self._name, value) is not value:
            raise AttributeError(f"{self._name}: cannot be changed; make a new {type(owner).__name__}")


def fixed(*names: str) -> Callable[[Class], Class]:
    """Attributes that are set once, because memory was laid out for them."""

    def fix(kind: Class) -> Class:
        for name in names:
            setattr(kind, name, _Fixed(name))
        return kind

    return fix
