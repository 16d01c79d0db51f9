"""A side for the benchmarks' harness. Each worker imports this, so it imports little."""

import os
import time

import numpy as np
import psutil

from benchmarks.worker import Job, Loop


def stand_in(bench, act):
    if act == "raise":
        raise ValueError("no such kernel")
    if act == "crash":
        print("last words", flush=True)
        os._exit(3)
    if act == "hang":
        time.sleep(600)
    if act == "watch":
        others = [p for p in psutil.Process().parent().children() if p.pid != os.getpid()]
        return Job(lambda: bench.facts.update(others=[p.status() for p in others if p.is_running()]))
    ones = {"y": np.ones(3)}
    bench.check(lambda: bench.expect_close("error", {"y": np.full(3, float(act))}, ones, 0.1))
    return Loop(lambda: None, lambda: None, {"things_per_second": 5})
