"""Compiles a kernel's source into a shared library. No torch header is involved, so it is quick."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from .._build import recipe, toolkit
from .._paths import get_include
from .source import FILE_NAME


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    suffix: str
    programs: tuple[str, ...]  # The executables that shape the result.

    def identity(self) -> str:
        """Changes when a compiler is upgraded, without the cost of asking it."""
        stamps = [
            (found.st_size, found.st_mtime_ns) for found in (Path(p).stat() for p in self.programs)
        ]
        return repr((self.command, self.programs, stamps))

    def build(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="add2-") as folder:
            file = Path(folder, "kernel" + self.suffix)
            file.write_text(source, encoding="utf-8")
            output = ["/Fekernel.so"] if "/LD" in self.command else ["-o", "kernel.so"]
            done = subprocess.run(
                [*self.command, f"-I{get_include()}", file.name, *output],
                cwd=folder, capture_output=True, text=True, errors="replace", check=False,
                env={**os.environ, "LC_ALL": "C"},
            )  # fmt: skip
            if done.returncode != 0:
                raise RuntimeError(_complaint(done.stdout + done.stderr))
            return Path(folder, "kernel.so").read_bytes()


def _complaint(output: str) -> str:
    """The first errors only: the rest follow from them."""
    lines = output.splitlines()
    errors = [line for line in lines if "error" in line]
    about_expression = [line for line in errors if line.startswith(FILE_NAME)]
    return "\n".join(line[:300] for line in (about_expression or errors or lines[-3:])[:3])


def _host_compiler() -> list[str]:
    name, *options = shlex.split(
        os.environ.get("CXX") or ("cl" if recipe.WINDOWS else "c++"), posix=not recipe.WINDOWS
    )
    path = shutil.which(name)
    if path is None:
        raise RuntimeError(f"found no C++ compiler `{name}`; install one, or name it in CXX")
    return [str(Path(path).absolute()), *options]


def for_cpu() -> Compiler:
    host = _host_compiler()
    flags = ["/std:c++17", "/EHsc", "/LD"] if recipe.WINDOWS else ["-std=c++17", "-shared", "-fPIC"]
    return Compiler((*host, *flags, *recipe.ENGINE_CXX_FLAGS), ".cpp", (host[0],))


_find_toolkit = functools.cache(toolkit.find)


def for_cuda(capabilities: set[tuple[int, int]]) -> Compiler:
    found = _find_toolkit(torch.version.cuda)
    if found is None:
        raise RuntimeError(
            f"found no `nvcc` for CUDA {torch.version.cuda}; install that toolkit, or set CUDA_HOME"
        )
    host = _host_compiler()
    flags = ["-std=c++17", "-shared", f"-L{found.home / 'lib'}", *recipe.ENGINE_NVCC_FLAGS]
    if not recipe.WINDOWS:
        flags += ["-Xcompiler=-fPIC,-O1"]
    if len(host) == 1:  # nvcc cannot take a launcher such as `ccache g++`.
        flags.append(f"-ccbin={host[0]}")
    flags += [
        f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}"
        for major, minor in sorted(capabilities)
    ]
    return Compiler((str(found.nvcc), *flags), ".cu", (str(found.nvcc), host[0]))
