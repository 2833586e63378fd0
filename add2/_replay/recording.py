"""All that replay asks of CUDA: pools, streams, and captures that disturb no other thread.

The tests replace this file's functions with an emulator, so the rest also runs on the CPU.
"""

import enum
import functools
import gc
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad
from torch.utils.data._utils.pin_memory import _pin_memory_loop

from .._extension import C
from .._fused import engine
from .cudart import PlainGraph, private_stream

Graph: TypeAlias = torch.cuda.CUDAGraph | PlainGraph

# Held for a capture, and for a replay with its copies, since graphs share their memory.
lock = threading.RLock()

# Before 2.13, a capture of torch's puts the default generator in a mode in which other threads
# cannot draw from it, and all graphs pass their seeds through one tensor, on whatever stream.
_HAS_OLD_GRAPHS = torch.__version__ < "2.13"
_MAX_ABANDONED_BYTES = 64 << 20
# `fuse` takes two calls to learn which operators to leave to torch, and more to get its kernels.
_MIN_REHEARSALS, _MAX_REHEARSALS = 3, 8


@functools.cache
def is_available() -> bool:
    return torch.cuda.device_count() > 0  # After `torch.cuda.is_available()`, a fork would fail.


def has_native_allocator() -> bool:
    """The pools of the graphs, and the counts of their memory, are this allocator's."""
    return torch.cuda.get_allocator_backend() == "native"


def supports(device: torch.device) -> bool:
    return device.type == "cuda"


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing()


def is_intercepted() -> bool:
    """Whether something needs to see each operator of a call, which a replay would hide."""
    return bool(
        forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.is_anomaly_enabled()
        or is_capturing()
    )


# ---- Memory


class Purpose(enum.Enum):
    INFERENCE = enum.auto()
    FORWARD = enum.auto()  # The only pools that hold something between two replays.
    BACKWARD = enum.auto()


class Pool:
    """The memory of graphs that replay on one stream. It goes with the last of them."""

    # The allocator keeps the memory of a dead pool or a rehearsal, but not for the program's use.
    abandoned_bytes = 0

    def __init__(self, purpose: Purpose, device: torch.device, is_plain: bool) -> None:
        self.purpose, self.device, self.is_plain = purpose, device, is_plain
        self.bytes, self.is_spoiled = 0, False
        self.largest_saved_bytes = 0
        # The captures that await a backward pass, and those whose saved tensors are allocated.
        self.pending: set[int] = set()
        self.allocated: set[int] = set()

    @functools.cached_property
    def handle(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def __del__(self) -> None:
        type(self).abandoned_bytes += self.bytes


_pools: dict[tuple[Any, ...], list["weakref.ref[Pool]"]] = {}


def pool_for(
    purpose: Purpose, device: torch.device, suits: Callable[[Pool], bool] = lambda _: True
) -> Pool:
    """The oldest pool that suits a capture for the current stream, or else a new one."""
    stream = current_stream(device)
    is_plain = _HAS_OLD_GRAPHS and (stream != 0 or not is_only_thread())
    known = _pools.setdefault((purpose, device, stream, is_plain), [])
    known[:] = [x for x in known if x()]
    for reference in known:
        if (pool := reference()) and not pool.is_spoiled and suits(pool):
            return pool
    known.append(weakref.ref(pool := Pool(purpose, device, is_plain)))
    return pool


def release_cached_memory() -> None:
    Pool.abandoned_bytes = 0
    torch.cuda.empty_cache()


def allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]


def usable_bytes(device: torch.device) -> float:
    memory = torch.cuda.get_device_properties(device).total_memory
    return memory * torch.cuda.get_per_process_memory_fraction(device)


def available_bytes(device: torch.device) -> float:
    """What tensors outside the graphs could still get: free memory, and the allocator's cache."""
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (
        counts[x]["all"]["current"] for x in ("reserved_bytes", "allocated_bytes")
    )
    pools = (pool for known in _pools.values() for x in known if (pool := x()))
    cached = max(reserved - allocated - sum(x.bytes for x in pools if x.device == device), 0)
    return cached + min(torch.cuda.mem_get_info(device)[0], usable_bytes(device) - reserved)


# ---- Threads, random numbers and time


def is_only_thread() -> bool:
    """Whether no other thread can draw random numbers on a GPU just now."""
    threads = {x.ident: x for x in threading.enumerate()}
    return all(
        number == threading.get_ident() or _is_harmless(threads.get(number), frame)
        for number, frame in sys._current_frames().items()
    )


