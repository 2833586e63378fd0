"""Warming up takes minutes and little of the GPU, so jobs do it side by side, a process each."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import torch


@dataclass(frozen=True)
class Stage:
    """A method to call on each job. A stage starts when all the jobs have finished the last one."""

    method: Callable[[Any], Any]
    alone: bool = False  # Whether the other jobs wait meanwhile.


_job: Any = None  # In a child process, the job that it keeps from one stage to the next.


def _adopt(job: Any, cache: str) -> None:
    global _job
    _job = job
    # Or a first call would be shortened by an earlier run, or by another job.
    torch.compiler.config.force_disable_caches = True
    os.environ["ADD2_CACHE_DIR"] = cache


def _call(method: Callable[[Any], Any]) -> Any:
    return method(_job)


class Process:
    """A job in a process of its own. If a stage fails, `result` stays that of the stage before."""

    def __init__(self, job: Any) -> None:
        self.job = job
        self.result: Any = None
        self.failed = False
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        spawn = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, spawn, _adopt, (job, self._cache.name))

    def run(self, method: Callable[[Any], Any]) -> None:
        if self.failed:
            return
        done = self._pool.submit(_call, method)
        if error := done.exception():
            print(self.job, *traceback.format_exception(error)[-9:], file=sys.stderr)
            self.failed = True
            self.close()  # The others can use its memory.
        else:
            self.result = done.result()

    def close(self) -> None:
        self._pool.shutdown()
        self._cache.cleanup()


def _run(stage: Stage, processes: Sequence[Process]) -> None:
    start = time.perf_counter()
    with ThreadPoolExecutor(1 if stage.alone else len(processes)) as threads:
        list(threads.map(lambda process: process.run(stage.method), processes))
    print(f"  {stage.method.__name__}: {time.perf_counter() - start:.1f} s", file=sys.stderr)


def in_stages(
    batches: Sequence[Sequence[Any]], stages: Sequence[Stage], first: Stage | None = None
) -> Iterator[Process]:
    """Takes a batch of jobs at a time through the stages, and yields their finished processes.

    All batches go through `first` together. That suits imports, which are slow but need no GPU.
    """
    groups = [[Process(job) for job in batch] for batch in batches]
    everyone = [process for group in groups for process in group]
    if first and everyone:
        _run(first, everyone)
    for group in groups:
        print(f"[{everyone.index(group[-1]) + 1}/{len(everyone)}]", file=sys.stderr)
        for stage in stages:
            _run(stage, group)
        with ThreadPoolExecutor(len(group)) as threads:
            list(threads.map(Process.close, group))
        yield from group


class Job(Protocol):
    def warm_up(self) -> Callable[[], Any]:
        """Returns the measurement, which is made while the other jobs wait."""


@dataclass
class _TwoStages:
    job: Job

    def warm_up(self) -> None:
        self._measurement = self.job.warm_up()

    def measure(self) -> Any:
        return self._measurement()


def side_by_side(jobs: Sequence[Job], together: int) -> Iterator[Any]:
    """Each job's measurement, or None if it failed."""
    staged = [_TwoStages(job) for job in jobs]
    batches = [staged[start : start + together] for start in range(0, len(jobs), together)]
    stages = Stage(_TwoStages.warm_up), Stage(_TwoStages.measure, alone=True)
    return (process.result for process in in_stages(batches, stages))
