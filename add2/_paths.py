"""Where add2's C++ sources are, and where what is compiled from them at run time is kept."""

import os
from pathlib import Path


def source_root() -> Path:
    """Where include/ and kernel/ are: in the package if installed, else the checkout."""
    package = Path(__file__).resolve().parent
    return package / "_sources" if (package / "_sources").is_dir() else package.parent


def get_include() -> str:
    """The directory to put on the include path for `add2.h` and the engine's `add2/` headers."""
    return str(source_root() / "include")


def cache_dir(purpose: str) -> Path:
    """Private to the user, since what lies here is loaded and run."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(os.environ.get("ADD2_CACHE_DIR") or Path(user_cache, "add2")).absolute()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = root / purpose
    folder.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
        raise PermissionError(f"add2: {folder} belongs to another user; set ADD2_CACHE_DIR")
    return folder
