"""add2, compiled on first use rather than at installation."""

import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
import threading
from pathlib import Path
from types import ModuleType

import torch

from . import _extension, _paths
from ._build import recipe

__all__ = ["load"]

_PACKAGE = "add2_jit"
_lock = threading.Lock()


def load(*, verbose: bool = False) -> ModuleType:
    """Compiles add2 for the torch in use, and returns a module with all of add2's functions.

    The build takes minutes the first time, and is then cached. If add2's own binary is missing or
    was built for another torch, add2 itself uses the new one from here on.
    """
    with _lock:
        if _PACKAGE not in sys.modules:
            binary = _compile(verbose)
            if isinstance(installed := _extension.C, _extension.Unavailable):
                installed.adopt(binary)
            _import_package_around(binary)
        return sys.modules[_PACKAGE]


def _compile(verbose: bool) -> ModuleType:
    import filelock  # A dependency of torch.
    from torch.utils import cpp_extension

    if not shutil.which("ninja"):  # An environment that is not activated may still have it.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not shutil.which("ninja"):
        raise RuntimeError("add2.jit.load() needs ninja: pip install ninja")

    # One folder for each pairing of sources and torch. Within it, ninja sees what has changed.
    root = _paths.source_root()
    key = repr((root, torch.__file__, torch.__version__, sys.implementation.cache_tag))
    folder = _paths.cache_dir("jit") / hashlib.sha256(key.encode()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)

    # The system releases this lock when its holder dies. torch's own may be a file that a killed
    # build leaves behind, for the next one to wait on for ever.
    with filelock.FileLock(folder.with_suffix(".lock")):
        (folder / "lock").unlink(missing_ok=True)
        build = recipe.prepare(root, folder)
        binary: ModuleType = cpp_extension.load(
            f"_{_PACKAGE}",
            build.sources(str(root / "kernel/add2.cpp"), str(root / "kernel/add2_kernel.cu")),
            extra_include_paths=[build.include_dir],
            extra_cflags=build.cxx_flags,
            extra_cuda_cflags=build.nvcc_flags,
            extra_ldflags=build.link_flags,
            build_directory=str(folder),
            verbose=verbose,
        )
    return binary


def _import_package_around(binary: ModuleType) -> None:
    """Imports add2's Python files a second time, under another name, with `binary` as their _C."""
    spec = importlib.util.spec_from_file_location(_PACKAGE, Path(__file__).with_name("__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[f"{_PACKAGE}._C"] = binary
    sys.modules[_PACKAGE] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
