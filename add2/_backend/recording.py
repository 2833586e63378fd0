"""Records a call's kernels in a CUDA graph, without disturbing other streams and threads."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import torch

from .cudart import PlainGraph, private_stream
from .flags import Contexts

Graph: TypeAlias = torch.cuda.CUDAGraph | PlainGraph

# Held for a capture, and for a replay with its copies, since graphs share their memory.
lock = threading.RLock()

# Before 2.13, a capture of torch's puts the default generator in a mode in which other threads
# cannot draw from it, and all graphs pass their seeds through one tensor, on whatever stream.
_HAS_OLD_GRAPHS = torch.__version__ < "2.13"
_MAX_ABANDONED_BYTES = 64 << 20


class Pool:
    """The memory of the graphs that replay on one stream. It goes with the last of them."""

    abandoned_bytes = 0  # The allocator keeps a dead pool's memory, but serves nothing from it.

    def __init__(self) -> None:
        self.handle, self.bytes = torch.cuda.graph_pool_handle(), 0

    def __del__(self) -> None:
        type(self).abandoned_bytes += self.bytes


_pools: weakref.WeakValueDictionary[tuple[Any, ...], Pool] = weakref.WeakValueDictionary()


def release_abandoned_memory() -> None:
    Pool.abandoned_bytes = 0
    torch.cuda.empty_cache()


def is_only_thread() -> bool:
    """add2's compiler threads do not count, since they run no operators."""
    return sum(not x.name.startswith("add2-compiler") for x in threading.enumerate()) == 1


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


def record(
    call: Callable[[], Any], device: torch.device, has_custom_operators: bool
) -> tuple[Graph, Pool, Any]:
    """The graph, its pool and the call's results. The call's kernels do not run.

    The caller holds `lock`. If this raises, the process is as it was.
    """
    stream = torch.cuda.current_stream(device)
    is_plain = _HAS_OLD_GRAPHS and (stream.cuda_stream != 0 or not is_only_thread())
    if is_plain and has_custom_operators:
        # Only torch's graphs keep alive the pinned memory that such an operator may copy from.
        raise RuntimeError("a custom operator needs torch 2.13, or one thread and stream")
    if Pool.abandoned_bytes > _MAX_ABANDONED_BYTES:
        release_abandoned_memory()
    side, workspaces = _capture_resources(device, stream.cuda_stream)
    pool_key = device, stream.cuda_stream, is_plain
    pool = _pools.setdefault(pool_key, Pool())
    graph = PlainGraph() if is_plain else torch.cuda.CUDAGraph()
    # A little work does run on the side stream, on memory that earlier replays may still use.
    side.wait_stream(stream)
    try:
        with _synchronization_postponed(), Contexts(), torch.cuda.stream(side):
            _allocate_workspaces(device, workspaces)
            reserved = torch.cuda.memory_reserved(device)
            try:
                return graph, pool, _capture(graph, pool, call, device)
            except BaseException:
                del _pools[pool_key]
                raise
            finally:
                pool.bytes += max(torch.cuda.memory_reserved(device) - reserved, 0)
    finally:
        stream.wait_stream(side)
