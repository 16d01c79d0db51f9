"""With an empty kernel cache, compiling at once what a run's later batches and its evaluation will need."""

import time
from collections.abc import Iterable

from .._data.batches import Batch
from .._network.batch import SHORT, Goal
from .._tasks._evaluator import Share
from .job import Job

_LOOKING_SECONDS = 0.05  # for each kind of batch. A kernel that is missed compiles when it is needed


def compile_ahead(job: Job, share: Share, first_step: int) -> None:
    parts = (share.of(job.batches.at(step))[0] for step in range(first_step, job.steps))
    if not _start(job, "own_loss", next(parts)):
        return
    _start_each_size(job, "own_loss", parts)
    if job.held_out:
        _start_each_size(
            job, "outputs", (whole for whole, _ in job.evaluator(share).groups(job.held_out.data))
        )


def _start_each_size(job: Job, goal: Goal, batches: Iterable[Batch]) -> None:
    seen, left = set[tuple[int, bool]](), _LOOKING_SECONDS
    since = time.perf_counter()
    for batch in batches:
        left -= time.perf_counter() - since
        if (size := (len(batch.ids) // 64, batch.lengths.max(initial=0) <= SHORT)) not in seen:
            seen.add(size)
            _start(job, goal, batch)
        if left < 0 or len(seen) == 16:
            return
        since = time.perf_counter()


def _start(job: Job, goal: Goal, batch: Batch) -> bool:
    rows = batch.scored if batch.by_token else len(batch.lengths)
    return job.bert._runner.compile_ahead(goal, batch.lengths, rows)
