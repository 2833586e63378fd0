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


def _sealed(binary: bytes) -> bytes:
    return binary + hashlib.sha256(binary).digest()


def _whole(path: Path) -> bytes | None:
    """Loading a truncated binary can kill the process."""
    with suppress(OSError):
        content = path.read_bytes()
        if content == _sealed(binary := content[:-_DIGEST_BYTES]):
            return binary
    return None


class Entry:
    def __init__(self, suffix: str, *key: object) -> None:
        self._name = (
            hashlib.sha256(repr((key, _headers_digest())).encode()).hexdigest()[:32] + suffix
        )

    @functools.cached_property
    def path(self) -> Path:
        return cache_dir("kernels") / self._name

    def read(self) -> bytes | None:
        return _whole(self.path)

    def write(self, binary: bytes) -> bytes:
        """Returns its argument. A cache that cannot be written only costs time."""
        with suppress(OSError):
            with tempfile.NamedTemporaryFile(
                dir=self.path.parent, suffix=".part", delete=False
            ) as part:
                part.write(_sealed(binary))
            Path(part.name).chmod(0o644)  # The folder says who may read it.
            Path(part.name).replace(self.path)
        return binary
