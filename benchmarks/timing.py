"""Clocks, and a fair race between contenders. All times are in microseconds a call."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch

Work = Callable[[], object]
Clock = Callable[[], float]

HEAD_START_CYCLES = 500_000


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def device_clock(work: Work, calls: int) -> Clock:
    """GPU time: replays of a CUDA graph of `calls` calls, which leaves out the host's share."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        work()
        graph.capture_begin()
        for _ in range(calls):
            work()
        graph.capture_end()
    torch.cuda.synchronize()

    def read() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # A short graph would end before a slow host had queued the timed replay.
        torch.cuda._sleep(HEAD_START_CYCLES)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / calls

    return read


def wall_clock(work: Work, calls: int, device: str) -> Clock:
    """Calls back to back, with one wait for the device at the end."""

    def read() -> float:
        work()
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
        return (time.perf_counter() - start) * 1e6 / calls

    return read


def latency_clock(work: Work, calls: int, device: str) -> Clock:
    """Synchronize, call, synchronize: the median of `calls` such timings."""

    def once() -> float:
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        return (time.perf_counter() - start) * 1e6

    return lambda: statistics.median(once() for _ in range(calls))


def race(clocks: Mapping[str, Clock], rounds: int) -> dict[str, float]:
    """Each clock's median. They take turns, in alternating order, so that drift hits all alike."""
    readings: dict[str, list[float]] = {name: [] for name in clocks}
    for turn in range(rounds + 1):
        for name in reversed(readings) if turn % 2 else readings:
            readings[name].append(clocks[name]())
    return {name: statistics.median(times[1:]) for name, times in readings.items()}


def forward_and_backward(
    function: Callable[..., torch.Tensor], operands: Sequence[torch.Tensor], grad: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    # New leaves, since autograd ties a leaf to the stream of its first use.
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in operands]
    return torch.autograd.grad(function(*inputs), [x for x in inputs if x.requires_grad], grad)


def peak_megabytes(work: Work) -> int:
    """Of GPU memory, over what was in use before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20)


def kernel_time(work: Work) -> float:
    """How long at least one of its kernels or copies runs on the GPU. They may overlap.

    A process launches kernels more slowly once it has been profiled, so read wall clocks first.
    """
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    # profile.events() would take longer to build its tree than the work took.
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    spans = sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.profiler.DeviceType.CUDA and not event.is_user_annotation()
    )
    nanoseconds = reached = 0
    for start, end in spans:
        nanoseconds += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return nanoseconds / 1e3


def count_synchronizations(work: Work) -> int:
    """How often torch's operators make the host wait for the GPU, as `item()` does."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(x.message) for x in caught)


_TIMED_SCRIPT = """
import sys, time, torch, add2
device, started = sys.argv[1], []
start = lambda: started.append(time.perf_counter())
{}
torch.zeros(1, device=device).item()
print(time.perf_counter() - started[0])
"""


def first_use(script: str, device: str) -> dict[str, float]:
    """The time from `start()` on in a new process: from an empty cache, then from its result."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "ADD2_CACHE_DIR": cache}
        if device == "cuda":
            variables |= {"PATH": "", "CUDA_HOME": cache}  # No toolkit, and no compiler.
        command = [sys.executable, "-c", _TIMED_SCRIPT.format(script), device]
        return {
            case: float(subprocess.check_output(command, env=variables)) * 1e6
            for case in ("from an empty cache", "from a filled one")
        }


def memory_limit(device: str) -> float:
    """The useful bytes a microsecond of a large dense fp32 torch.add."""
    n = 2**26 if device == "cuda" else 2**22
    a, b = (torch.randn(n, device=device) for _ in range(2))
    work = functools.partial(torch.add, a, b)
    clock = device_clock(work, 5) if device == "cuda" else wall_clock(work, 3, device)
    return 3 * a.nbytes / race({"torch": clock}, 15)["torch"]
