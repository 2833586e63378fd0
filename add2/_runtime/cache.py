"""Keeps compiled kernels on disk.

An entry is the binary followed by its SHA-256, which loaders ignore. It appears by a rename, so it
is never seen half written. There is no lock to wait for: processes that start together each
compile, and whichever is last replaces an equal file. Its name owes nothing to this machine's paths
or compilers, so a cache can be copied to one that has none.
"""

import functools
import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

from .._paths import cache_dir, get_include

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def _headers_digest() -> str:
    headers = sorted(path for path in Path(get_include()).rglob("*") if path.is_file())
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in headers)).hexdigest()


class Entry:
    def __init__(self, suffix: str, *key: object) -> None:
        name = hashlib.sha256(repr((key, _headers_digest())).encode()).hexdigest()[:32]
        self.path = cache_dir("kernels") / (name + suffix)

    def read(self) -> bytes | None:
        """None unless it is whole: loading a truncated binary can kill the process."""
        with suppress(OSError):
            content = self.path.read_bytes()
            binary, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
            if hashlib.sha256(binary).digest() == digest:
                return binary
        return None

    def write(self, binary: bytes) -> bytes:
        """Returns its argument. A cache that cannot be written only costs time."""
        with suppress(OSError):
            with tempfile.NamedTemporaryFile(
                dir=self.path.parent, suffix=".part", delete=False
            ) as part:
                part.write(binary + hashlib.sha256(binary).digest())
            Path(part.name).chmod(0o644)  # The folder says who may read it.
            Path(part.name).replace(self.path)
        return binary
