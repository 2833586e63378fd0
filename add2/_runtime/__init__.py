"""Kernels that were not built ahead of time: from the cache on disk, or else from a compiler.

The binary calls these two functions. Each raises RuntimeError if the compiler is missing or fails.
"""

import ctypes
import tempfile
from pathlib import Path

import torch

from . import cache, host, nvrtc

__all__ = ["for_cpu", "for_cuda"]

_MAJOR, _MINOR = map(int, torch.__version__.split(".")[:2])
_PRELUDE = f"#define ADD2_TORCH {100 * _MAJOR + _MINOR}\n"


def for_cuda(source: str, kernel: str, architecture: int) -> bytes:
    """A cubin that holds that kernel alone."""
    source = _PRELUDE + source
    entry = cache.Entry(".cubin", source, kernel, architecture, torch.version.cuda, nvrtc.OPTIONS)
    return entry.read() or entry.write(nvrtc.build(source, kernel, architecture))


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


def _entry_point(library: Path) -> int:
    address = ctypes.cast(ctypes.CDLL(str(library)).add2_entry, ctypes.c_void_p).value
    assert address is not None
    return address
