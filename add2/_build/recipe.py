"""The sources and flags, for setup.py and add2.jit alike."""

import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from . import toolkit

WINDOWS = sys.platform == "win32"

# No contraction of a * b + c into one rounding: functors say where they want that. No errno or
# traps either, which would keep loops from being vectorised.
ENGINE_CXX_FLAGS = (
    ["/O2", "/fp:precise", "/bigobj", "/DNOMINMAX"]
    if WINDOWS
    else ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math",
          "-fno-strict-aliasing", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
)  # fmt: skip

# Splitting lets the kernels of one file be optimised in parallel.
ENGINE_NVCC_FLAGS = ["-O2", "--split-compile=0", "--threads=0", "-Xfatbin=-compress-all"]
if not WINDOWS:
    ENGINE_NVCC_FLAGS.append("-Xcompiler=-fvisibility=hidden")

# The file that builds the kernels that a functor's header lists.
_KERNELS = """\
#define ADD2_HEADER "add2/functors/{}"
#define ADD2_BUILT_IN ADD2_BUILD
#include "add2/cuda/launch.cuh"
#include ADD2_HEADER
"""

OLDEST_CUDA = (12, 5)  # For cudaGetDriverEntryPointByVersion.

# Each group of kernel/'s folders is compiled as one file, since torch's headers are slow.
GROUPS = {
    "operators": ["operators", "enable"],
    "python": ["python", "runtime"],
    "fuse": ["memory", "ir", "schedule", "verify", "exec", "defer", "aten", "capture"],
}

# Virtual architecture: the real ones assembled from it. Each key is a fifth of the build's time,
# which is why sm_75 is compiled only when it is present or asked for.
DEFAULT_ARCHITECTURES = {80: [80], 90: [90, 100, 120]}


@dataclass(frozen=True)
class Build:
    with_cuda: bool
    neighbours: list[str]  # What is compiled beside kernel/add2.cpp and kernel/add2_kernel.cu.
    include_dir: str
    cxx_flags: list[str]
    nvcc_flags: list[str]
    link_flags: list[str]

    def sources(self, *own: str) -> list[str]:
        return [
            path for path in own if self.with_cuda or not path.endswith(".cu")
        ] + self.neighbours

    @property
    def summary(self) -> str:
        return "the CPU and CUDA back ends" if self.with_cuda else "the CPU back end"

    @property
    def tag(self) -> str:
        """For the wheel's name, such as 0torch2.11cu13. A build tag must start with a digit."""
        cuda = (
            f"cu{torch.version.cuda.split('.')[0]}"
            if self.with_cuda and torch.version.cuda
            else "cpu"
        )
        return f"0torch{'.'.join(torch.__version__.split('.')[:2])}{cuda}"

    @property
    def record(self) -> dict[str, object]:
        """What must still be true of torch when the binary is loaded, and its GPUs."""
        from torch.utils.cpp_extension import _get_cuda_arch_flags

        flags = [*self.nvcc_flags, *_get_cuda_arch_flags(self.nvcc_flags)] if self.with_cuda else []
        targets = re.findall(r",code=(\w+)", " ".join(flags))
        cuda = torch.version.cuda if self.with_cuda else None
        return {"torch": str(torch.__version__), "cuda": cuda, "targets": targets}


def architecture_flags(found: toolkit.Toolkit) -> list[str]:
    """Empty where torch can choose: by TORCH_CUDA_ARCH_LIST, or else by the visible GPUs."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST") or torch.cuda.device_count() > 0:
        return []
    newest = 120 if found.version >= (12, 8) else 90
    flags = [
        f"-gencode=arch=compute_{virtual},code=sm_{real}"
        for virtual, reals in DEFAULT_ARCHITECTURES.items()
        for real in reals
        if real <= newest
    ]
    return [*flags, "-gencode=arch=compute_90,code=compute_90"]


def _cudart_flags(found: toolkit.Toolkit, build_dir: Path) -> list[str]:
    """NVIDIA's wheels cannot hold the symbolic link that -lcudart looks for."""
    versioned = found.home / "lib" / f"libcudart.so.{found.version[0]}"
    if not versioned.exists() or versioned.with_name("libcudart.so").exists():
        return []
    link = build_dir.resolve() / "cudart" / "libcudart.so"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(versioned)
    return [f"-L{link.parent}"]


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or ("cl" if WINDOWS else "c++"), posix=not WINDOWS)


def _write(path: Path, text: str) -> Path:
    """Leaves an equal file alone, or ninja would compile it again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def _as_one_program(command: list[str], build_dir: Path) -> str:
    """torch and nvcc take CXX for a program's name, so `ccache g++` needs a script."""
    if len(command) == 1 or WINDOWS:
        return command[0]
    script = _write(build_dir.resolve() / "g++", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o755)
    return str(script)


def _neighbours(root: Path, build_dir: Path, with_cuda: bool) -> Iterator[Path]:
    def including(*paths: Path) -> str:
        return "".join(f'#include "{path.resolve().as_posix()}"\n' for path in paths)

    for group, folders in GROUPS.items():
        files = [path for name in folders for path in sorted(root.glob(f"kernel/{name}/*.cpp"))]
        yield _write(build_dir / f"{group}.cpp", including(*files))
    if not with_cuda:
        return
    yield root / "kernel" / "naive_kernel.cu"
    for header in sorted(root.glob("include/add2/functors/*.h")):
        if "ADD2_BUILT_IN" in header.read_text():
            yield _write(build_dir / f"{header.stem}.cu", _KERNELS.format(header.name))


def prepare(root: Path, build_dir: Path) -> Build:
    """Chooses the back ends, and points torch's extension builder at the compilers."""
    from torch.utils import cpp_extension

    found = toolkit.find(torch.version.cuda) if torch.version.cuda else None
    if torch.version.cuda and not found:
        warnings.warn(
            f"add2: found no nvcc for CUDA {torch.version.cuda}, so there will be no GPU kernels. "
            "Install that CUDA toolkit, or set CUDA_HOME.",
            stacklevel=2,
        )
    if found and found.version < OLDEST_CUDA:
        raise RuntimeError(
            "add2 needs CUDA {}.{} or later, but {} is {}.{}. Set CUDA_HOME to another.".format(
                *OLDEST_CUDA, found.home, *found.version
            )
        )
    nvcc_flags = []
    if os.environ.get("CXX"):
        os.environ["CXX"] = _as_one_program(host_compiler(), build_dir)
        nvcc_flags.append(f"-ccbin={os.environ['CXX']}")
    if found:
        cpp_extension.CUDA_HOME = str(found.home)
        nvcc_flags += [*ENGINE_NVCC_FLAGS, *architecture_flags(found)]
    return Build(
        with_cuda=found is not None,
        neighbours=[path.as_posix() for path in _neighbours(root, build_dir, found is not None)],
        include_dir=str((root / "include").resolve()),
        cxx_flags=[*ENGINE_CXX_FLAGS, "-DADD2_WITH_CUDA" if found else "-DADD2_CPU_ONLY"],
        nvcc_flags=nvcc_flags,
        link_flags=_cudart_flags(found, build_dir) if found else [],
    )
