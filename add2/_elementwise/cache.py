"""Keeps compiled kernels on disk.

An entry is the library followed by its SHA-256, which loaders ignore. It appears by a rename, so it
is never seen half written. There is no lock to wait for: processes that start together each
compile, and whichever is last replaces an equal file.
"""

import ctypes
import functools
import hashlib
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

from .._paths import cache_dir, get_include
from .compiler import Compiler

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def _headers_digest() -> str:
    headers = sorted(path for path in Path(get_include()).rglob("*") if path.is_file())
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in headers)).hexdigest()


def _is_whole(entry: Path) -> bool:
    """Asked before loading, since loading a truncated library can kill the process."""
    with suppress(FileNotFoundError):
        content = entry.read_bytes()
        return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]
    return False


def load(source: str, compiler: Compiler) -> int:
    """The address of the source's add2_entry. Its library stays loaded."""
    key = repr((source, compiler.identity(), _headers_digest(), platform.machine()))
    entry = cache_dir("elementwise") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not _is_whole(entry):
        library = compiler.build(source)
        with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=".part", delete=False) as part:
            part.write(library + hashlib.sha256(library).digest())
        Path(part.name).replace(entry)
    address = ctypes.cast(ctypes.CDLL(str(entry)).add2_entry, ctypes.c_void_p).value
    assert address is not None
    return address
