"""Replaying work as a graph when it comes again on the same addresses."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from rawkernels._backend import Backend

Work = Callable[[], None]

# Recording costs about as much as four plain runs, and is wasted if the addresses never return. So it is
# paid for from an allowance, which replays refill quickly and plain runs slowly.
_REPLAY_EARNS, _PLAIN_RUN_EARNS = 1 / 4, 1 / 64


class Replays:
    """Work is recorded the second time that its key is seen. The key must name every address it uses."""

    def __init__(self, capacity: int = 256) -> None:
        self._capacity = capacity
        self._allowance = float(capacity)
        self._seen: OrderedDict[Hashable, Work] = OrderedDict()
        self._recorded: OrderedDict[Hashable, Work] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, backend: Backend, key: Hashable, make: Callable[[], Work]) -> Work:
        """What to call now: the work that `make` gives, or its recording."""
        with self._lock:
            if (replay := self._recorded.get(key)) is not None:
                self._recorded.move_to_end(key)
                self._allowance = min(self._allowance + _REPLAY_EARNS, self._capacity)
                return replay
            work = self._seen.pop(key, None)
            if work is not None and self._allowance >= 1:
                self._allowance -= 1
                return self._store(self._recorded, key, backend.record(work))
            self._allowance = min(self._allowance + _PLAIN_RUN_EARNS, self._capacity)
            return self._store(self._seen, key, work or make())

    def _store(self, cache: OrderedDict[Hashable, Work], key: Hashable, work: Work) -> Work:
        cache[key] = work
        if len(cache) > self._capacity:
            cache.popitem(last=False)
        return work