def _is_harmless(thread: threading.Thread | None, innermost: FrameType) -> bool:
    """Whether a thread draws no random numbers.

    That holds for add2's compilers, a data loader's pinning thread, and a thread that waits for
    this backward pass. It also holds for a daemon that runs no code which uses torch, such as the
    thread of a progress bar, a logger or a queue.
    """
    if thread and thread.name.startswith("add2-compiler"):
        return True
    if innermost.f_code is torch.autograd.graph._engine_run_backward.__code__:
        return torch._C._current_graph_task_id() >= 0
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    if any(x.f_code is _pin_memory_loop.__code__ for x in frames):
        return True
    return bool(thread and thread.daemon) and not any(_uses_torch(x.f_globals) for x in frames)


def _uses_torch(names: dict[str, Any]) -> bool:
    if str(names.get("__name__")).startswith(("torch.utils.data.", "torch._inductor.")):
        return False
    origins = (
        x.__name__ if type(x) is type(sys) else type(x).__module__ for x in [*names.values()]
    )
    return names.get("__name__") == "__main__" or any(
        str(x).split(".")[0] == "torch" for x in origins
    )


def random_state(device: torch.device) -> Any:
    """The position of the device's default generator in its stream of numbers."""
    return torch.cuda.default_generators[device.index].get_offset()


def set_random_state(device: torch.device, state: Any) -> None:
    with aliased_generators():
        torch.cuda.default_generators[device.index].set_offset(state)


@contextmanager
def aliased_generators() -> Iterator[None]:
    """For code that saves and restores the random state, and that the program must not notice.

    Setting a default generator's state, even to what it was, makes cuDNN's recurrent layers draw a
    new seed for their dropout. An alias shares the state, but does not have that effect.
    """
    originals = torch.cuda.default_generators
    aliases: Any = tuple(x.graphsafe_get_state() for x in originals)
    torch.cuda.default_generators = aliases
    try:
        yield
    finally:
        if originals:  # Otherwise CUDA may have been initialized meanwhile, and have set them.
            torch.cuda.default_generators = originals


