"""Kernels that were not built ahead of time: from the cache on disk, or else from a compiler.

The binary calls `for_cuda` and `for_cpu`. If no compiler works, they raise RuntimeError.
"""

import ctypes
import functools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from . import cache, host, nvrtc

__all__ = ["for_cpu", "for_cuda", "start"]

_MAJOR, _MINOR = map(int, torch.__version__.split(".")[:2])
_PRELUDE = f"#define ADD2_TORCH {100 * _MAJOR + _MINOR}\n"


@functools.cache
def for_cuda(source: str, kernel: str, architecture: int) -> tuple[bytes, bytes]:
    """A binary that holds that kernel alone, and its symbol there."""
    source = _PRELUDE + source
    entry = cache.Entry(".cuda", source, kernel, architecture, torch.version.cuda, nvrtc.OPTIONS)
    both = entry.read() or entry.write(b"\0".join(nvrtc.build(source, kernel, architecture)))
    binary, _, symbol = both.rpartition(b"\0")
    return binary, symbol


@functools.cache
def for_cpu(source: str) -> int:
    """The address of the source's add2_entry. Its library stays loaded."""
    source = _PRELUDE + source
    entry = cache.Entry(".so", source, *host.identity())
    if entry.read():
        try:
            return _entry_point(entry.path)
        except OSError:  # From a machine with a newer C library.
            pass
    library = entry.write(host.build(source))
    if entry.read() == library:
        return _entry_point(entry.path)
    with tempfile.TemporaryDirectory(prefix="add2-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, entry.path.name)).write_bytes(library)
        return _entry_point(path)


def start(done: Callable[[], None], function: str, *arguments: object) -> Future[None]:
    """Calls one of those two on another thread, so that the next call of it need not wait."""

    def work() -> None:
        with suppress(RuntimeError, OSError):  # That next call will raise it.
            globals()[function](*arguments)
        done()

    try:
        return _threads(os.getpid()).submit(work)
    except RuntimeError:  # Python is shutting down.
        (never := Future[None]()).set_result(None)
        return never


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "add2-compiler")


def _entry_point(library: Path) -> int:
    address = ctypes.cast(ctypes.CDLL(str(library)).add2_entry, ctypes.c_void_p).value
    assert address is not None
    return address
