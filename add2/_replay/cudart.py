"""The two things that replay needs from the CUDA runtime and that torch does not offer."""

import ctypes
import functools
import weakref
from contextlib import ExitStack
from ctypes import byref, c_void_p
from typing import Any

import torch

_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_THREAD_LOCAL = 1
_INSTANTIATE_AUTO_FREE_ON_LAUNCH = ctypes.c_ulonglong(1)


@functools.cache
def _library() -> ctypes.CDLL:
    """torch has loaded the runtime under this name, so this is the same copy."""
    library = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).split('.')[0]}")
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        _library().cudaGetLastError()  # torch would take the error for that of its next launch.
        raise RuntimeError(f"{name}: {_library().cudaGetErrorString(status).decode()}")


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nobody else has. `torch.cuda.Stream()` hands out 32 streams in turn."""
    stream = c_void_p()
    with torch.cuda.device(device):
        _call("cudaStreamCreateWithFlags", byref(stream), _STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(stream.value or 0, device)


class PlainGraph:
    """A `torch.cuda.CUDAGraph` that leaves the random number generator alone.

    An operator that draws random numbers raises during its capture. `fuse` does not hear of a
    replay, so the caller must first take the address of each tensor that the graph uses.
    """

    def capture_begin(self, pool: tuple[int, int], capture_error_mode: str) -> None:
        assert capture_error_mode == "thread_local"
        stream = torch.cuda.current_stream()
        self._device, self._pool = stream.device.index, pool
        self._stream = c_void_p(stream.cuda_stream)
        torch._C._cuda_beginAllocateCurrentStreamToPool(self._device, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, self._device, pool).atexit = False
        _call("cudaStreamBeginCapture", self._stream, _CAPTURE_MODE_THREAD_LOCAL)

    def capture_end(self) -> None:
        graph, self._executable = c_void_p(), c_void_p()
        with ExitStack() as ending:
            ending.callback(torch._C._cuda_endAllocateToPool, self._device, self._pool)
            ending.callback(_call, "cudaStreamEndCapture", self._stream, byref(graph))
            # Setting the stream makes an enclosing fused call launch the work that it has deferred.
            torch.cuda.set_stream(torch.cuda.current_stream())
        try:
            flags = _INSTANTIATE_AUTO_FREE_ON_LAUNCH
            _call("cudaGraphInstantiateWithFlags", byref(self._executable), graph, flags)
        finally:
            _call("cudaGraphDestroy", graph)
        weakref.finalize(self, _call, "cudaGraphExecDestroy", self._executable).atexit = False

    def replay(self) -> None:
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(self._device))
        with torch.cuda.device(self._device):
            _call("cudaGraphLaunch", self._executable, stream)