class Stopwatch:
    """Times a call on the host and on the GPU, whose time includes its waiting for the host."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def run(self, call: Callable[[], Any]) -> Any:
        self._events[0].record(self._stream)
        start = time.perf_counter()
        try:
            return call()
        finally:
            self._events[1].record(self._stream)
            self._host_seconds = time.perf_counter() - start

    def gpu_over_host(self) -> float:
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1e3 / self._host_seconds


# ---- Captures


@contextmanager
def unfused() -> Iterator[None]:
    """Leaves the enclosing fused call, if there is one."""
    key = engine(".higher_order")._RECORDER_KEY
    before = torch._C._dispatch_tls_is_dispatch_key_included(key)
    torch._C._dispatch_tls_set_dispatch_key_included(key, False)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(key, before)


def unrecorded() -> AbstractContextManager[Any]:
    """For the copies around a replay, which have nothing to be fused with."""
    return torch._C._ExcludeDispatchKeyGuard(_recorder_keys())


@functools.cache
def _recorder_keys() -> Any:
    return torch._C.DispatchKeySet(engine(".higher_order")._RECORDER_KEY)


def run_alone(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """As a fused call of its own, which finishes its work and waits for its new kernels."""
    with unfused():
        return engine().call_function(function, tuple(args), {})


def compilations() -> int:
    """A number that changes whenever `fuse` asks for a kernel or receives one."""
    return C.fuse_compilations()


def rehearse(call: Callable[[], object]) -> None:
    """Repeats a call until `fuse` has all its kernels.

    A capture can neither compile nor verify a kernel, and would keep torch's own for good.
    """
    reserved = torch.cuda.memory_reserved()
    for count in range(1, _MAX_REHEARSALS + 1):
        before = compilations()
        call()
        if count >= _MIN_REHEARSALS and compilations() == before:
            break
    Pool.abandoned_bytes += max(torch.cuda.memory_reserved() - reserved, 0)


@functools.cache
def _capture_resources(device: torch.device, replay_stream: int) -> tuple[torch.cuda.Stream, Any]:
    """A stream to capture on, and a pool for its cuBLAS workspaces.

    A graph uses the workspace of the stream that it was captured on. Graphs that replay on
    different streams can overlap, so they must not be captured on the same one.
    """
    return private_stream(device), torch.cuda.graph_pool_handle()


def _allocate_workspaces(device: torch.device, pool: tuple[int, int]) -> None:
    """Gives the current stream the workspaces of cuBLAS and cuBLASLt, if it has none.

    torch frees workspaces without regard to the graphs that use them, as Inductor makes it do.
    This pool is never released and serves nothing else, so the memory stays valid even then.
    """
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    try:
        torch.cuda.current_blas_handle()
        x = torch.zeros(16, 16, dtype=torch.float32, device=device)
        torch.addmm(x[0], x, x)
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)


@contextmanager
def _synchronization_postponed() -> Iterator[None]:
    """CUDA forbids every thread to synchronize the device during a capture, so the others wait."""

    def after_capture(function: Callable[..., Any], *args: Any) -> Any:
        with lock:
            return function(*args)

    names = "_cuda_synchronize", "_accelerator_synchronizeDevice"
    originals = {name: getattr(torch._C, name) for name in names}
    vars(torch._C).update({k: functools.partial(after_capture, f) for k, f in originals.items()})
    try:
        yield
    finally:
        vars(torch._C).update(originals)


@contextmanager
def _collection_postponed() -> Iterator[None]:
    """The garbage collector could destroy a graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _recover(device: torch.device, pool: Pool) -> None:
    """After a spoiled capture, torch's allocator and generators believe that it goes on."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool.handle)
        if _HAS_OLD_GRAPHS:  # Later graphs release their pool even after a failure.
            torch._C._cuda_releasePool(device.index, pool.handle)
    with torch.inference_mode():
        whole, scratch = torch.cuda.CUDAGraph(), torch.empty(1, device=device)
        whole.capture_begin(capture_error_mode="thread_local")
        scratch.zero_()
        whole.capture_end()


def _capture(graph: Graph, pool: Pool, call: Callable[[], Any], device: torch.device) -> Any:
    @contextmanager
    def recovering() -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            if not isinstance(graph, PlainGraph):
                _recover(device, pool)
            raise

    # The first graph allocates the generator's seed, which later ones write in any mode.
    with recovering(), torch.inference_mode(False):
        graph.capture_begin(pool.handle, capture_error_mode="thread_local")
    try:
        results = call()
    except BaseException:
        with suppress(RuntimeError), recovering():  # The call's own error says more.
            graph.capture_end()
        raise
    with recovering():
        graph.capture_end()
    return results


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """The stream that captures for the current one. Its work is ordered with the current one's."""
    stream = torch.cuda.current_stream(device)
    side, workspaces = _capture_resources(device, stream.cuda_stream)
    side.wait_stream(stream)
    try:
        with torch.cuda.stream(side):
            with unfused():
                _allocate_workspaces(device, workspaces)
            yield
    finally:
        stream.wait_stream(side)


def _order_release(side: torch.cuda.Stream, replay_stream: torch.cuda.Stream) -> None:
    """Keeps a dead pool's memory mapped until its last replay has finished.

    With expandable segments, torch unmaps memory after waiting only for the stream that allocated
    it. A capture that is under way has ordered the two streams already.
    """
    if not is_capturing() and lock.acquire(blocking=False):
        try:
            side.wait_stream(replay_stream)
        finally:
            lock.release()


def record(call: Callable[[], Any], pool: Pool, has_custom_operators: bool) -> tuple[Graph, Any]:
    """The graph and the call's results. The call's kernels do not run.

    The caller holds `lock`. If this raises, the process is as it was.
    """
    if pool.is_plain and has_custom_operators:
        # Only torch's graphs keep alive the pinned memory that such an operator may copy from.
        raise RuntimeError("a custom operator needs torch 2.13, or one thread and stream")
    if Pool.abandoned_bytes > _MAX_ABANDONED_BYTES:
        release_cached_memory()
    device, graph = pool.device, PlainGraph() if pool.is_plain else torch.cuda.CUDAGraph()
    if not pool.bytes:
        stream = torch.cuda.current_stream(device)
        side, _ = _capture_resources(device, stream.cuda_stream)
        weakref.finalize(pool, _order_release, side, stream).atexit = False
    with _synchronization_postponed(), _collection_postponed(), on_side_stream(device):
        reserved = torch.cuda.memory_reserved(device)
        try:
            return graph, _capture(graph, pool, call, device)
        except BaseException:
            pool.is_spoiled = True
            raise
        finally:
            pool.bytes += max(torch.cuda.memory_reserved(device) - reserved, 0)
