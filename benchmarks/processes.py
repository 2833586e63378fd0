"""Warming up takes minutes and little of the GPU, so jobs do it side by side, a process each."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Protocol

import torch


class Job(Protocol):
    def warm_up(self) -> Callable[[], Any]:
        """Returns the measurement, which is made while the other jobs wait."""


def _run(job: Job, all_warm: Any, one_at_a_time: Any) -> Any:
    # Or a first call would be shortened by an earlier run, or by another job.
    torch.compiler.config.force_disable_caches = True
    with tempfile.TemporaryDirectory() as os.environ["ADD2_CACHE_DIR"]:
        try:
            measure = job.warm_up()
        finally:
            all_warm.wait()
        with one_at_a_time:
            return measure()


def side_by_side(jobs: Sequence[Job], together: int) -> Iterator[Any]:
    """Each job's measurement, or None if it failed."""
    spawn = multiprocessing.get_context("spawn")
    for start in range(0, len(jobs), together):
        some = jobs[start : start + together]
        print(f"[{start + len(some)}/{len(jobs)}]", file=sys.stderr)
        with spawn.Manager() as manager, ProcessPoolExecutor(len(some), spawn) as pool:
            shared = manager.Barrier(len(some)), manager.Lock()
            for job, done in [(job, pool.submit(_run, job, *shared)) for job in some]:
                if error := done.exception():
                    print(job, *traceback.format_exception(error)[-9:], file=sys.stderr)
                yield None if error else done.result()
