"""Compiles a CPU loop into a shared library. No torch header is involved, so it is quick."""

import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from .._build import recipe
from .._paths import get_include
from .messages import first_errors

_FLAGS = (
    ["/std:c++17", "/EHsc", "/LD", "/Fekernel.so"]
    if recipe.WINDOWS
    else ["-std=c++17", "-shared", "-fPIC", "-o", "kernel.so"]
) + recipe.ENGINE_CXX_FLAGS


def identity() -> list[str]:
    """What shapes a library, other than its source and the compiler's version."""
    options = [word for word in recipe.host_compiler() if word.startswith("-")]
    return [platform.system(), platform.machine(), *_FLAGS, *options]


def build(source: str) -> bytes:
    name, *options = recipe.host_compiler()
    if (program := shutil.which(name)) is None:
        raise RuntimeError(f"found no C++ compiler `{name}`; install one, or name it in CXX")
    with tempfile.TemporaryDirectory(prefix="add2-") as folder:
        Path(folder, "kernel.cpp").write_text(source, encoding="utf-8")
        done = subprocess.run(
            [Path(program).absolute(), *options, *_FLAGS, f"-I{get_include()}", "kernel.cpp"],
            cwd=folder, capture_output=True, text=True, errors="replace", check=False,
            env={**os.environ, "LC_ALL": "C"},
        )  # fmt: skip
        if done.returncode != 0:
            raise RuntimeError(first_errors(done.stdout + done.stderr))
        return Path(folder, "kernel.so").read_bytes()
