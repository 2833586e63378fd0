"""Where add2's C++ sources are, and where what is compiled from them at run time is kept."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def source_root() -> Path:
    """Where include/ and kernel/ are: in the package if installed, else the checkout."""
    package = Path(__file__).resolve().parent
    return package / "_sources" if (package / "_sources").is_dir() else package.parent


def get_include() -> str:
    """The directory to put on the include path for `add2.h` and the engine's `add2/` headers."""
    return str(source_root() / "include")


def _cache_roots() -> Iterator[Path]:
    with suppress(RuntimeError):  # There is no home.
        yield Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "add2").expanduser()
    yield Path(tempfile.gettempdir(), f"add2-{_user()}")


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


def cache_dir(purpose: str) -> Path:
    """Private to the user, since what lies here is loaded and run. It may be read-only."""
    if chosen := os.environ.get("ADD2_CACHE_DIR"):
        folder = Path(chosen, purpose).expanduser().absolute()
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder
    for root in _cache_roots():
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.stat().st_uid in (0, _user()):
                (root / purpose).mkdir(mode=0o700, exist_ok=True)
                return root.absolute() / purpose
    raise PermissionError("add2: found no folder of this user's for its cache; set ADD2_CACHE_DIR")
